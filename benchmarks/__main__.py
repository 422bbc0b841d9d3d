"""`python -m benchmarks [SECTION...]`. Each section gets a process of its own."""

import subprocess
import sys

SECTIONS = (
    "kernels",
    "theory",
    "methods",
    "measured",
    "rules",
    "shifts",
    "jax_kernels",
    "networks",
    "jax_commands",
    "problems",
    "commands",
    "parallel",
    "scale",
    "cluster",
    "shapes",
    "tenfold",
    "dashboards",
    "coverage",
)

for section in sys.argv[1:] or SECTIONS:
    print(f"\n### {section}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{section}"], check=True)
