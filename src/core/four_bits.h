// Reading 4-bit weights, with the same results on the CPU and the GPU. `Groups` in view.h gives their layout.
#pragma once

#include "core/packet.h"
#include "core/problem.h"

namespace gemm8::detail {

constexpr int kChunkCodes = 32, kChunkBytes = 16;  // a row is a whole number of these chunks
constexpr int kSymmetricZero = 8;

/// The element of a chunk that a nibble of one of its four words holds.
GEMM8_INLINE constexpr int element_in_chunk(int word, int nibble) { return nibble % 4 * 8 + 2 * word + nibble / 4; }
/// The byte of a chunk that holds an element. Its other nibble is the element 8 before or after.
GEMM8_INLINE constexpr int byte_in_chunk(int element) { return element % 8 * 2 + element / 16; }

/// The value of a code before any scale. e2m1 has no zero point.
GEMM8_INLINE float code_value(DType type, std::uint32_t code, float zero) {
  constexpr std::uint32_t kHalves = 0xC8643210;  // a hex digit for each of e2m1's magnitudes
  const float magnitude = 0.5F * static_cast<float>(kHalves >> 4 * (code & 7) & 15);
  return type != DType::e2m1 ? static_cast<float>(code) - zero : code & 8 ? -magnitude : magnitude;
}

template <class Body>
GEMM8_INLINE void with_group_scale_type(DType type, Body&& body) {
  with_type_among<DType::bf16, DType::fp16, DType::fp32, DType::e4m3, DType::e8m0>(type, body);
}

GEMM8_INLINE float group_scale(const GroupScales& groups, const Batch& batch, unsigned index, int row, int group) {
  const char* address = groups.scales.address(batch, index, row, group);
  float scale = 0;
  with_group_scale_type(groups.scales.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    scale = decode<kType>(*reinterpret_cast<const Bits<kType>*>(address));
  });
  return scale;
}

GEMM8_INLINE float group_zero(const GroupScales& groups, const Batch& batch, unsigned index, int row, int group) {
  if (!groups.zeros.present) return kSymmetricZero;
  return *reinterpret_cast<const std::uint8_t*>(groups.zeros.address(batch, index, row, group));
}

/// Elements that are rounded or restored together: half a chunk, which is the shortest group.
constexpr int kHalfChunk = kChunkCodes / 2;

/// The bytes of the half chunk that starts at `first_k` lie two apart from here on. Byte i holds elements i and i + 8.
GEMM8_INLINE std::uint8_t* half_chunk(const Matrix& codes, const Batch& batch, unsigned index, int row,
                                      std::int64_t first_k) {
  const std::int64_t byte =
      first_k / kChunkCodes * kChunkBytes + byte_in_chunk(static_cast<int>(first_k % kChunkCodes));
  return reinterpret_cast<std::uint8_t*>(codes.address(batch, index, row, byte));
}

/// Writes the real values of one half chunk.
GEMM8_INLINE void restore_half_chunk(const Copy& copy, unsigned index, int row, int first_k) {
  const int group = first_k >> copy.groups.shift;
  const float scale = group_scale(copy.groups, copy.batch, index, row, group);
  const float zero = group_zero(copy.groups, copy.batch, index, row, group);
  const float outer_scale = copy.scale.at(copy.batch, index, row);
  const std::uint8_t* bytes = half_chunk(copy.from, copy.batch, index, row, first_k);
  float values[kHalfChunk];
  GEMM8_UNROLL
  for (int i = 0; i < kHalfChunk; ++i)
    values[i] = code_value(copy.from.dtype, bytes[byte_in_chunk(i)] >> i / 8 * 4 & 15, zero) * scale * outer_scale;
  with_unquantized_type(copy.to.dtype, [&](auto type) {
    Packet<decltype(type)::value, kHalfChunk>::of(values).store(copy.to.address(copy.batch, index, row, first_k),
                                                                copy.to.col_stride, copy.k - first_k);
  });
}

}  // namespace gemm8::detail
