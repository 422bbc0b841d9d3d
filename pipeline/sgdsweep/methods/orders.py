"""The orders in which SGD takes the rows of a training set."""

from collections.abc import Iterator

import numpy as np

from sgdsweep.arrays import Ints
from sgdsweep.spec.base import Choice

_BLOCK_SIZE = 4096


class Order(Choice):
    """The base class of row orders. Add a subclass to `ORDERS` to offer it in specs."""

    def iter_row_blocks(self, random: np.random.RandomState, count: int) -> Iterator[Ints]:
        """Yield the endless sequence of indices below `count`, in blocks of any length."""
        raise NotImplementedError


class Replacement(Order):
    """Independent, uniform draws."""

    kind = "replacement"

    def iter_row_blocks(self, random: np.random.RandomState, count: int) -> Iterator[Ints]:
        while True:
            yield (random.random_sample(_BLOCK_SIZE) * count).astype(np.int64)


class Reshuffle(Order):
    """A new permutation for each pass. A batch may span two passes."""

    kind = "reshuffle"

    def iter_row_blocks(self, random: np.random.RandomState, count: int) -> Iterator[Ints]:
        while True:
            keys = random.random_sample((max(1, _BLOCK_SIZE // count), count))
            yield np.argsort(keys).ravel()


ORDERS = (Replacement, Reshuffle)
