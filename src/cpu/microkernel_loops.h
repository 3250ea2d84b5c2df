// The microkernel's loops, over an instruction set `Isa` with:
//   Vector, kLanes          a vector of floats
//   Bytes, Words            vectors of bytes and of 32-bit words
//   load<Type>(from, pair)  widens 2 * kLanes elements, each divided by kUnit<Type>
// Each includer's `Isa` is in an unnamed namespace, which keeps one set's code out of another's callers.
#pragma once

#include "core/activation.h"
#include "cpu/four_bit_loops.h"
#include "cpu/microkernel.h"

namespace gemm8::detail::cpu {

/// FP8 values, each sign-extended to 16 bits, as fp16 values that are `kUnitThroughHalves` times too small.
/// Without `KeepsNan`, e4m3's NaN becomes a number.
template <DType Type, class Isa, bool KeepsNan>
typename Isa::Halves as_halves(typename Isa::Halves extended) {
  if constexpr (Type == DType::e5m2) return extended << 8;
  const auto halves = extended << 7 & 0xBF80;
  if constexpr (!KeepsNan) return halves;
  // Only NaN, all ones, carries into fp16's top exponent bit, and with that bit it is NaN there too.
  return halves | ((halves + 0x80) & 0x4000);
}
template <DType Type>
constexpr float kUnitThroughHalves = Type == DType::e4m3 ? 256 : 1;  // the two formats' exponent biases differ by 8

template <class Isa>
struct Loops {
  using Vector = typename Isa::Vector;
  static constexpr int kLanes = Isa::kLanes, kPair = 2 * kLanes;

  static Vector load(const float* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
  }

  static void widen(const void* from, DType dtype, int groups, const float* scales, float* to) {
    with_type(dtype, [&]<DType Type>(TypeTag<Type>) {
      for (std::ptrdiff_t i = 0; i < std::ptrdiff_t{groups} * kGroup; i += kPair) {
        Vector pair[2];
        Isa::template load<Type>(static_cast<const Bits<Type>*>(from) + i, pair);
        for (int half = 0; half < 2; ++half) {
          const Vector value = pair[half] * Isa::template kUnit<Type> * scales[i / kGroup];
          memcpy(to + i + std::ptrdiff_t{half} * kLanes, &value, sizeof value);
        }
      }
    });
  }

  static void multiply(const float* weights, const float* tokens, int depth, double* sums) {
    Vector partial[kPanelWeights][2]{};
#pragma GCC unroll 4
    for (std::ptrdiff_t k = 0; k < depth; ++k) {
      const Vector low = load(tokens + k * kPair), high = load(tokens + k * kPair + kLanes);
#pragma GCC unroll 6
      for (std::ptrdiff_t row = 0; row < kPanelWeights; ++row) {
        partial[row][0] += low * weights[row * depth + k];
        partial[row][1] += high * weights[row * depth + k];
      }
    }
    float flat[kPanelWeights * kPair];
#pragma GCC unroll 12
    for (std::ptrdiff_t i = 0; i < std::ptrdiff_t{2} * kPanelWeights; ++i) {
      const Vector value = partial[i / 2][i % 2];
      memcpy(flat + i * kLanes, &value, sizeof value);
    }
    for (int i = 0; i < kPanelWeights * kPair; ++i) sums[i] += flat[i];
  }

  template <DType Type, int Tokens>
  static void dot_of(const Bits<Type>* weights, int groups, const float* scales, const float* tokens,
                     std::ptrdiff_t pitch, double* sums) {
    using Bytes = typename Isa::Bytes;
    const std::ptrdiff_t depth = std::ptrdiff_t{groups} * kGroup;
    Vector total[Tokens]{};
    Bytes highest{};  // e4m3's NaN is all ones but for its sign. Looking at bytes takes a third of the instructions.
    for (std::ptrdiff_t first = 0; first < depth; first += kGroup) {
      // The hardware's prefetcher stops at each page; this runs on into the next row.
      for (int line = 0; line < kGroup * size_of(Type); line += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(weights + first) + 2048 + line);
      for (std::size_t byte = 0; Type == DType::e4m3 && byte < kGroup; byte += sizeof(Bytes)) {
        Bytes codes;
        memcpy(&codes, weights + first + byte, sizeof codes);
        codes |= 0x80;
        highest = codes > highest ? codes : highest;
      }
      Vector partial[Tokens][2]{};
#pragma GCC unroll 8
      for (std::ptrdiff_t k = 0; k < kGroup; k += kPair) {
        Vector pair[2];
        Isa::template load<Type, false>(weights + first + k, pair);
#pragma GCC unroll 4
        for (int token = 0; token < Tokens; ++token) {
          partial[token][0] += pair[0] * load(tokens + token * pitch + first + k);
          partial[token][1] += pair[1] * load(tokens + token * pitch + first + k + kLanes);
        }
      }
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token)
        total[token] += (partial[token][0] + partial[token][1]) * scales[first / kGroup];
    }
    bool has_nan = false;
    for (std::size_t byte = 0; Type == DType::e4m3 && byte < sizeof(Bytes); ++byte) has_nan |= highest[byte] == 0xFF;
    for (int token = 0; token < Tokens; ++token) {
      double sum = has_nan ? NAN : 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += total[token][lane];
      sums[token] += sum * Isa::template kUnit<Type>;
    }
  }

  static void dot(const void* weights, DType dtype, int groups, const float* scales, const float* tokens,
                  int token_count, double* sums) {
    with_type(dtype, [&]<DType Type>(TypeTag<Type>) {
      static constexpr decltype(&dot_of<Type, 1>) kByCount[kDotTokens]{dot_of<Type, 1>, dot_of<Type, 2>,
                                                                       dot_of<Type, 3>, dot_of<Type, 4>};
      constexpr std::ptrdiff_t kExactGroups =
          32;  // no lane adds more than 1024 products of int8, which fp32 holds exactly
      for (std::ptrdiff_t group = 0; group < groups; group += kExactGroups)
        kByCount[token_count - 1](static_cast<const Bits<Type>*>(weights) + group * kGroup,
                                  static_cast<int>(groups - group < kExactGroups ? groups - group : kExactGroups),
                                  scales + group, tokens + group * kGroup, std::ptrdiff_t{groups} * kGroup, sums);
    });
  }

  static float amax(const float* values) {
    std::int32_t top = 0;  // magnitudes order as their bits do, and an integer maximum vectorises
    for (int i = 0; i < kGroup; ++i) {
      const auto magnitude = bits_as<std::int32_t>(finite_magnitude(values[i]));
      top = magnitude > top ? magnitude : top;
    }
    return bits_as<float>(top);
  }

  static void narrow(const float* __restrict values, float scale, DType dtype, void* __restrict to) {
    with_type(dtype, [&]<DType Type>(TypeTag<Type>) {
      for (int i = 0; i < kGroup; ++i) {
        const float scaled = values[i] / scale;
        static_cast<Bits<Type>*>(to)[i] = encode<Type>(is_fp8(Type) ? keep_non_finite(scaled, values[i]) : scaled);
      }
    });
  }

  static void activate_group(float (&values)[kGroup], const Nonlinearity& activation) {
    activate<false>(values, activation);
  }

  static constexpr Microkernel named(const char* name) {
    using Codes = FourBitLoops<Isa>;
    return {name,         kPair,     widen, multiply, dot, amax, narrow, activate_group, Codes::interleave,
            Codes::widen, Codes::dot};
  }
};

}  // namespace gemm8::detail::cpu
