// A small cast to e4m3 with group scales, as a decoding step makes before each block-scaled product. Its time is all
// latency, so every thread has one run, and the code is short and straight.
#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/run.cuh"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256;

template <DType In>
__global__ void __launch_bounds__(kThreads) quantize_by_groups(const __grid_constant__ Cast cast) {
  ptx::let_next_kernel_start();
  const unsigned index = (blockIdx.x * kThreads + threadIdx.x) / kRunsInGroup, groups = ceil_div(cast.k, kGroup);
  const int row = index / groups, group = index % groups, col = group * kGroup + threadIdx.x % kRunsInGroup * kRun;
  const bool live = row < cast.m && col < cast.k;
  const auto* from =
      reinterpret_cast<const Packet<In, kRun>*>(cast.x.data + (row * cast.x.row_stride + col) * size_of(In));
  auto* to = reinterpret_cast<Packet<DType::e4m3, kRun>*>(cast.out.data + row * cast.out.row_stride + col);
  float* own_scale = cast.scale.row({}, 0, row) + group * cast.scale.col_stride;
  ptx::settle(from, to, own_scale);
  ptx::wait_for_previous_kernel();

  Run values;
  (live ? *from : Packet<In, kRun>{}).widen(values);
  const float scale = cast.scale_for(group_max(amax_of(values)));
  if (!live) return;
  *to = Divider(scale).quantize<DType::e4m3>(values);
  if (threadIdx.x % kRunsInGroup == 0) *own_scale = scale;
}

}  // namespace

bool suits_groups(const Cast& cast) {
  constexpr std::int64_t kMostGroups = 1 << 15;  // two waves. With more, whole tiles keep more bytes in flight.
  return cast.computes_scale && cast.scaling == Scaling::group && !cast.norms() && cast.out.dtype == DType::e4m3 &&
         cast.batch.rank == 0 && cast.k % kRun == 0 && std::int64_t{cast.m} * ceil_div(cast.k, kGroup) <= kMostGroups &&
         has_aligned_runs(cast.x, kRun) && has_aligned_runs(cast.out, kRun);
}

void quantize_groups(const Cast& cast, const Context& context) {
  const unsigned blocks = ceil_div(cast.m * ceil_div(cast.k, kGroup) * kRunsInGroup, kThreads);
  with_unquantized_type(cast.x.dtype, [&](auto type) {
    launch_kernel(reinterpret_cast<const void*>(quantize_by_groups<decltype(type)::value>),
                  {.blocks = blocks, .threads = kThreads}, &cast, context);
  });
}

}  // namespace gemm8::detail::cuda
