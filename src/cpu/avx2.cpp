// The microkernel for AVX2 with FMA and F16C.
#include <immintrin.h>

#include "cpu/microkernel_loops.h"

namespace gemm8::detail::cpu {
namespace {

struct Avx2 {
  using Vector = float __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  template <DType Type>
  static constexpr float kUnit = Type == DType::e4m3 ? 256 : 1;  // the two formats' exponent biases differ by 8

  static __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  static void from_halves(__m256i halves, Vector (&pair)[2]) {
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  }

  template <DType Type>
  static void load(const Bits<Type>* from, Vector (&pair)[2]) {
    if constexpr (Type == DType::e4m3) {
      const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(from)), 7);
      const __m256i halves = _mm256_and_si256(shifted, _mm256_set1_epi16(static_cast<short>(0xBF80)));
      // Only NaN, all ones, carries into fp16's top exponent bit, and with that bit it is NaN there too.
      const __m256i carry =
          _mm256_and_si256(_mm256_add_epi16(halves, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
      from_halves(_mm256_or_si256(halves, carry), pair);
    } else if constexpr (Type == DType::e5m2) {
      from_halves(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_16_bytes(from)), 8), pair);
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
