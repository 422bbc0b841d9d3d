"""The kinds of basis: the coordinates that an optimizer sees. Linear optimizers ignore them."""

from sgdsweep.arrays import Floats
from sgdsweep.problem.draws import draw_orthonormal_columns
from sgdsweep.spec.base import Choice
lazy from sgdsweep.problem.problem import Problem

MAX_DENSE_D = 8192  # a covariance of that size takes 0.5 GB, and half a minute to factor


class Basis(Choice):
    def build_rotation(self, problem: Problem, seed: int) -> Floats | None:
        """Return the eigenvectors as columns, or None if they are the coordinates."""
        return None


class NativeBasis(Basis):
    """The columns of a dataset, or the random features; otherwise the eigenbasis."""

    kind = "native"

    def build_rotation(self, problem: Problem, seed: int) -> Floats | None:
        native = problem.eigenvectors
        return native and native.vectors * native.signs


class EigenBasis(Basis):
    kind = "eigen"


class RandomBasis(Basis):
    """One Haar rotation for each seed and d."""

    kind = "random"

    def build_rotation(self, problem: Problem, seed: int) -> Floats:
        return draw_orthonormal_columns(["rotation", seed, problem.d], problem.d, problem.d)


BASES = (NativeBasis, EigenBasis, RandomBasis)
