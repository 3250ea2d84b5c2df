#include "core/formats.h"

#include <gtest/gtest.h>

namespace gemm8::detail {
namespace {

/// The value of a finite, positive code, from the format's definition.
double value_of(unsigned code, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(code >> mantissa_bits), bias = (1 << (exponent_bits - 1)) - 1;
  const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

template <DType Type>
void check_every_code(int exponent_bits, int mantissa_bits, unsigned largest_code) {
  const unsigned sign = 1U << (exponent_bits + mantissa_bits);
  for (unsigned code = 0; code <= largest_code; ++code) {
    const double value = value_of(code, exponent_bits, mantissa_bits);
    ASSERT_EQ(decode<Type>(code), value) << code;
    ASSERT_EQ(decode<Type>(code | sign), -value) << code;
    ASSERT_EQ(encode<Type>(static_cast<float>(-value)), code | sign);
    if (code == largest_code) break;
    const auto tie = static_cast<float>((value + value_of(code + 1, exponent_bits, mantissa_bits)) / 2);
    ASSERT_EQ(encode<Type>(std::nextafter(tie, 0.F)), code);
    ASSERT_EQ(encode<Type>(tie), code + code % 2);
    ASSERT_EQ(encode<Type>(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_TRUE(std::isnan(decode<Type>(encode<Type>(NAN))));
}

TEST(Formats, E4m3RoundsToNearestEven) { check_every_code<DType::e4m3>(4, 3, 0x7E); }
TEST(Formats, E5m2RoundsToNearestEven) { check_every_code<DType::e5m2>(5, 2, 0x7B); }
TEST(Formats, Fp16RoundsToNearestEven) { check_every_code<DType::fp16>(5, 10, 0x7BFF); }
TEST(Formats, Bf16RoundsToNearestEven) { check_every_code<DType::bf16>(8, 7, 0x7F7F); }

TEST(Formats, OnlyEightBitsSaturate) {
  EXPECT_EQ(decode<DType::e4m3>(encode<DType::e4m3>(1e9F)), 448);
  EXPECT_EQ(decode<DType::e5m2>(encode<DType::e5m2>(-1e9F)), -57344);
  EXPECT_EQ(decode<DType::int8>(encode<DType::int8>(-1e9F)), -127);
  EXPECT_EQ(decode<DType::fp16>(encode<DType::fp16>(1e9F)), INFINITY);
}

TEST(Formats, KeepingNonFiniteValuesKeepsTheSignOfZero) {
  EXPECT_TRUE(std::isnan(keep_non_finite(INFINITY, INFINITY)));
  EXPECT_EQ(keep_non_finite(INFINITY, 1e30F), INFINITY);
  EXPECT_TRUE(std::signbit(keep_non_finite(-0.F, 0.F)));
  EXPECT_FALSE(std::signbit(keep_non_finite(0.F, -0.F)));
}

}  // namespace
}  // namespace gemm8::detail
