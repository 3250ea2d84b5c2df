"""What each operation should give, and how far off it may be. Plain PyTorch in float64: nothing here calls gemm8."""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from support.formats import CLAMPED_SWIGLU, E4M3, FP32, GATED, GROUP, INT8, SPANS, grid_shape, largest, spread

# ||out - ref|| / ||ref|| for fp32 output, on normal and on same-sign data.
NORMAL_BOUND = {"precise": 3e-4, "exact": 1e-5}
SAME_SIGN_BOUND = {"precise": 1e-3, "exact": 1e-5}
# Below this many elements in a matrix, cancellation in a few of them can decide a norm-wise ratio.
ENOUGH_FOR_A_NORM = 256
# A few fp32 roundings.
EPILOGUE_ERROR = 2.0**-21
# Half the smallest fp32. A gate's curve is rounded by up to this before the up projection multiplies it.
SUBNORMAL_ROUNDING = 2.0**-150
# An activation's absolute error over |x|: with full precision, and with the hardware's tanh.
EXACT_ACTIVATION_ERROR, APPROXIMATE_ACTIVATION_ERROR = 1e-6, 3e-4
# But for ReLU squared, no activation is steeper than GELU at sqrt(2).
STEEPEST_SLOPE = 1.13
# A sum of squares, a root and two products in fp32.
NORM_ERROR = 1e-5

FUNCTIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: functional.relu(x).square(),
}
GATE_CURVES = {"swiglu": "silu", "geglu": "gelu_tanh", "geglu_erf": "gelu", CLAMPED_SWIGLU: "quick_gelu"}
CLAMP_LIMIT, UP_OFFSET = 1.5, 1.0


@dataclass(frozen=True)
class Expected:
    """A float64 result with its error bounds, which every step carries forward.

    A result may be off by `rounding`. What is left over must be within `worst` at every element, and within
    `typical` in norm.
    """

    value: torch.Tensor
    worst: torch.Tensor
    typical: torch.Tensor
    rounding: torch.Tensor

    @classmethod
    def within(cls, value, relative_error=0.0):
        zeros = torch.zeros_like(value)
        return cls(value, zeros, zeros, relative_error * value.abs())

    @property
    def errors(self):
        return self.worst, self.typical, self.rounding

    def __getitem__(self, index):
        return Expected(self.value[index], *(error[index] for error in self.errors))

    def plus(self, term):
        if term is None:
            return self
        term = term.double()
        rounding = self.rounding + EPILOGUE_ERROR * (self.value.abs() + term.abs())
        return replace(self, value=self.value + term, rounding=rounding)

    def scaled(self, factor):
        result = Expected(self.value * factor, *(error * abs(factor) for error in self.errors))
        return replace(result, rounding=result.rounding + EPILOGUE_ERROR * result.value.abs())

    def activated(self, activation, accumulate="precise"):
        if activation is None:
            return self
        if activation not in GATED:
            return self._through_curve(activation, accumulate)
        width = self.value.shape[-1] // 2
        gate, up = self[..., :width], self[..., width:]
        if activation == CLAMPED_SWIGLU:
            gate = replace(gate, value=gate.value.clamp(max=CLAMP_LIMIT))
            up = replace(up, value=up.value.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)).plus(up.value.new_tensor(UP_OFFSET))
        y = gate._through_curve(GATE_CURVES[activation], accumulate)
        y = replace(y, rounding=y.rounding + SUBNORMAL_ROUNDING)
        most_up = up.value.abs() + up.worst + up.rounding
        errors = (of_y * most_up + y.value.abs() * of_up for of_y, of_up in zip(y.errors, up.errors, strict=True))
        return Expected(y.value * up.value, *errors)

    def _through_curve(self, curve, accumulate):
        value = FUNCTIONS[curve](self.value)
        if curve == "relu2":
            slope, own_error = 2 * (self.value + self.worst + self.rounding).clamp(min=0), EPILOGUE_ERROR * value
        else:
            approximate = self.value.is_cuda and accumulate != "exact" and curve != "relu"
            slope = STEEPEST_SLOPE
            own_error = (APPROXIMATE_ACTIVATION_ERROR if approximate else EXACT_ACTIVATION_ERROR) * self.value.abs()
        worst, typical, rounding = (slope * error for error in self.errors)
        return Expected(value, worst, typical, rounding + own_error)

    def stored_as(self, dtype):
        """Saturates, and allows half a unit in the last place."""
        value = self.value.clamp(-largest(dtype), largest(dtype))
        if dtype == INT8:
            return replace(self, value=value, rounding=self.rounding + 0.5)
        info = torch.finfo(dtype)
        reach = (value.abs() + self.worst + self.rounding).clamp(info.smallest_normal, info.max)
        binade = (reach.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
        return replace(self, value=value, rounding=self.rounding + binade * (info.eps / 2))

    def requantized(self, dtype, scale):
        return self.scaled(1 / scale).stored_as(dtype).scaled(scale)

    def requantized_by(self, scaling, dtype=E4M3):
        """The scales come from the computed values, so the binades' edges are unknown and nothing saturates."""
        reach = self.value.abs() + self.worst + self.rounding
        scale = each_scale(dynamic_scale(reach, scaling, dtype), reach.shape)
        if dtype == INT8:
            return replace(self, rounding=self.rounding + scale / 2)
        info = torch.finfo(dtype)
        half_unit = torch.maximum(reach, scale * info.smallest_normal) * (info.eps / 2)
        return replace(self, rounding=self.rounding + half_unit)

    def rounded_to(self, dtype, scale=1.0, scale_error=0.0):
        """Rounds the value itself, and allows a whole unit where its error may cross a tie.

        Where errors are far below a unit, this is far tighter than `requantized`. `scale_error` is relative.
        """

        def nearest(value):
            stored = (value / scale).clamp(-largest(dtype), largest(dtype)).float()
            return (stored.round() if dtype == INT8 else stored.to(dtype)).double() * scale

        slack = self.worst + self.rounding + scale_error * self.value.abs()
        low, high = nearest(self.value - slack), nearest(self.value + slack)
        rounding = high - low + scale_error * torch.maximum(low.abs(), high.abs())
        return replace(Expected.within(nearest(self.value)), rounding=rounding)

    def rounded_by(self, scaling, dtype):
        """`rounded_to`, under the scales that the computed values give."""
        reach = self.value.abs() + self.worst + self.rounding
        scale, most = (each_scale(dynamic_scale(each, scaling, dtype), reach.shape) for each in (self.value, reach))
        return self.rounded_to(dtype, scale, most / scale - 1 + EPILOGUE_ERROR)

    def times(self, b):
        """The next product of a chain. Its operand's errors are independent, so typically they add as squares."""
        own = product(self.value, b)
        worst = own.worst + (self.worst + self.rounding) @ b.abs()
        typical = own.typical + ((self.typical + self.rounding).square() @ b.square()).sqrt()
        return replace(own, worst=worst, typical=typical)


def each_scale(grid, shape):
    return spread(grid.double(), shape)


def real(data, scale=None):
    """stored value * scale"""
    values = data.double()
    if scale is None:
        return values
    return values * (each_scale(scale, data.shape) if torch.is_tensor(scale) else scale)


def product(a, b, accumulate="precise"):
    """a @ b for real values of mixed sign.

    No data is worse for a truncating sum than same-sign data, whose result is |a| @ |b|. So the same-sign bound on
    that holds however much cancels; it is doubled since one element strays further than a norm does. The fast mode
    lets the errors of the 128-element sums pile up, as a random walk.
    """
    value = a @ b
    growth = math.sqrt(max(a.shape[-1] / GROUP, 1)) if accumulate == "fast" else 1
    mode = "exact" if accumulate == "exact" else "precise"
    worst = (a.abs() @ b.abs()) * (2 * SAME_SIGN_BOUND[mode] * growth)
    typical = value.abs() * (NORMAL_BOUND[mode] * growth)
    return Expected(value, worst, typical, torch.zeros_like(value))


def scaled_mm(a, b, scale_a=None, scale_b=None, bias=None, activation=None, addend=None, accumulate="precise"):
    """The result before `out_scale` and the cast. int32 and fp32 sums are exact in every mode."""
    if torch.is_tensor(scale_a) and scale_a.dim() == 1:
        scale_a = scale_a[:, None]
    sums = product(real(a, scale_a), real(b, scale_b), "exact" if a.dtype in (INT8, FP32) else accumulate)
    return sums.plus(bias).activated(activation, accumulate).plus(addend)


def amax(x, scaling):
    """The largest finite magnitude under each scale."""
    magnitudes = x.abs().nan_to_num(0, 0, 0)
    if x.numel() == 0:
        return magnitudes.new_zeros(grid_shape(x.shape, scaling))
    if scaling == "tensor":
        return magnitudes.amax().reshape(grid_shape(x.shape, scaling))
    for span in reversed(SPANS[scaling][-x.dim() :]):
        span = span or magnitudes.shape[-1]
        padded = functional.pad(magnitudes, (0, -magnitudes.shape[-1] % span))
        magnitudes = padded.unflatten(-1, (-1, span)).amax(-1)
        magnitudes = magnitudes.mT if x.dim() > 1 else magnitudes
    return magnitudes


def _divide(numerator, denominator):
    """The correctly rounded fp32 quotient, for which float64 has bits enough.

    The denominator is a tensor, because PyTorch multiplies by the reciprocal of a number.
    """
    return (numerator.double() / denominator.double()).float()


def dynamic_scale(x, scaling, dtype, power_of_two=False, amax_limit=None):
    limited = amax(x.float(), scaling).clamp(1e-30, amax_limit)
    scale = _divide(limited, torch.full_like(limited, largest(dtype)))
    if power_of_two:
        return ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(FP32)
    return scale


def quantize(x, scale, dtype):
    """The stored values. In FP8, every non-finite input comes back as NaN."""
    quotient = _divide(x, spread(scale, x.shape)).clamp(-largest(dtype), largest(dtype))
    if dtype == INT8:
        return quotient.nan_to_num(0).round().to(INT8)
    return torch.where(x.isfinite(), quotient, math.nan).to(dtype)


def rms_norm(x, weight, eps):
    x, gain = x.double(), 1 if weight is None else weight.double()
    return Expected.within(x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain, NORM_ERROR)


def layer_norm(x, weight, bias, eps):
    """The mean may be off by NORM_ERROR of the deviation, however large it is itself."""
    centred = x.double() - x.double().mean(-1, keepdim=True)
    normed = rms_norm(centred, weight, eps)
    of_mean = NORM_ERROR * (1 if weight is None else weight.double().abs())
    return replace(normed, rounding=normed.rounding + of_mean).plus(bias)
