// The microkernel for AVX-512 with its byte and word instructions.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12's own header trips these two
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "cpu/microkernel_loops.h"

namespace gemm8::detail::cpu {
namespace {

struct Avx512 {
  using Vector = float __attribute__((vector_size(64)));
  using Halves = std::uint16_t __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Bytes = std::uint8_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  template <DType Type>
  static constexpr float kUnit = kUnitThroughHalves<Type>;

  static __m256i load_32_bytes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

  static Words look_up(Words table, Words places) {
    return Words(_mm512_permutexvar_epi32(__m512i(places), __m512i(table)));
  }

  template <DType Type, bool KeepsNan = true>
  static void load(const Bits<Type>* from, Vector (&pair)[2]) {
    if constexpr (is_fp8(Type)) {
      const auto halves = __m512i(as_halves<Type, Avx512, KeepsNan>(Halves(_mm512_cvtepi8_epi16(load_32_bytes(from)))));
      pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
      pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
    } else {
      for (int half = 0; half < 2; ++half, from += kLanes) {
        if constexpr (Type == DType::int8)
          pair[half] =
              _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
        else if constexpr (Type == DType::bf16)
          pair[half] = _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(from)), 16));
        else if constexpr (Type == DType::fp16)
          pair[half] = _mm512_cvtph_ps(load_32_bytes(from));
        else
          pair[half] = _mm512_loadu_ps(from);
      }
    }
  }
};

}  // namespace

constinit const Microkernel kAvx512 = Loops<Avx512>::named("cpu_avx512");

}  // namespace gemm8::detail::cpu
