"""Cooperative cancellation: long computations call `raise_if_cancelled` several times a second."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("cancellation_check", default=None)


def raise_if_cancelled() -> None:
    """Call the check that `use_cancellation_check` installed in this thread, if there is one."""
    if check := _check.get():
        check()


@contextlib.contextmanager
def use_cancellation_check(check: Callable[[], None]) -> Iterator[None]:
    """Within the block, make `raise_if_cancelled` call `check`, which raises to stop the work."""
    with _check.set(check):
        yield
