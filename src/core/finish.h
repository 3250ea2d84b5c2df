// The one function that turns sums into outputs, for every kernel on every back end.
//
// It works on a *run*: the few values of the output that one thread holds at a time. Kernels differ in where a run's
// sums, scales and addend come from, so each describes that with a class:
//
//   sums(side, values)      the sums, each times its token's scale. Side 1 is a gated activation's up projection.
//   scales(side, values)    the scale of each value's weight row
//   biases(side, values)    each value's bias
//   fuses_bias(side)        whether the scale and the bias are one multiply-add, which rounds once
//   keep_before_bias(bits)  writes `out_before_bias`
//   addends(values)         each value's addend
//   live(i)                 false if value i lies beyond the output's edge
//
// It needs only the members for the steps that its `Recipe` allows.
#pragma once

#include "core/activation.h"
#include "core/packet.h"
#include "core/problem.h"

namespace gemm8::detail {

enum class When : std::uint8_t { never, always, if_asked };

/// What an instance of `finish_run` knows at compile time. A step that is `never` or `always` costs no branch, so the
/// common outputs get instances of their own.
struct Recipe {
  When bias = When::if_asked;
  When round_before_bias = When::if_asked, keep_before_bias = When::if_asked;
  When activation = When::if_asked, gate = When::if_asked;
  When addend = When::if_asked, amax = When::if_asked;
  When clamp = When::if_asked;     // of a gate
  When approximate = When::never;  // if asked: unless the product is "exact"
};

/// The scales and perhaps a bias, and nothing else.
GEMM8_INLINE constexpr Recipe plain_recipe(When bias) {
  using enum When;
  return {bias, never, never, never, never, never, never, never};
}

/// These three add a bias, which may be -0, and one more step. Smooth activations are approximate.
GEMM8_INLINE constexpr Recipe residual_recipe() {
  Recipe recipe = plain_recipe(When::always);
  recipe.addend = When::always;
  return recipe;
}
GEMM8_INLINE constexpr Recipe activated_recipe() {
  Recipe recipe = plain_recipe(When::always);
  recipe.round_before_bias = When::if_asked;
  recipe.activation = recipe.approximate = When::always;
  return recipe;
}
GEMM8_INLINE constexpr Recipe gated_recipe() {
  Recipe recipe = plain_recipe(When::always);
  recipe.activation = recipe.gate = recipe.approximate = When::always;
  return recipe;
}

template <When Known>
GEMM8_INLINE bool happens(bool asked) {
  return Known == When::if_asked ? asked : Known == When::always;
}

/// Left to itself the compiler may fuse a sum with the product before it in one kernel and not in the next.
GEMM8_INLINE float add_unfused(float x, float y) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(x, y);
#else
  return x + y;
#endif
}

template <int N>
GEMM8_INLINE void copy_run(float (&to)[N], const float (&from)[N]) {
  GEMM8_UNROLL
  for (int i = 0; i < N; ++i) to[i] = from[i];
}

template <int N, class Live>
GEMM8_INLINE void raise_amax(float& amax, const float (&values)[N], Live live) {
  GEMM8_UNROLL
  for (int i = 0; i < N; ++i) amax = fmaxf(amax, live(i) ? finite_magnitude(values[i]) : 0.F);
}

/// values = sums * scales + bias, for one side.
template <Recipe Known, int Side, class Run, int N>
GEMM8_INLINE void project(const Finishing& asked, const Run& run, float (&values)[N]) {
  const bool biased = happens<Known.bias>(asked.biased);
  const bool rounds = Side == 0 && happens<Known.round_before_bias>(asked.rounds_before_bias);
  const bool keeps = Side == 0 && happens<Known.keep_before_bias>(asked.keeps_before_bias);
  float scales[N], biases[N];
  run.sums(Side, values);
  if (Run::fuses_bias(Side) && biased && !rounds && !keeps) {
    run.scales(Side, scales), run.biases(Side, biases);
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) values[i] = fmaf(values[i], scales[i], biases[i]);
    return;
  }
  run.scales(Side, scales);
  GEMM8_UNROLL
  for (int i = 0; i < N; ++i) values[i] *= scales[i];
  if (rounds || keeps) {
    const auto rounded = Packet<DType::bf16, N>::of(values);
    if constexpr (Known.keep_before_bias != When::never) {
      if (keeps) run.keep_before_bias(rounded);
    }
    if (rounds) rounded.widen(values);
  }
  if (!biased) return;
  run.biases(Side, biases);
  GEMM8_UNROLL
  for (int i = 0; i < N; ++i) values[i] = add_unfused(values[i], biases[i]);
}

/// values = activation(sums * scales + bias) + addend, and `amax` is raised to them. `cast_run` does the rest.
template <Recipe Known, class Run, int N>
GEMM8_INLINE void finish_run(const Finishing& asked, const Run& run, float (&values)[N], float& amax) {
  const Nonlinearity& activation = asked.activation;
  project<Known, 0>(asked, run, values);
  if constexpr (Known.activation != When::never) {
    const bool gated = happens<Known.gate>(activation.gated);
    const bool clamped = gated && happens<Known.clamp>(activation.clamped);
    if (clamped) clamp_gate(values, activation);
    if constexpr (requires { run.activate(values, activation); })
      run.activate(values, activation);  // the CPU compiles it once for each instruction set
    else if (happens<Known.approximate>(!asked.exact))
      activate<true>(values, activation);
    else
      activate<false>(values, activation);
    if constexpr (Known.gate != When::never) {
      if (gated) {
        float up[N];
        project<Known, 1>(asked, run, up);
        if (clamped) clamp_up(up, activation);
        GEMM8_UNROLL
        for (int i = 0; i < N; ++i) values[i] *= up[i];
      }
    }
  }
  if constexpr (Known.addend != When::never) {
    if (happens<Known.addend>(asked.adds)) {
      float addends[N];
      run.addends(addends);
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) values[i] = add_unfused(values[i], addends[i]);
    }
  }
  if constexpr (Known.amax != When::never) {
    if (happens<Known.amax>(asked.tracks_amax)) raise_amax(amax, values, [&](int i) { return run.live(i); });
  }
}

/// The same, for a recipe that has no amax.
template <Recipe Known, class Run, int N>
GEMM8_INLINE void finish_run(const Finishing& asked, const Run& run, float (&values)[N]) {
  static_assert(Known.amax == When::never);
  float unused = 0;
  finish_run<Known>(asked, run, values, unused);
}

/// A finished value times `factor`, as `encode<Type>` should get it.
template <DType Type>
GEMM8_INLINE float scaled_for_output(float value, float factor) {
  return is_fp8(Type) ? keep_non_finite(value * factor, value) : value * factor;
}

/// The output's bits for finished values. `factor` is the reciprocal of the output's scale.
template <DType Type, int N>
GEMM8_INLINE Packet<Type, N> cast_run(float (&values)[N], float factor) {
  GEMM8_UNROLL
  for (float& value : values) value = scaled_for_output<Type>(value, factor);
  return Packet<Type, N>::of(values);
}

}  // namespace gemm8::detail
