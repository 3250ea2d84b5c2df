// Hopper's warpgroup matrix product: d[64, N] (+)= rows[64, 32 bytes] x columns[N, 32 bytes]^T, with N = 2 * size(d).
// Thread t holds d[i] at row 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (t % 4) + i % 2.
#pragma once

#include "core/formats.h"
#include "cuda/ptx/shared_memory.cuh"

namespace gemm8::detail::ptx {

/// Which of a wgmma's 16-bit operands has K as its slow axis.
enum class Transposed { neither, rows, columns };

/// A tile of 128-byte rows with the 128-byte swizzle. Only the descriptor's low word changes, so moving it is
/// one 32-bit addition in a uniform register: arithmetic in front of a wgmma idles the tensor cores.
class TileDescriptor {
 public:
  /// `tile` is aligned to 1024 bytes, and the same in the whole warp. A transposed tile has K as its slow axis, and
  /// comes in strips of 128 bytes that lie `strip_bytes` apart.
  __device__ explicit TileDescriptor(SharedAddress tile, int strip_bytes = 16)
      : low_(__shfl_sync(~0U, (tile & 0x3FFFF) >> 4 | strip_bytes << 12, 0)) {}
  __device__ TileDescriptor operator+(unsigned bytes) const {
    TileDescriptor moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }
  __device__ std::uint64_t bits() const { return std::uint64_t{1} << 62 | std::uint64_t{64} << 32 | low_; }

 private:
  std::uint32_t low_;
};

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of registers across the fence or wait beside it.
template <class T, int N>
__device__ __forceinline__ void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {  // a range-based loop may leave the array in local memory
    T& value = registers[i];
    if constexpr (std::is_same_v<T, float>)
      asm volatile("" : "+f"(value)::"memory");
    else
      asm volatile("" : "+r"(value)::"memory");
  }
}

// The instruction names each accumulator, so its operand lists can only be spelled by the preprocessor.
// clang-format off
#define FOUR(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define OPERANDS_4(c) FOUR(c, 0)
#define OPERANDS_8(c) OPERANDS_4(c), FOUR(c, 4)
#define OPERANDS_12(c) OPERANDS_8(c), FOUR(c, 8)
#define OPERANDS_16(c) OPERANDS_12(c), FOUR(c, 12)
#define OPERANDS_20(c) OPERANDS_16(c), FOUR(c, 16)
#define OPERANDS_24(c) OPERANDS_20(c), FOUR(c, 20)
#define OPERANDS_28(c) OPERANDS_24(c), FOUR(c, 24)
#define OPERANDS_32(c) OPERANDS_28(c), FOUR(c, 28)
#define OPERANDS_36(c) OPERANDS_32(c), FOUR(c, 32)
#define OPERANDS_40(c) OPERANDS_36(c), FOUR(c, 36)
#define OPERANDS_44(c) OPERANDS_40(c), FOUR(c, 40)
#define OPERANDS_48(c) OPERANDS_44(c), FOUR(c, 44)
#define OPERANDS_52(c) OPERANDS_48(c), FOUR(c, 48)
#define OPERANDS_56(c) OPERANDS_52(c), FOUR(c, 52)
#define OPERANDS_60(c) OPERANDS_56(c), FOUR(c, 56)
#define OPERANDS_64(c) OPERANDS_60(c), FOUR(c, 60)
#define OPERANDS_68(c) OPERANDS_64(c), FOUR(c, 64)
#define OPERANDS_72(c) OPERANDS_68(c), FOUR(c, 68)
#define OPERANDS_76(c) OPERANDS_72(c), FOUR(c, 72)
#define OPERANDS_80(c) OPERANDS_76(c), FOUR(c, 76)
#define OPERANDS_84(c) OPERANDS_80(c), FOUR(c, 80)
#define OPERANDS_88(c) OPERANDS_84(c), FOUR(c, 84)
#define OPERANDS_92(c) OPERANDS_88(c), FOUR(c, 88)
#define OPERANDS_96(c) OPERANDS_92(c), FOUR(c, 92)
#define OPERANDS_112(c) OPERANDS_96(c), FOUR(c, 96), FOUR(c, 100), FOUR(c, 104), FOUR(c, 108)
#define OPERANDS_128(c) OPERANDS_112(c), FOUR(c, 112), FOUR(c, 116), FOUR(c, 120), FOUR(c, 124)
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_12 NAMES_8 ",%8,%9,%10,%11"
#define NAMES_16 NAMES_12 ",%12,%13,%14,%15"
#define NAMES_20 NAMES_16 ",%16,%17,%18,%19"
#define NAMES_24 NAMES_20 ",%20,%21,%22,%23"
#define NAMES_28 NAMES_24 ",%24,%25,%26,%27"
#define NAMES_32 NAMES_28 ",%28,%29,%30,%31"
#define NAMES_36 NAMES_32 ",%32,%33,%34,%35"
#define NAMES_40 NAMES_36 ",%36,%37,%38,%39"
#define NAMES_44 NAMES_40 ",%40,%41,%42,%43"
#define NAMES_48 NAMES_44 ",%44,%45,%46,%47"
#define NAMES_52 NAMES_48 ",%48,%49,%50,%51"
#define NAMES_56 NAMES_52 ",%52,%53,%54,%55"
#define NAMES_60 NAMES_56 ",%56,%57,%58,%59"
#define NAMES_64 NAMES_60 ",%60,%61,%62,%63"
#define NAMES_68 NAMES_64 ",%64,%65,%66,%67"
#define NAMES_72 NAMES_68 ",%68,%69,%70,%71"
#define NAMES_76 NAMES_72 ",%72,%73,%74,%75"
#define NAMES_80 NAMES_76 ",%76,%77,%78,%79"
#define NAMES_84 NAMES_80 ",%80,%81,%82,%83"
#define NAMES_88 NAMES_84 ",%84,%85,%86,%87"
#define NAMES_92 NAMES_88 ",%88,%89,%90,%91"
#define NAMES_96 NAMES_92 ",%92,%93,%94,%95"
#define NAMES_112 NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_128 NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA(N, R, types, inputs, keep, options, constraint, ...)                                       \
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, " keep ", 0; wgmma.mma_async.sync.aligned.m64n" #N types \
               " {" NAMES_##R "}, " inputs ", keep" options ";}"                                         \
               : OPERANDS_##R(constraint) : __VA_ARGS__, "l"(columns.bits()), "r"(int{accumulate}))

#define WGMMA_16_BIT(N, R, types, inputs, keep)                                                          \
  if constexpr (Which == Transposed::rows)                                                                    \
    WGMMA(N, R, types, inputs, keep, ", 1, 1, 1, 0", "+f", "l"(rows.bits()));                            \
  else if constexpr (Which == Transposed::columns)                                                            \
    WGMMA(N, R, types, inputs, keep, ", 1, 1, 0, 1", "+f", "l"(rows.bits()));                            \
  else                                                                                                   \
    WGMMA(N, R, types, inputs, keep, ", 1, 1, 0, 0", "+f", "l"(rows.bits()))

#define FROM_SHARED(N, R, inputs, keep)                                                                  \
  template <DType Rows, DType Columns, Transposed Which, class Sum>                                           \
  __device__ __forceinline__ void wgmma(Sum (&d)[R], TileDescriptor rows, TileDescriptor columns, bool accumulate) { \
    if constexpr (Rows == DType::int8)                                                                   \
      WGMMA(N, R, "k32.s32.s8.s8", inputs, keep, "", "+r", "l"(rows.bits()));                            \
    else if constexpr (Rows == DType::bf16)                                                              \
      WGMMA_16_BIT(N, R, "k16.f32.bf16.bf16", inputs, keep);                                             \
    else if constexpr (Rows == DType::fp16)                                                              \
      WGMMA_16_BIT(N, R, "k16.f32.f16.f16", inputs, keep);                                               \
    else if constexpr (Rows == DType::e4m3 && Columns == DType::e4m3)                                    \
      WGMMA(N, R, "k32.f32.e4m3.e4m3", inputs, keep, ", 1, 1", "+f", "l"(rows.bits()));                  \
    else if constexpr (Rows == DType::e4m3)                                                              \
      WGMMA(N, R, "k32.f32.e4m3.e5m2", inputs, keep, ", 1, 1", "+f", "l"(rows.bits()));                  \
    else if constexpr (Columns == DType::e4m3)                                                           \
      WGMMA(N, R, "k32.f32.e5m2.e4m3", inputs, keep, ", 1, 1", "+f", "l"(rows.bits()));                  \
    else                                                                                                 \
      WGMMA(N, R, "k32.f32.e5m2.e5m2", inputs, keep, ", 1, 1", "+f", "l"(rows.bits()));                  \
  }

// `rows` holds 16-bit pairs at (row, k), (row + 8, k), (row, k + 8) and (row + 8, k + 8), with k = 2 * (t % 4). In
// e4m3 the bytes lie in the same places.
#define FROM_REGISTERS(N, R, inputs, keep)                                                               \
  template <DType Type>                                                                                  \
  __device__ __forceinline__ void wgmma(float (&d)[R], const std::uint32_t* rows, TileDescriptor columns, \
                                        bool accumulate) {                                               \
    if constexpr (Type == DType::bf16)                                                                   \
      WGMMA(N, R, "k16.f32.bf16.bf16", inputs, keep, ", 1, 1, 0", "+f",                                  \
            "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));                                     \
    else if constexpr (Type == DType::e4m3)                                                              \
      WGMMA(N, R, "k32.f32.e4m3.e4m3", inputs, keep, ", 1, 1", "+f",                                     \
            "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));                                     \
    else                                                                                                 \
      WGMMA(N, R, "k16.f32.f16.f16", inputs, keep, ", 1, 1, 0", "+f",                                    \
            "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));                                     \
  }

FROM_SHARED(8, 4, "%4, %5", "%6")
FROM_SHARED(16, 8, "%8, %9", "%10")
FROM_SHARED(24, 12, "%12, %13", "%14")
FROM_SHARED(32, 16, "%16, %17", "%18")
FROM_SHARED(40, 20, "%20, %21", "%22")
FROM_SHARED(48, 24, "%24, %25", "%26")
FROM_SHARED(56, 28, "%28, %29", "%30")
FROM_SHARED(64, 32, "%32, %33", "%34")
FROM_SHARED(72, 36, "%36, %37", "%38")
FROM_SHARED(80, 40, "%40, %41", "%42")
FROM_SHARED(88, 44, "%44, %45", "%46")
FROM_SHARED(96, 48, "%48, %49", "%50")
FROM_SHARED(104, 52, "%52, %53", "%54")
FROM_SHARED(112, 56, "%56, %57", "%58")
FROM_SHARED(120, 60, "%60, %61", "%62")
FROM_SHARED(128, 64, "%64, %65", "%66")
FROM_SHARED(136, 68, "%68, %69", "%70")
FROM_SHARED(144, 72, "%72, %73", "%74")
FROM_SHARED(152, 76, "%76, %77", "%78")
FROM_SHARED(160, 80, "%80, %81", "%82")
FROM_SHARED(168, 84, "%84, %85", "%86")
FROM_SHARED(176, 88, "%88, %89", "%90")
FROM_SHARED(184, 92, "%92, %93", "%94")
FROM_SHARED(192, 96, "%96, %97", "%98")
FROM_SHARED(224, 112, "%112, %113", "%114")
FROM_SHARED(256, 128, "%128, %129", "%130")
FROM_REGISTERS(8, 4, "{%4, %5, %6, %7}, %8", "%9")
FROM_REGISTERS(16, 8, "{%8, %9, %10, %11}, %12", "%13")
FROM_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20", "%21")
FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36", "%37")
FROM_REGISTERS(80, 40, "{%40, %41, %42, %43}, %44", "%45")
FROM_REGISTERS(96, 48, "{%48, %49, %50, %51}, %52", "%53")
FROM_REGISTERS(112, 56, "{%56, %57, %58, %59}, %60", "%61")
FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68", "%69")
FROM_REGISTERS(160, 80, "{%80, %81, %82, %83}, %84", "%85")
// clang-format on

#undef FROM_REGISTERS
#undef FROM_SHARED
#undef WGMMA_16_BIT
#undef WGMMA

}  // namespace gemm8::detail::ptx
