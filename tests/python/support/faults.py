"""Ways to spoil good arguments of scaled_mm. Each returns the arguments to replace, then what the error must say."""

import re

import torch

import gemm8
from support.formats import BF16, E4M3, FP16, FP32, INT8
from support.tensors import memory_of, poisoned

ALL = []


def assert_refused(call, function, *phrases):
    """The error names the call, and holds each phrase as whole words. A shape stands for its printed form."""
    try:
        call()
    except gemm8.Error as error:
        message = str(error)
    else:
        raise AssertionError(f"gemm8.{function} took the call")
    assert message.startswith(f"gemm8.{function}: "), message
    for phrase in phrases:
        text = phrase if isinstance(phrase, str) else str(list(phrase))
        assert re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message), f"{text!r} is not in {message!r}"


def fault(function):
    ALL.append(function)
    return function


def _like(tensor, shape=None, dtype=None):
    return poisoned(tensor.shape if shape is None else shape, dtype or tensor.dtype, tensor.device)


def _longer(shape, axis, by=1):
    shape = list(shape)
    shape[axis] += by
    return shape


def _tensor_among(rng, arguments, *names):
    return rng.choice([name for name in names if torch.is_tensor(arguments.get(name))])


@fault
def different_k(rng, arguments):
    a, b = arguments["a"], arguments["b"]
    a = _like(a, _longer(a.shape, -1, rng.choice([-1, 1, 16])))
    return {"a": a, "scale_a": None}, a.shape, b.shape


@fault
def batches_that_do_not_broadcast(rng, arguments):
    a, b = (_like(arguments[name], (count, *arguments[name].shape[-2:])) for name, count in (("a", 2), ("b", 3)))
    return {"a": a, "b": b, "scale_a": None, "scale_b": None}, a.shape, b.shape


@fault
def scale_that_fits_no_scaling(rng, arguments):
    name = rng.choice("ab")
    data = arguments[name]
    k_axis, row_axis = (-1, -2) if name == "a" else (-2, -1)
    shape = [1] * data.dim()
    axis, extent = rng.choice([(k_axis, data.shape[k_axis] + 1), (k_axis, 3), (row_axis, data.shape[row_axis] + 1)])
    shape[axis] = extent
    return {f"scale_{name}": _like(data, shape, FP32)}, f"scale_{name}", shape, data.shape


@fault
def scale_of_another_rank(rng, arguments):
    name = rng.choice("ab")
    data = arguments[name]
    shape = [2] * rng.choice([data.dim() + 1, max(data.dim() - 1, 3) + (data.dim() in (2, 3))])
    return {f"scale_{name}": _like(data, shape, FP32)}, f"scale_{name}", shape


@fault
def unsupported_dtype(rng, arguments):
    name = _tensor_among(rng, arguments, "a", "b", "scale_a", "scale_b", "bias", "addend", "out", "out_scale", "amax")
    dtype = rng.choice([torch.float64, torch.int32, torch.uint8, torch.bool, torch.float8_e4m3fnuz, torch.complex64])
    return {name: _like(arguments[name], dtype=dtype)}, name


@fault
def operands_that_do_not_pair(rng, arguments):
    types = rng.choice([(E4M3, INT8), (INT8, E4M3), (BF16, FP16), (FP32, E4M3), (FP16, FP32), (E4M3, BF16)])
    return {name: _like(arguments[name], dtype=dtype) for name, dtype in zip("ab", types, strict=True)}, "a", "b"


@fault
def eight_bits_where_a_float_belongs(rng, arguments):
    name = rng.choice(["scale_a", "scale_b", "bias", "addend", "out_scale", "amax"])
    return {name: _like(arguments["a"], (1,), rng.choice([E4M3, INT8]))}, name


@fault
def int8_output(rng, arguments):
    return {"out": _like(arguments["out"], dtype=INT8)}, "out", "int8"


@fault
def output_of_another_shape(rng, arguments):
    out = arguments["out"]
    shape = rng.choice([_longer(out.shape, rng.randrange(out.dim())), (1, *out.shape), (out.numel(),)])
    return {"out": _like(out, shape)}, "out", shape, out.shape


@fault
def output_of_another_dtype_than_asked(rng, arguments):
    return {"out_dtype": FP16 if arguments["out"].dtype == BF16 else BF16}, "out_dtype"


@fault
def output_that_overlaps_itself(rng, arguments):
    out = arguments["out"]
    return {"out": out.narrow(rng.choice([-1, -2]), 0, 1).expand_as(out)}, "out", "overlap"


@fault
def output_that_overlaps_an_input(rng, arguments):
    name = _tensor_among(rng, arguments, "a", "b", "scale_a", "scale_b", "bias", "out_scale")
    old, out = arguments[name], arguments["out"]
    memory = memory_of(poisoned((old.numel() + out.numel(),), FP32, out.device))
    new, out = (memory.view(like.dtype)[: like.numel()].view(like.shape) for like in (old, out))
    return {name: new, "out": out}, name, "out", "overlaps"


@fault
def addend_that_is_a_shifted_output(rng, arguments):
    out = arguments["out"]
    wider = _like(out, _longer(out.shape, -1), FP32)
    return {"out": wider[..., 1:], "addend": wider[..., :-1]}, "addend", "out", "overlaps"


@fault
def term_that_does_not_broadcast(rng, arguments):
    name = rng.choice(["bias", "addend"])
    shape = (arguments["b"].shape[-1] + 1,)
    return {name: _like(arguments["a"], shape, FP32)}, name, shape


@fault
def several_values_where_one_belongs(rng, arguments):
    name = rng.choice(["out_scale", "amax"])
    return {name: _like(arguments["a"], (2,), FP32)}, name, (2,)


@fault
def odd_gated_width(rng, arguments):
    b = _like(arguments["b"], (*arguments["b"].shape[:-1], 7))
    return {"b": b, "scale_b": None, "bias": None, "activation": rng.choice(["swiglu", "geglu"])}, b.shape


@fault
def unknown_option(rng, arguments):
    name, known = rng.choice([("activation", "gelu_tanh"), ("accumulate", "precise"), ("backend", "native")])
    return {name: "tf32"}, name, "tf32", known


@fault
def another_device(rng, arguments):
    name = _tensor_among(rng, arguments, "b", "scale_a", "scale_b", "bias", "addend", "out")
    old = arguments[name]
    other = "cpu" if old.is_cuda else "meta"
    return {name: torch.empty(old.shape, dtype=old.dtype, device=other)}, name, other


@fault
def not_a_tensor(rng, arguments):
    name = rng.choice(["a", "b", "scale_a", "scale_b", "bias", "addend"])
    return {name: rng.choice([[[1.0]], "1"])}, name


@fault
def input_that_requires_a_gradient(rng, arguments):
    return {"bias": torch.zeros(arguments["b"].shape[-1], device=arguments["b"].device, requires_grad=True)}, "bias"
