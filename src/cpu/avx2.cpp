// The microkernel for AVX2 with FMA and F16C.
#include <immintrin.h>

#include "cpu/microkernel_loops.h"

namespace gemm8::detail::cpu {
namespace {

struct Avx2 {
  using Vector = float __attribute__((vector_size(32)));
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Bytes = std::uint8_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  template <DType Type>
  static constexpr float kUnit = kUnitThroughHalves<Type>;

  static __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  static Words look_up(Words table, Words places) {
    return Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(places)));
  }

  template <DType Type, bool KeepsNan = true>
  static void load(const Bits<Type>* from, Vector (&pair)[2]) {
    if constexpr (is_fp8(Type)) {
      const auto halves = __m256i(as_halves<Type, Avx2, KeepsNan>(Halves(_mm256_cvtepi8_epi16(load_16_bytes(from)))));
      pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    } else {
      for (int half = 0; half < 2; ++half, from += kLanes) {
        if constexpr (Type == DType::int8)
          pair[half] =
              _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
        else if constexpr (Type == DType::bf16)
          pair[half] = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(from)), 16));
        else if constexpr (Type == DType::fp16)
          pair[half] = _mm256_cvtph_ps(load_16_bytes(from));
        else
          pair[half] = _mm256_loadu_ps(reinterpret_cast<const float*>(from));
      }
    }
  }
};

}  // namespace

constinit const Microkernel kAvx2 = Loops<Avx2>::named("cpu_avx2");

}  // namespace gemm8::detail::cpu
