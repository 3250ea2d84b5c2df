// A few neighbouring elements, moved as whole vectors where the address allows and one by one where it does not.
#pragma once

#include "core/formats.h"

namespace gemm8::detail {

template <DType Type, int N>
struct alignas(N* size_of(Type) < 4     ? 4
               : N * size_of(Type) < 16 ? N * size_of(Type)
                                        : 16) Packet {
  static constexpr int kPerWord = 4 / size_of(Type), kBits = 8 * size_of(Type), kWords = ceil_div(N, kPerWord);

  GEMM8_INLINE static Packet of(const float (&values)[N]) {
    Packet packet;
    GEMM8_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const float* from = values + word * kPerWord;
      if constexpr (kPerWord == 1 || N == 1)
        packet.words[word] = encode<Type>(from[0]);
      else if constexpr (kPerWord == 2)
        packet.words[word] = encode_pair<Type>(from[0], from[1]);
      else
        packet.words[word] = encode_pair<Type>(from[0], from[1]) | encode_pair<Type>(from[2], from[3]) << 16;
    }
    return packet;
  }

  /// Elements from `count` on are zero, and are not read.
  GEMM8_INLINE static Packet load(const char* from, std::int64_t stride, int count) {
    if (is_vector(from, stride, count)) return *reinterpret_cast<const Packet*>(from);
    Packet packet{};
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < count)
        packet.words[i / kPerWord] |= std::uint32_t{reinterpret_cast<const Bits<Type>*>(from)[i * stride]}
                                      << i % kPerWord * kBits;
    return packet;
  }

  GEMM8_INLINE void store(char* to, std::int64_t stride, int count) const {
    if (is_vector(to, stride, count)) {
      *reinterpret_cast<Packet*>(to) = *this;
      return;
    }
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < count) reinterpret_cast<Bits<Type>*>(to)[i * stride] = bits(i);
  }

  GEMM8_INLINE Bits<Type> bits(int i) const {
    return static_cast<Bits<Type>>(words[i / kPerWord] >> i % kPerWord * kBits);
  }

  GEMM8_INLINE void widen(float (&values)[N]) const {
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) values[i] = decode<Type>(bits(i));
  }

  GEMM8_INLINE static bool is_vector(const char* address, std::int64_t stride, int count) {
    return count >= N && stride == 1 && reinterpret_cast<std::uintptr_t>(address) % alignof(Packet) == 0;
  }

  std::uint32_t words[kWords];
};

}  // namespace gemm8::detail
