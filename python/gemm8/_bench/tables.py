"""Keeps the user's tuning table out of every timing but those that ask for it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from gemm8 import _core

_SWITCH = "GEMM8_IGNORE_TUNING"
_replaced: list[str | None] = []  # the switch's earlier values, of which the first is the user's


@contextmanager
def _switched(value: str | None) -> Iterator[None]:
    def switch(value: str | None) -> None:
        if value is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = value
        _core.forget_tuning()

    _replaced.append(os.environ.get(_SWITCH))
    switch(value)
    try:
        yield
    finally:
        switch(_replaced.pop())


def default_plans() -> AbstractContextManager[None]:
    return _switched("1")


def users_plans() -> AbstractContextManager[None]:
    """Lifts `default_plans`."""
    return _switched(_replaced[0] if _replaced else os.environ.get(_SWITCH))
