"""Settings that hold for every product in the process."""

from contextlib import AbstractContextManager, ExitStack

from gemm8 import _core
from gemm8._error import Error

_LARGEST_LIMIT = 2**31 - 1

is_batch_invariant = False  # a copy of the binding's setting, which torch.compile can read and guard


def configure(
    *, batch_invariant: bool | None = None, max_sms: int | None = None, dependent_launch: bool | None = None
) -> AbstractContextManager[object]:
    """Changes settings at once, for all threads. In a `with` statement, they are put back at its end.

    They reach functions, modules, drop-ins and compiled code alike. A CUDA graph keeps those of its capture.

    Args:
        batch_invariant: Gives a token's result the same bits whatever else is in the batch, at some cost in speed. Its
            scales must not depend on the batch either: use row, group or static ones.
        max_sms: The most SMs of a GPU that a product occupies, which leaves the rest to communication. 0 is no limit.
        dependent_launch: False keeps gemm8's kernels from overlapping each other, or those before and after a call.
    """
    for name, value in (("batch_invariant", batch_invariant), ("dependent_launch", dependent_launch)):
        if not (value is None or isinstance(value, bool)):
            raise Error(f"gemm8.configure: {name} is {value!r}. Use True or False.")
    if not (max_sms is None or (type(max_sms) is int and 0 <= max_sms <= _LARGEST_LIMIT)):
        raise Error(f"gemm8.configure: max_sms is {max_sms!r}. Use a whole number of SMs, or 0 for no limit.")
    restore = ExitStack()
    if batch_invariant is not None:
        restore.callback(_exchange_batch_invariant, _exchange_batch_invariant(batch_invariant))
    if max_sms is not None:
        restore.callback(_core.exchange_max_sms, _core.exchange_max_sms(max_sms))
    if dependent_launch is not None:
        restore.callback(_core.exchange_dependent_launch, _core.exchange_dependent_launch(dependent_launch))
    return restore


def _exchange_batch_invariant(on: bool) -> bool:
    global is_batch_invariant
    is_batch_invariant = on
    return _core.exchange_batch_invariant(on)
