"""Compiled code, locks and output on awkward machines."""

import errno
import os
import subprocess
import sys

import filelock
import pytest

from helpers import FROZEN, run_cli
from sgdsweep import locks, version

SOLVE = """
import numpy as np
from sgdsweep.theory.secular import find_lowest_root
print(find_lowest_root(np.array([[3.0]]), np.array([[1.0]]))[0])
"""
NO_FLOCK = """
import errno, fcntl
def refuse(*_): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""


@pytest.mark.long
def test_kernels_run_with_damaged_cache_and_without_flock(tmp_path):
    def run_solver(setup=""):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", setup + SOLVE], env=env, text=True)

    assert run_solver() == "2.0\n"
    for ending in "nbc", "nbi":
        (file,) = tmp_path.rglob(f"*.{ending}")
        file.write_bytes(b"")
        assert run_solver(NO_FLOCK) == "2.0\n"
        assert file.stat().st_size


def test_lease_excludes_others_until_holder_is_killed(tmp_path, monkeypatch):
    def raise_lock_error(*_, **__):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(filelock, "lock_descriptor", raise_lock_error)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    hold = "from sgdsweep import locks; import pathlib, sys\nlocks.LEASE_SECONDS = 0.6\n"
    hold += "with locks.locked(pathlib.Path(sys.argv[1]), wait=False): print(flush=True); input()"
    command = [sys.executable, "-c", NO_FLOCK + hold, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(locks.LockBusyError), locks.locked(tmp_path / "lock", wait=False):
            pass
        holder.kill()
    assert list(tmp_path.iterdir())
    with locks.locked(tmp_path / "lock", wait=False):
        pass


TLS_PAIRS = """
import contextlib, socket, ssl, sys, threading
from sgdsweep.runner.tasks.tls import isolate_tls_errors

def connect():
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in contexts:  # anonymous ciphers need no certificate
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("AECDH:@SECLEVEL=0")
    server, client = (
        context.wrap_socket(end, is_server, do_handshake_on_connect=False)
        for context, end, is_server in zip(contexts, socket.socketpair(), (True, False))
    )
    handshake = threading.Thread(target=client.do_handshake)
    handshake.start(), server.do_handshake(), handshake.join()
    return server, client

isolate_tls_errors()
(broken, closed), (healthy, _) = connect(), connect()
closed.close()
with contextlib.suppress(ConnectionError):
    broken.send(b"x")
    sys.exit("the send did not fail")
healthy.setblocking(False)
with contextlib.suppress(ssl.SSLWantReadError):
    healthy.recv(1)
"""


def test_broken_tls_connection_leaves_others_usable():
    subprocess.run([sys.executable, "-c", TLS_PAIRS], check=True, timeout=60)


def test_source_hash_ignores_hidden_files(tmp_path, monkeypatch):
    monkeypatch.setattr(version, "PACKAGE_DIRECTORY", tmp_path)
    digest = version.hash_source_files.__wrapped__
    (tmp_path / "jit.py").write_text("a = 1")
    before = digest("**/*.py")
    (tmp_path / "._jit.py").write_bytes(b"\xff\x00")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints/jit.py").write_text("a = 2")
    assert digest("**/*.py") == before
    (tmp_path / "jit.py").write_text("a = 3")
    assert digest("**/*.py") != before


@pytest.mark.parametrize("command", ["plan", "run"])
@pytest.mark.long
def test_commands_print_to_non_unicode_output(tmp_path, command):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    ended = run_cli(command, FROZEN / "plain.toml", cwd=tmp_path, env=env, encoding="cp1252")
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("fault", [errno.ENOLCK, errno.EBADF, errno.EIO])
@pytest.mark.long
def test_held_lock_excludes_process_whose_flock_fails(tmp_path, monkeypatch, fault):
    def raise_lock_error(*_, **__):
        raise OSError(fault, "no flock")

    lock = tmp_path / "lock"
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    hold = "from sgdsweep import locks; import pathlib, sys\nlocks.LEASE_SECONDS = 1.0\n"
    hold += "with locks.locked(pathlib.Path(sys.argv[1]), wait=False): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, lock], **pipes) as holder:
        holder.stdout.readline()
        for flock in raise_lock_error, filelock.lock_descriptor:
            monkeypatch.setattr(filelock, "lock_descriptor", flock)
            with pytest.raises(locks.LockBusyError), locks.locked(lock, wait=False):
                pass
            assert locks.is_held(lock) and lock.exists()
        holder.communicate(b"\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("full", ["IndexDataCacheFile.save", "_CacheLocator.ensure_cache_path"])
@pytest.mark.long
def test_kernels_run_with_full_cache_directory(tmp_path, full):
    setup = "from numba.core import caching\ndef full(*_): raise OSError(28, 'No space left')\n"
    command = [sys.executable, "-c", f"{setup}caching.{full} = full{SOLVE}"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output(command, env=env, text=True) == "2.0\n"
