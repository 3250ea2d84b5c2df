// An activation's forward and backward pass. A warp takes a row, so its factor's gradient needs no barrier.
#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/run.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

/// A run of a gate and the run of its up projection. Where their columns alternate, they are two runs of memory.
template <DType Type>
struct Pairs {
  using Values = Packet<Type, kRun>;

  __device__ __forceinline__ static char* address(const Matrix& matrix, std::int64_t row, std::int64_t col) {
    return matrix.data + (row * matrix.row_stride + col * matrix.col_stride) * size_of(Type);
  }
  __device__ __forceinline__ static Values read(const Matrix& matrix, std::int64_t row, std::int64_t col, int count) {
    if (!matrix.present) return {};
    return load_run<Type, kRun>(address(matrix, row, col), matrix.col_stride, count);
  }

  __device__ __forceinline__ void load(const Activating& pass, std::int64_t row, std::int64_t col, int count) {
    if (!pass.interleaved) {
      const Values first = read(pass.x, row, col, count), second = read(pass.up, row, col, count);
      first.widen(gates), second.widen(ups);
      return;
    }
    const std::int64_t stride = pass.x.col_stride / 2;
    const char* from = address(pass.x, row, col);
    const Values both[2]{load_run<Type, kRun>(from, stride, 2 * count),
                         load_run<Type, kRun>(from + kRun * stride * size_of(Type), stride, 2 * count - kRun)};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      gates[i] = decode<Type>(both[2 * i / kRun].bits(2 * i % kRun));
      ups[i] = decode<Type>(both[2 * i / kRun].bits(2 * i % kRun + 1));
    }
  }

  __device__ __forceinline__ void store(const Activating& pass, std::int64_t row, std::int64_t col, int count) const {
    char* to = address(pass.out, row, col);
    if (!pass.up_out.present) return store_run(Values::of(gates), to, pass.out.col_stride, count);
    if (!pass.interleaved) {
      store_run(Values::of(gates), to, pass.out.col_stride, count);
      return store_run(Values::of(ups), address(pass.up_out, row, col), pass.up_out.col_stride, count);
    }
    const std::int64_t stride = pass.out.col_stride / 2;
    Run both[2];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      both[2 * i / kRun][2 * i % kRun] = gates[i], both[2 * i / kRun][2 * i % kRun + 1] = ups[i];
    store_run(Values::of(both[0]), to, stride, 2 * count);
    store_run(Values::of(both[1]), to + kRun * stride * size_of(Type), stride, 2 * count - kRun);
  }

  Run gates, ups;
};

template <DType Type, bool Backward>
__global__ void __launch_bounds__(kThreads, Backward ? 6 : 8) activate_rows(const __grid_constant__ Activating pass) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (row >= pass.m) return;

  const float factor = pass.factor_of(row);
  float total = 0;
#pragma unroll 1
  for (std::int64_t col = threadIdx.x % 32 * kRun; col < pass.k; col += 32 * kRun) {
    const int count = min(static_cast<int>(pass.k - col), kRun);
    Pairs<Type> pairs;
    if constexpr (Backward) {
      const auto packet = pairs.read(pass.gradient, row, col, count);
      pairs.load(pass, row, col, count);
      Run gradients;
      packet.widen(gradients);
      total += pass.backward(pairs.gates, pairs.ups, gradients, factor);
    } else {
      pairs.load(pass, row, col, count);
      pass.forward(pairs.gates, pairs.ups, factor);
    }
    pairs.store(pass, row, col, count);
  }
  if (!Backward || !pass.factor_gradients.present) return;
  total = warp_sum(total);
  if (threadIdx.x % 32 == 0) pass.factor_gradient(row) = total;
}

}  // namespace

void launch(const Activating& pass, const Context& context) {
  if (pass.m == 0) return;
  with_unquantized_type(pass.x.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    const auto kernel = pass.gradient.present ? activate_rows<kType, true> : activate_rows<kType, false>;
    launch_kernel(reinterpret_cast<const void*>(kernel),
                  {.blocks = blocks_for(ceil_div(pass.m, kWarps)), .threads = kThreads}, &pass, context);
  });
}

}  // namespace gemm8::detail::cuda
