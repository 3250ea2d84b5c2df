// The stored formats, and conversions that give the same bits on the CPU and the GPU. A new format is a row of
// `format_of`, a branch of `decode` and `encode`, and a place in the sets at the end.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "gemm8/view.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define GEMM8_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker cannot hand portable code a copy that was compiled for AVX2.
#define GEMM8_INLINE __attribute__((always_inline)) inline
#endif

#ifdef __CUDA_ARCH__
#define GEMM8_UNROLL _Pragma("unroll")
#else
#define GEMM8_UNROLL
#endif

namespace gemm8::detail {

template <class T>
GEMM8_INLINE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return value / divisor + (value % divisor != 0);
}
template <class T>
GEMM8_INLINE constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}
template <class To, class From>
GEMM8_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int kGroupShift = 7, kGroup = 1 << kGroupShift;  // elements along an axis that share a scale

/// How real values are stored: real = (element - zero point) * scale. Sizes, steps along K and the copies that a plan
/// makes all follow from this, and not from the type's name.
struct Format {
  const char* name;
  int bits;                        // of one element
  float largest = INFINITY;        // the element to which a quantiser maps the largest magnitude
  int group = kGroup;              // elements along K that share an entry of a `ScaleGrid` that varies along K
  DType scale_type = DType::fp32;  // as kernels read it
  bool zero_point = false;         // whether each scale comes with one

  GEMM8_INLINE constexpr bool quantized() const { return bits < 16; }
  GEMM8_INLINE constexpr int elements_in(int bytes) const { return 8 * bytes / bits; }
  GEMM8_INLINE constexpr std::int64_t bytes_of(std::int64_t elements) const { return (elements * bits + 7) / 8; }
};

GEMM8_INLINE constexpr Format format_of(DType type) {
  switch (type) {
      // clang-format off
    case DType::e4m3:  return {"e4m3", 8, 448};
    case DType::e5m2:  return {"e5m2", 8, 57344};
    case DType::int8:  return {"int8", 8, 127};
    case DType::bf16:  return {"bf16", 16};
    case DType::fp16:  return {"fp16", 16};
    case DType::fp32:  return {"fp32", 32};
    case DType::int32: return {"int32", 32};
    case DType::int64: return {"int64", 64};
    case DType::int4:  return {"int4", 4, 7};
    case DType::uint4: return {"uint4", 4, 15, kGroup, DType::fp32, true};
    case DType::e2m1:  return {"e2m1", 4, 6};
    case DType::e8m0:  return {"e8m0", 8};
    case DType::uint8: return {"uint8", 8};
      // clang-format on
  }
  return {nullptr, 0};
}

/// A hex digit of bytes for each type, the first in the lowest. A kernel shifts this where a switch would branch.
constexpr std::uint64_t kPackedSizes = [] {
  std::uint64_t sizes = 0;
  for (int type = 0; format_of(static_cast<DType>(type)).name; ++type)
    sizes |= static_cast<std::uint64_t>(format_of(static_cast<DType>(type)).bytes_of(1)) << 4 * type;
  return sizes;
}();

/// 1 for a 4-bit type, whose `Matrix` counts bytes.
GEMM8_INLINE constexpr int size_of(DType type) {
  return static_cast<int>(kPackedSizes >> 4 * static_cast<int>(type) & 15);
}
GEMM8_INLINE constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }
GEMM8_INLINE constexpr bool is_four_bit(DType type) { return type >= DType::int4 && type <= DType::e2m1; }
/// Of an 8-bit format. It selects, so that a kernel needs no table.
GEMM8_INLINE constexpr float largest(DType type) {
  return type == DType::e4m3   ? format_of(DType::e4m3).largest
         : type == DType::e5m2 ? format_of(DType::e5m2).largest
                               : format_of(DType::int8).largest;
}
constexpr const char* name_of(DType type) { return format_of(type).name; }

/// The integer that holds one element.
template <DType Type>
using Bits = std::conditional_t<size_of(Type) == 1, std::uint8_t,
                                std::conditional_t<size_of(Type) == 2, std::uint16_t, std::uint32_t>>;

GEMM8_INLINE float half_to_float(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const std::uint32_t magnitude = (bits & 0x7FFFU) << 13, sign = (bits & 0x8000U) << 16;
  // A subnormal is built as 2^-14 + value: fp32 subnormals are slow, and may be flushed to zero.
  const float subnormal = bits_as<float>(magnitude + (113U << 23)) - 0x1p-14F;
  const std::uint32_t normal = magnitude + (magnitude >= 31U << 23 ? 224U << 23 : 112U << 23);
  return bits_as<float>(sign | (magnitude < 1U << 23 ? bits_as<std::uint32_t>(subnormal) : normal));
#endif
}

template <DType Type>
GEMM8_INLINE float decode(Bits<Type> bits) {
  static_assert(!format_of(Type).zero_point, "callers multiply this by the scale, and subtract nothing");
  if constexpr (Type == DType::e4m3) {
    const float value = half_to_float(static_cast<std::int8_t>(bits) * 128 & 0xBF80) * 256;
    return (bits & 0x7F) == 0x7F ? NAN : value;
  } else if constexpr (Type == DType::e5m2) {
    return half_to_float(bits << 8);
  } else if constexpr (Type == DType::int8) {
    return static_cast<std::int8_t>(bits);
  } else if constexpr (Type == DType::bf16) {
    return bits_as<float>(std::uint32_t{bits} << 16);
  } else if constexpr (Type == DType::fp16) {
    return half_to_float(bits);
  } else if constexpr (Type == DType::e8m0) {  // it has no zero: 0 is 2^-127, which is subnormal in fp32
    return bits_as<float>(std::uint32_t{bits} << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
  } else if constexpr (Type == DType::uint8) {
    return bits;
  } else {
    static_assert(!is_four_bit(Type), "see four_bits.h");
    return bits_as<float>(bits);
  }
}

/// Rounds to nearest even in a narrow float format. Magnitudes stop at the code `Ceiling`; NaN is all ones.
template <int Exponent, int Mantissa, std::uint32_t Ceiling>
GEMM8_INLINE std::uint32_t narrow_float(float value) {
  constexpr int kDropped = 23 - Mantissa;
  constexpr std::uint32_t kRebias = (128U - (1U << (Exponent - 1))) << 23, kSign = 1U << (Exponent + Mantissa);
  const std::uint32_t bits = bits_as<std::uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  std::uint32_t code = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  if constexpr (Exponent < 8) {
    // Adding a power of two whose last bit is worth one subnormal makes the hardware round.
    constexpr std::uint32_t kRounder = kRebias + ((kDropped + 1U) << 23);
    const auto subnormal = bits_as<std::uint32_t>(bits_as<float>(magnitude) + bits_as<float>(kRounder)) - kRounder;
    code = magnitude < kRebias + (1U << 23) ? subnormal : code;
  }
  code = (code < Ceiling ? code : Ceiling) | (bits >> 31) * kSign;
  return magnitude > 0x7F800000 ? kSign - 1 : code;
}

/// Rounds to nearest even. The 8-bit formats saturate, infinity too: see `keep_non_finite`.
template <DType Type>
GEMM8_INLINE Bits<Type> encode(float value) {
  if constexpr (Type == DType::fp32) {
    return bits_as<std::uint32_t>(value);
  } else if constexpr (Type == DType::int8) {
    const float clamped = value > 127 ? 127 : value < -127 ? -127 : value == value ? value : 0;
    return bits_as<std::uint32_t>(clamped + 0x1.8p23F) & 0xFF;
  } else {
#ifdef __CUDA_ARCH__
    if constexpr (Type == DType::bf16) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    if constexpr (Type == DType::fp16) return __half_as_ushort(__float2half_rn(value));
#if __CUDA_ARCH__ >= 890
    if constexpr (is_fp8(Type))
      return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, Type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
#endif
#endif
    return Type == DType::e4m3   ? narrow_float<4, 3, 0x7E>(value)
           : Type == DType::e5m2 ? narrow_float<5, 2, 0x7B>(value)
           : Type == DType::bf16 ? narrow_float<8, 7, 0x7F80>(value)
                                 : narrow_float<5, 10, 0x7C00>(value);
  }
}

/// Two 8- or 16-bit values, the first in the low bits. The GPU converts both in one instruction.
template <DType Type>
GEMM8_INLINE std::uint32_t encode_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  if constexpr (Type == DType::bf16) return bits_as<std::uint32_t>(__floats2bfloat162_rn(low, high));
  if constexpr (Type == DType::fp16) return bits_as<std::uint32_t>(__floats2half2_rn(low, high));
#if __CUDA_ARCH__ >= 890
  if constexpr (is_fp8(Type))
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, Type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
#endif
#endif
  static_assert(size_of(Type) <= 2);
  return encode<Type>(low) | std::uint32_t{encode<Type>(high)} << 8 * size_of(Type);
}

/// `scaled`, or NaN where `source` is not finite: saturation would turn an infinity into an ordinary value.
/// Adding -0 changes nothing else, not even the sign of a zero.
GEMM8_INLINE float keep_non_finite(float scaled, float source) { return fabsf(source) * -0.F + scaled; }

/// |value|, or 0 where it is not finite.
GEMM8_INLINE float finite_magnitude(float value) { return fabsf(value) < INFINITY ? fabsf(value) : 0.F; }

// The sets of types that arguments take, in the order that errors list them.
inline constexpr std::initializer_list<DType> kUnquantizedTypes{DType::fp32, DType::bf16, DType::fp16};
inline constexpr std::initializer_list<DType> k8BitTypes{DType::e4m3, DType::e5m2, DType::int8};
inline constexpr std::initializer_list<DType> kNumberTypes{DType::e4m3, DType::e5m2, DType::int8,
                                                           DType::bf16, DType::fp16, DType::fp32};
inline constexpr std::initializer_list<DType> k4BitTypes{DType::int4, DType::uint4, DType::e2m1};
inline constexpr std::initializer_list<DType> kWeightTypes{DType::e4m3, DType::e5m2,  DType::int8,
                                                           DType::bf16, DType::fp16,  DType::fp32,
                                                           DType::int4, DType::uint4, DType::e2m1};
inline constexpr std::initializer_list<DType> kIndexTypes{DType::int32, DType::int64};

template <DType Type>
using TypeTag = std::integral_constant<DType, Type>;

/// Calls `body(TypeTag<T>{})` for the T among the listed types that `type` names; the last stands for any other.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <DType First, DType... Rest, class Body>
GEMM8_INLINE void with_type_among(DType type, Body&& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (type != First) return with_type_among<Rest...>(type, body);
  }
  body(TypeTag<First>{});
}
template <class Body>
GEMM8_INLINE void with_unquantized_type(DType type, Body&& body) {
  with_type_among<DType::bf16, DType::fp16, DType::fp32>(type, body);
}
template <class Body>
GEMM8_INLINE void with_8_bit_type(DType type, Body&& body) {
  with_type_among<DType::e4m3, DType::e5m2, DType::int8>(type, body);
}
template <class Body>
GEMM8_INLINE void with_output_type(DType type, Body&& body) {
  with_type_among<DType::bf16, DType::fp16, DType::fp32, DType::e4m3, DType::e5m2>(type, body);
}
template <class Body>
GEMM8_INLINE void with_type(DType type, Body&& body) {
  with_type_among<DType::bf16, DType::fp16, DType::fp32, DType::e4m3, DType::e5m2, DType::int8>(type, body);
}

}  // namespace gemm8::detail
