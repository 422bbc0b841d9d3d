"""Serialize the arguments and results of tasks, with pickle's out-of-band buffers.

Dask copies bytes at every hop, but not arrays. It sends each array as a frame of its own, so only
the large ones stay outside the pickle. docs/performance.md says what that saves.
"""

import pickle
import uuid
from typing import Any

import numpy as np

type Packed = list[Any]  # uint8 arrays: the out-of-band buffers, and then the pickle
_MIN_BUFFER_BYTES = 2**17


def pack(value: object) -> Packed:
    """Return a serialized copy of `value`. NumPy copies the large arrays without the GIL."""
    buffers: Packed = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < _MIN_BUFFER_BYTES
        buffers.extend([] if is_small else [np.array(buffer.raw())])
        return is_small

    pickled = pickle.dumps(value, protocol=5, buffer_callback=keep_in_band)
    return [*buffers, np.frombuffer(pickled, np.uint8)]


def unpack(packed: Packed) -> Any:
    """Return the value of `pack`. Its arrays share the buffers, unless those are read-only."""
    return pickle.loads(packed[-1], buffers=[np.require(b, requirements="W") for b in packed[:-1]])


class Payload:
    """A packed value in a graph. Copies that Dask makes of one payload are equal.

    It has a random token, since Dask would otherwise hash the `repr` of all its data.
    """

    def __init__(self, value: object) -> None:
        self.packed, self._token = pack(value), uuid.uuid4()

    def __dask_tokenize__(self) -> str:
        return self._token.hex

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Payload) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __sizeof__(self) -> int:
        """Return the size by which the scheduler judges the cost of a transfer."""
        return sum(array.nbytes for array in self.packed)
