"""Every kernel starts while its predecessor still runs, so it must wait before it touches what that one uses."""

import gc
from dataclasses import replace

import pytest
import torch

import gemm8
from gemm8 import _core
from support import calls, streams
from support.activity import check_each
from support.compare import assert_same_bits
from support.formats import BF16, E4M3, FP32, INT8, name_of
from support.late_copy import has_dependent_launch, impatient_copy, late_copy
from support.products import Case, Product, forcing
from support.tensors import ALIGNED, LAYOUTS, POISON, memory_of
from support.walk import SCALING_PAIRS, runs

every_call = pytest.mark.parametrize("name", calls.NAMES)
few_and_many_tokens = pytest.mark.parametrize("m", [5, 300])


def check_late_writes(call, promised=()):
    """The predecessor writes one argument over poison, once for each."""
    wanted = call.run_alone()

    def check(name):
        index = call.names.index(name)
        memory = memory_of(call.tensors[index])
        call.reset()
        memory.fill_(POISON)
        streams.synchronize(call.device)
        late_copy(memory, call.first_contents[index])
        calls.assert_same_results(call.run(), wanted)

    check_each([name for name in call.names if name not in promised], check)


def check_late_read(call, name):
    """The predecessor still reads an argument that the call writes."""
    call.reset()
    memory = memory_of(call.arguments[name])
    before, seen = memory.clone(), torch.zeros_like(memory)
    streams.synchronize(call.device)
    late_copy(seen, memory)
    call.run()
    assert_same_bits(seen, before)


def test_the_predecessor_catches_a_kernel_that_does_not_wait(gpu):
    """Without this, the other tests could pass for want of any overlap."""
    if not has_dependent_launch(gpu):
        pytest.skip("needs dependent launch")
    fresh = torch.ones(4096, dtype=torch.uint8, device=gpu)
    overtaken = []
    for _ in range(20):
        buffer, seen = torch.zeros_like(fresh), torch.ones_like(fresh)
        late_copy(buffer, fresh)
        impatient_copy(seen, buffer)
        overtaken.append(not seen.any())
        assert_same_bits(buffer, fresh)
    assert any(overtaken)


@pytest.mark.parametrize("constant_b", [False, True], ids=["", "constant_b"])
@pytest.mark.parametrize("scalings", SCALING_PAIRS, ids=name_of)
@pytest.mark.parametrize("types", [(E4M3, E4M3), (BF16, INT8)], ids=name_of)
def test_every_product_kernel_waits(device, kernel_prefix, types, scalings, constant_b):
    base = Case(1, 136, 1040, types, scalings, bias=BF16, addend=BF16, out_scale=0.5, amax=True, constant_b=constant_b)
    cases = [replace(base, m=m) for m in (200, 60, 5)] + [replace(base, m=m, activation="swiglu") for m in (200, 5)]
    cases += [replace(base, m=5, amax=False, addend=each) for each in (BF16, None)]  # for the kernels that lack them

    def check(run):
        call = calls.Call(
            gemm8.scaled_mm, ["out", "amax"] if run.case.amax else ["out"], **Product(run.case, device).arguments()
        )
        with forcing(run.config):
            check_late_writes(call, promised=["['b']", "['scale_b']"] if constant_b else [])
            check_late_read(call, "out")

    check_each(runs(cases, device, kernel_prefix, lambda _, config: (config.kernel, config.splits > 1)), check)


@every_call
@few_and_many_tokens
def test_every_function_waits_before_it_reads(device, m, name):
    call = calls.make(name, device, min(m, 9) if "long" in name else m)
    check_late_writes(call)
    for written in call.written:
        check_late_read(call, written)


@pytest.fixture
def no_garbage_collection():
    """It would free old tensors at any moment, and so change which memory the allocator hands out next."""
    gc.disable()
    yield
    gc.enable()


@every_call
@pytest.mark.usefixtures("no_garbage_collection")
def test_every_function_waits_before_it_writes(gpu, name):
    """The allocator hands out memory that the predecessor still reads, as stream order allows."""
    call = calls.make(name, gpu)
    before = [torch.full_like(memory_of(result), POISON) for result in call.run()]
    seen = [torch.zeros_like(memory) for memory in before]
    for index in range(len(before)):
        memory = memory_of(call.run()[index]).fill_(POISON)
        address = memory.data_ptr()
        late_copy(seen[index], memory)
        del memory
        assert memory_of(call.run()[index]).data_ptr() == address, "the allocator did not reuse the memory"
        assert_same_bits(seen[index], before[index])


@every_call
def test_the_order_holds_across_an_unrelated_call(device, name):
    """A kernel that ended without waiting would let its own successor overtake its predecessor."""
    between, last = calls.make(name, device), calls.make("quantize_row", device)
    between.run()
    wanted = last.run_alone()
    memory = memory_of(last.tensors[0]).fill_(POISON)
    late_copy(memory, last.first_contents[0])
    between.run()
    calls.assert_same_results(last.run(), wanted)


@few_and_many_tokens
@pytest.mark.parametrize(
    ("layout", "scale_type"), [("transposed", FP32), ("aligned", BF16), ("offset", BF16)], ids=name_of
)
def test_the_promise_does_not_cover_copies_of_the_weights(device, m, layout, scale_type):
    """Calls in a row reuse one workspace, which at first holds the previous call's weights."""
    case = Case(m, 520, 1040, scalings=("group", "block"), layouts=(ALIGNED, LAYOUTS[layout]), constant_b=True)
    products = [Product(case, device, lambda inputs: {"scale_b": inputs["scale_b"].to(scale_type)}) for _ in range(3)]
    wanted = [product.check() for product in products]
    arguments = [product.arguments() for product in products]
    a = memory_of(arguments[0]["a"])
    values = a.clone()
    a.fill_(POISON)
    streams.synchronize(device)
    late_copy(a, values)
    calls.assert_same_results([gemm8.scaled_mm(**each) for each in arguments], wanted)


@few_and_many_tokens
@pytest.mark.parametrize("name", [name for name in calls.NAMES if name.startswith(("linear", "mlp"))])
@pytest.mark.usefixtures("planned_and_streamed")
def test_layers_with_promised_weights(device, m, name):
    """The promise covers no bias, and no weight of a norm."""
    call = calls.make(name, device, m)
    call.arguments["constant_weight" if name.startswith("linear") else "constant_weights"] = True
    check_late_writes(call, [each for each in call.names if each.startswith(("['weight']", "['up']", "['down']"))])


@every_call
def test_without_dependent_launch_a_successor_need_not_wait(device, name):
    call = calls.make(name, device)
    wanted = call.run_alone()
    copy = impatient_copy if has_dependent_launch(device) else torch.Tensor.copy_
    seen = torch.zeros_like(memory_of(wanted[0]))
    copy(seen, seen)  # loads the kernel
    call.reset()
    with gemm8.configure(dependent_launch=False):
        streams.delay(device)
        results = call.run()
        copy(seen, memory_of(results[0]))
    calls.assert_same_results(results, wanted)
    assert_same_bits(seen, memory_of(results[0]))


def test_the_switch_is_put_back_and_takes_only_a_bool():
    with gemm8.configure(dependent_launch=False):
        assert not _core.exchange_dependent_launch(False)
    assert _core.exchange_dependent_launch(True)
    with pytest.raises(gemm8.Error, match="dependent_launch is 0"):
        gemm8.configure(dependent_launch=0)
