// How a thread of a streaming kernel finishes one output.
#pragma once

#include "core/finish.h"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/stream/job.h"

namespace gemm8::detail::stream {

/// A bias or an addend. Nothing touches it between `load` and `get`, so the thread does not wait for it.
class Term {
 public:
  __device__ __forceinline__ void aim(const Elements& from, bool live, int row, int col) {
    address_ = live && from.data ? from.at(row, col) : nullptr;
    ptx::settle(address_);
  }
  __device__ __forceinline__ void prefetch() const {
    if (address_) ptx::prefetch_to_l2(address_);
  }
  __device__ __forceinline__ void load(DType type) {
    bits_ = 0;
    if (address_) bits_ = ptx::load_word_or_half(address_, type == DType::fp32);
  }
  __device__ __forceinline__ float get(DType type) const {
    return type == DType::fp16 ? decode<DType::fp16>(bits_) : bits_as<float>(bits_ << (type == DType::bf16 ? 16 : 0));
  }

 private:
  const char* address_;
  std::uint32_t bits_;
};

/// One value with all its terms, as `finish_run` takes it.
struct LoneRun {
  using Values = float[1];

  __device__ static constexpr bool fuses_bias(int) { return false; }
  __device__ void sums(int side, Values& value) const { value[0] = of_side(side, sum); }
  __device__ void scales(int side, Values& value) const { value[0] = of_side(side, scale); }
  __device__ void biases(int side, Values& value) const { value[0] = of_side(side, bias); }
  __device__ void addends(Values& value) const { value[0] = addend; }
  /// The up projection's row of a tile is eight lanes on.
  __device__ static float of_side(int side, float own) {
    return side ? __shfl_down_sync(~0U, own, kTileRows / 2) : own;
  }

  float sum, scale, bias, addend;
};

/// Whole warps call it.
__device__ __forceinline__ float finish_lone(const LoneRun& run, const Nonlinearity& activation, bool exact) {
  using enum When;
  constexpr Recipe kRecipe{.bias = always,
                           .round_before_bias = never,
                           .keep_before_bias = never,
                           .addend = always,
                           .amax = never,
                           .approximate = if_asked};
  float value[1];
  if (activation.curve == Curve::identity)
    finish_run<residual_recipe()>({activation}, run, value);
  else
    finish_run<kRecipe>({.activation = activation, .exact = exact}, run, value);
  return value[0];
}

/// Does nothing if `to` is null.
__device__ __forceinline__ void store_lone(char* to, DType dtype, float finished, float out_scale) {
  if (!to) return;
  const float inverse_scale = out_scale == 1 ? 1 : 1 / out_scale;
  float value[1]{finished};
  with_output_type(dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    *reinterpret_cast<Bits<kType>*>(to) = cast_run<kType>(value, inverse_scale).bits(0);
  });
}

}  // namespace gemm8::detail::stream
