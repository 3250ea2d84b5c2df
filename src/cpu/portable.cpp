// The microkernel for any processor, in the compiler's generic 16-byte vectors.
#include "cpu/microkernel_loops.h"

namespace gemm8::detail::cpu {
namespace {

struct Portable {
  using Vector = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  template <DType>
  static constexpr float kUnit = 1;

  template <DType Type, bool KeepsNan = true>
  static void load(const Bits<Type>* from, Vector (&pair)[2]) {
    float values[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) values[i] = decode<Type>(from[i]);
    memcpy(pair, values, sizeof values);
  }
};

}  // namespace

constinit const Microkernel kPortable = Loops<Portable>::named("cpu_portable");

}  // namespace gemm8::detail::cpu
