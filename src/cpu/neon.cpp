// The microkernel for NEON, which every aarch64 processor has.
#include <arm_neon.h>

#include "cpu/microkernel_loops.h"

namespace gemm8::detail::cpu {
namespace {

struct Neon {
  using Vector = float32x4_t;
  using Halves = uint16x8_t;
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  template <DType Type>
  static constexpr float kUnit = kUnitThroughHalves<Type>;

  static int16x8_t load_8_bytes(const std::uint8_t* from) { return vmovl_s8(vreinterpret_s8_u8(vld1_u8(from))); }

  static void from_halves(Halves halves, Vector (&pair)[2]) {
    const float16x8_t values = vreinterpretq_f16_u16(halves);
    pair[0] = vcvt_f32_f16(vget_low_f16(values));
    pair[1] = vcvt_high_f32_f16(values);
  }

  template <DType Type, bool KeepsNan = true>
  static void load(const Bits<Type>* from, Vector (&pair)[2]) {
    if constexpr (is_fp8(Type)) {
      from_halves(as_halves<Type, Neon, KeepsNan>(vreinterpretq_u16_s16(load_8_bytes(from))), pair);
    } else if constexpr (Type == DType::int8) {
      const int16x8_t values = load_8_bytes(from);
      pair[0] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(values)));
      pair[1] = vcvtq_f32_s32(vmovl_high_s16(values));
    } else if constexpr (Type == DType::fp16) {
      from_halves(vld1q_u16(from), pair);
    } else {
      for (int half = 0; half < 2; ++half, from += kLanes) {
        if constexpr (Type == DType::bf16)
          pair[half] = vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
        else
          pair[half] = vreinterpretq_f32_u32(vld1q_u32(from));
      }
    }
  }
};

}  // namespace

constinit const Microkernel kNeon = Loops<Neon>::named("cpu_neon");

}  // namespace gemm8::detail::cpu
