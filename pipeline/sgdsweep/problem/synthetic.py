"""A synthetic spectrum as a parameter of another kind, such as `output_spectrum`."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from sgdsweep.arrays import Floats
from sgdsweep.problem.spectra import SYNTHETIC_SPECTRA, Spectrum
from sgdsweep.spec.base import expand_choice


def _parse_spectrum(entry: Any) -> Spectrum:
    spectrum, *others = expand_choice(entry, SYNTHETIC_SPECTRA)
    assert isinstance(spectrum, Spectrum)
    if others or spectrum.levels:
        raise ValueError("it takes no levels, and one value of each parameter; list whole spectra")
    return spectrum


def _normalize_entry(entry: Any) -> Any:
    identity = _parse_spectrum(entry).get_identity()
    return identity if len(identity) > 1 else identity["kind"]


# A kind, or a table with a kind and its parameters.
SyntheticSpectrum = Annotated[str | dict[str, Any], BeforeValidator(_normalize_entry)]


def list_eigenvalues(entry: SyntheticSpectrum, size: int) -> Floats:
    """Return the `size` eigenvalues of the spectrum `entry`, largest first."""
    spectrum = _parse_spectrum(entry)
    values = np.repeat(spectrum.compute_eigenvalues(size), spectrum.get_multiplicities(size))
    return -np.sort(-values) / (values.mean() if spectrum.normalize else 1.0)
