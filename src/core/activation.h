// The activations, for every back end. A new one is a row of `kActivations`, and a branch of `activate` if its curve is
// new too.
#pragma once

#include <array>

#include "core/elementary.h"
#include "gemm8/matmul.h"

namespace gemm8::detail {

enum class Curve : std::uint8_t {
  identity,
  relu,
  relu_squared,
  gelu,       // the erf form
  gelu_tanh,  // the tanh form
  swish,      // x * sigmoid(slope * x)
};

/// What an activation computes: curve(x), or curve(gate) * up if it is gated.
struct Nonlinearity {
  Curve curve = Curve::identity;
  bool gated = false;
  bool clamped = false;  // if so, it is curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
  float slope = 1, limit = 0, up_offset = 0;

  /// Whether the tensor cores' kernels, which use the hardware's approximate tanh, would give another result.
  GEMM8_INLINE bool smooth() const { return curve >= Curve::gelu; }
  bool operator==(const Nonlinearity&) const = default;
};

struct NamedActivation {
  Activation value;
  const char* name;
  Nonlinearity computes;
};

/// In the enum's order.
constexpr std::array kActivations{
    NamedActivation{Activation::none, "", {}},
    NamedActivation{Activation::relu, "relu", {Curve::relu}},
    NamedActivation{Activation::gelu, "gelu", {Curve::gelu}},
    NamedActivation{Activation::gelu_tanh, "gelu_tanh", {Curve::gelu_tanh}},
    NamedActivation{Activation::silu, "silu", {Curve::swish}},
    NamedActivation{Activation::swiglu, "swiglu", {.curve = Curve::swish, .gated = true}},
    NamedActivation{Activation::geglu, "geglu", {.curve = Curve::gelu_tanh, .gated = true}},
    NamedActivation{Activation::quick_gelu, "quick_gelu", {.curve = Curve::swish, .slope = 1.702F}},
    NamedActivation{Activation::relu2, "relu2", {Curve::relu_squared}},
    NamedActivation{Activation::geglu_erf, "geglu_erf", {.curve = Curve::gelu, .gated = true}},
    NamedActivation{
        Activation::clamped_swiglu, "clamped_swiglu", {.curve = Curve::swish, .gated = true, .clamped = true}},
};

constexpr bool is_named(Activation activation) { return static_cast<std::size_t>(activation) < kActivations.size(); }
constexpr bool is_gated(Activation activation) {
  return is_named(activation) && kActivations[static_cast<int>(activation)].computes.gated;
}

/// Applies the curve to a few values at once, so that its run-time branch is paid once for all of them. With
/// `Approximate`, the smooth curves share one tanh instruction; without it they have full precision.
template <bool Approximate, int N>
GEMM8_INLINE void activate(float (&values)[N], const Nonlinearity& activation) {
  const Curve curve = activation.curve;
  if (curve == Curve::identity) return;
  const bool swish = curve == Curve::swish;
  const float slope = activation.slope;
  if (curve == Curve::relu) {
    GEMM8_UNROLL
    for (float& x : values) x = x < 0 ? 0 : x;
  } else if (curve == Curve::relu_squared) {
    GEMM8_UNROLL
    for (float& x : values) x = x < 0 ? 0 : x * x;
  } else if constexpr (Approximate) {
#ifdef __CUDA_ARCH__
    // Each is x/2 * (1 + tanh(x * polynomial(x^2))). The hardware's tanh is within 2^-11, and reaches +-1 exactly.
    if (curve == Curve::gelu) {
      GEMM8_UNROLL
      for (float& x : values) {
        // A minimax fit, within 3e-5 of the erf form. Beyond |x| = 7 the tanh is 1 and the polynomial would turn back.
        const float square = fminf(x * x, 49.F), half = 0.5F * x;
        x = half + half * __tanhf(x * (0.79750788F + square * (0.037005646F + square * -3.5151679e-4F)));
      }
    } else {
      const float linear = swish ? slope : 1.59576912F, cubic = swish ? 0.F : 0.28541926F;  // in powers of x/2
      GEMM8_UNROLL
      for (float& x : values) {
        const float half = 0.5F * x;
        x = half + half * __tanhf(half * (linear + cubic * half * half));
      }
    }
#endif
  } else if (curve == Curve::gelu) {
    GEMM8_UNROLL
    for (float& x : values) x = 0.5F * x * complementary_erf(-0.70710678F * x);
  } else {
    // 1 + tanh(u) is 2 / (1 + exp(-2u)), which does not cancel in the negative tail.
    GEMM8_UNROLL
    for (float& x : values) x = x / (1 + exponential(-x * (swish ? slope : 1.59576912F + 0.07135482F * x * x)));
  }
}

/// The two halves of a clamped gate. They compare, since fminf and fmaxf would turn a NaN into the limit.
template <int N>
GEMM8_INLINE void clamp_gate(float (&gate)[N], const Nonlinearity& activation) {
  GEMM8_UNROLL
  for (float& x : gate) x = x > activation.limit ? activation.limit : x;
}
template <int N>
GEMM8_INLINE void clamp_up(float (&up)[N], const Nonlinearity& activation) {
  const float limit = activation.limit;
  GEMM8_UNROLL
  for (float& x : up) x = (x > limit ? limit : x < -limit ? -limit : x) + activation.up_offset;
}

}  // namespace gemm8::detail
