// The microkernel's loops for 4-bit weights, over the `Isa` of microkernel_loops.h. It may also have
//   look_up(table, places)  each lane's entry of a table of kLanes words, by the low bits of its place
// Each lane holds a word of codes, and gives up one nibble at a time. Four lanes thus share a chunk, and no value moves
// between lanes: the tokens are reordered instead, once for all the rows.
#pragma once

#include <utility>

#include "core/four_bits.h"
#include "cpu/microkernel.h"

namespace gemm8::detail::cpu {

template <class Isa>
struct FourBitLoops {
  using Vector = typename Isa::Vector;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr std::ptrdiff_t kSpan = std::ptrdiff_t{8} * kLanes;  // elements in a vector of words

  /// A vector with `of_lane(lane)` in each lane.
  template <class OfLane>
  GEMM8_INLINE static Words by_lane(OfLane of_lane) {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return Words{static_cast<std::uint32_t>(of_lane(Lane))...};
    }(std::make_integer_sequence<int, kLanes>{});
  }
  GEMM8_INLINE static Vector in_every_lane(float value) { return value - Vector{}; }

  static void interleave(float* values, int groups) {
    for (float* span = values; span < values + std::ptrdiff_t{groups} * kGroup; span += kSpan) {
      float in_order[kSpan];
      memcpy(in_order, span, sizeof in_order);
#pragma GCC unroll 128
      for (int i = 0; i < kSpan; ++i)
        span[i] = in_order[i % kLanes / 4 * kChunkCodes + element_in_chunk(i % 4, i / kLanes)];
    }
  }

  /// Each lane's scale or zero point, for the span whose first group's is `terms[0]`.
  template <int Shift>
  GEMM8_INLINE static Vector spread(const float* terms) {
    const Words starts = by_lane([](int lane) { return lane / 4 * kChunkCodes; });
    constexpr int kStride = Shift > 5 ? 1 << Shift : kChunkCodes;
    Vector vector = in_every_lane(terms[0]);
#pragma GCC unroll 4
    for (int k = kStride; k < kSpan; k += kStride)
      vector = starts >= static_cast<std::uint32_t>(k) ? in_every_lane(terms[std::ptrdiff_t{k >> Shift} * kScaledRows])
                                                       : vector;
    return vector;
  }

  /// One nibble of each word, less the zero point. A mask leaves it in the mantissa of a power of two under which its
  /// lowest bit is worth 1, and taking that power away again is exact.
  GEMM8_INLINE static Vector integers(const Words (&halves)[2], int nibble, Vector zeros) {
    const int place = nibble % 4 * 4;
    const std::uint32_t power = (150U - place) << 23;
    return Vector(halves[nibble / 4] & (power | 15U << place)) - (zeros + bits_as<float>(power));
  }

  GEMM8_INLINE static Vector floats(Words words, int nibble) {
    const Words codes = words >> 4 * nibble;
    if constexpr (requires { Isa::look_up(words, words); }) {
      // The table may lack the sign. That comes with the code's other bits, which its entries therefore undo.
      const Words table = by_lane([](int lane) {
        return bits_as<std::uint32_t>(code_value(DType::e2m1, lane, 0)) ^ static_cast<std::uint32_t>(lane) << 28;
      });
      return Vector(Isa::look_up(table, codes) ^ codes << 28);
    } else {
      // As exponent and mantissa, the bits are right from 1 up. They make 0.5 and 0.75 of 0 and 0.5.
      const Vector normal = Vector(((codes & 7) << 22) + (126U << 23)), subnormal = normal * 2 - 1;
      return Vector(Words(subnormal < normal ? subnormal : normal) | (codes & 8) << 28);
    }
  }

  /// Calls `use(k, half, values)` for each vector of a span's weights, with the half of their chunks that they are
  /// from.
  template <DType Type, int Shift, class Use>
  GEMM8_INLINE static void for_each_vector(const CodedRow& row, std::ptrdiff_t first, Use&& use) {
    Words words;
    memcpy(&words, static_cast<const char*>(row.codes) + first / 2, sizeof words);
    // If the compiler knew these bits, it would set them after each of the eight masks, instead of twice before.
    static const volatile Words kOnesAbove = Words{} | 0xFFFF0000;
    const Words above = kOnesAbove, halves[]{words | above, words >> 16 | above};
    Vector zeros = in_every_lane(kSymmetricZero);
    if constexpr (Type == DType::uint4) zeros = spread<Shift>(row.zeros + (first >> Shift) * kScaledRows);
#pragma GCC unroll 8
    for (int nibble = 0; nibble < 8; ++nibble)
      use(first + std::ptrdiff_t{nibble} * kLanes, nibble % 4 / 2,
          Type == DType::e2m1 ? floats(words, nibble) : integers(halves, nibble, zeros));
  }

  /// For one half of each of a span's chunks.
  template <int Shift>
  GEMM8_INLINE static Vector scales_of(const CodedRow& row, std::ptrdiff_t first, int half) {
    return spread<Shift>(row.scales + ((first >> Shift) + (half * kHalfChunk >> Shift)) * kScaledRows);
  }

  /// Calls `body<Type, Shift>()`.
  template <class Body>
  static void with_format(const CodedRow& row, Body&& body) {
    if (row.dtype == DType::e2m1)
      return row.shift == 4 ? body.template operator()<DType::e2m1, 4>() : body.template operator()<DType::e2m1, 5>();
    with_type_among<DType::int4, DType::uint4>(row.dtype, [&]<DType Type>(TypeTag<Type>) {
      if (row.shift == 5) return body.template operator()<Type, 5>();
      row.shift == 6 ? body.template operator()<Type, 6>() : body.template operator()<Type, 7>();
    });
  }

  static void widen(const CodedRow& given, int groups, float* to) {
    with_format(given, [&]<DType Type, int Shift>() {
      const CodedRow row = given;
      for (std::ptrdiff_t first = 0; first < std::ptrdiff_t{groups} * kGroup; first += kSpan) {
        const Vector scales[2]{scales_of<Shift>(row, first, 0), scales_of<Shift>(row, first, 1)};
        for_each_vector<Type, Shift>(row, first, [&](std::ptrdiff_t k, int half, Vector values) {
          values *= scales[half];
          memcpy(to + k, &values, sizeof values);
        });
      }
    });
  }

  template <DType Type, int Shift, int Tokens>
  static void dot_of(const CodedRow& row, int groups, const float* tokens, double* sums) {
    const std::ptrdiff_t depth = std::ptrdiff_t{groups} * kGroup;
    Vector total[Tokens]{};
    for (std::ptrdiff_t first = 0; first < depth; first += kSpan) {
      __builtin_prefetch(static_cast<const char*>(row.codes) + first / 2 + 2048);  // on into the next row
      Vector partial[Tokens][2]{};
      for_each_vector<Type, Shift>(row, first, [&](std::ptrdiff_t k, int half, Vector values) {
#pragma GCC unroll 4
        for (int token = 0; token < Tokens; ++token) {
          Vector inputs;
          memcpy(&inputs, tokens + token * depth + k, sizeof inputs);
          partial[token][half] += values * inputs;
        }
      });
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token) {
        if constexpr (Shift == 4)
          total[token] +=
              partial[token][0] * scales_of<Shift>(row, first, 0) + partial[token][1] * scales_of<Shift>(row, first, 1);
        else
          total[token] += (partial[token][0] + partial[token][1]) * scales_of<Shift>(row, first, 0);
      }
    }
    for (int token = 0; token < Tokens; ++token) {
      double sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += total[token][lane];
      sums[token] += sum;
    }
  }

  static void dot(const CodedRow& row, int groups, const float* tokens, int token_count, double* sums) {
    with_format(row, [&]<DType Type, int Shift>() {
      static constexpr decltype(&dot_of<Type, Shift, 1>) kByCount[kDotTokens]{
          dot_of<Type, Shift, 1>, dot_of<Type, Shift, 2>, dot_of<Type, Shift, 3>, dot_of<Type, Shift, 4>};
      kByCount[token_count - 1](row, groups, tokens, sums);
    });
  }
};

}  // namespace gemm8::detail::cpu
