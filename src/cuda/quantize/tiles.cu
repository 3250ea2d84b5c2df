// Quantisation by 128 x 128 tiles, for any types, batch and scales. A half warp holds a group, and a block a whole
// tile, in registers: x is read once.
#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/run.cuh"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256, kRowsAtOnce = kThreads / kRunsInGroup, kPasses = kGroup / kRowsAtOnce;

struct Job {
  int down, across;
  std::int64_t tiles;
  float* partial_maxima;
  int partial_count;
  bool only_finds_amax;
  Cast cast;
};

template <DType In>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 3)
    quantize_by_tiles(const __grid_constant__ Job job) {
  const Cast& cast = job.cast;
  const bool by_tensor = cast.computes_scale && cast.scaling == Scaling::tensor;
  const bool by_block = cast.computes_scale && cast.scaling == Scaling::block;
  const bool by_group = cast.computes_scale && !by_tensor && !by_block;
  const int down = threadIdx.x / kRunsInGroup, across = threadIdx.x % kRunsInGroup * kRun;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  float amax = 0;
  for (std::int64_t index = blockIdx.x; index < job.tiles; index += gridDim.x) {
    const std::int64_t line = index / job.across;
    const int group = index - line * job.across, batch = cast.batch.rank ? line / job.down : 0;
    const int first_row = (line - std::int64_t{batch} * job.down) * kGroup;
    const int rows = cast.m - first_row, count = cast.k - group * kGroup - across;
    const std::int64_t row = std::int64_t{first_row} + down, col = std::int64_t{group} * kGroup + across;

    Packet<In, kRun> packets[kPasses];
    const char* from = cast.x.address(cast.batch, batch, row, col);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, from += kRowsAtOnce * cast.x.row_stride * size_of(In))
      packets[pass] =
          pass * kRowsAtOnce + down < rows ? load_run<In, kRun>(from, cast.x.col_stride, count) : Packet<In, kRun>{};

    float* scales = cast.scale.row(cast.batch, batch, first_row) + group * cast.scale.col_stride;
    float scale = cast.scale.value;
    if (by_block || job.only_finds_amax) {
      if (by_block) amax = 0;
#pragma unroll
      for (const auto& packet : packets) {
        Run values;
        packet.widen(values);
        amax = fmaxf(amax, amax_of(values));
      }
      if (job.only_finds_amax) continue;
    } else if (by_tensor) {
      for (int i = threadIdx.x; i < job.partial_count; i += kThreads) amax = fmaxf(amax, job.partial_maxima[i]);
    }
    if (by_block || by_tensor) {
      scale = cast.scale_for(block_max<kThreads>(amax));
      if (threadIdx.x == 0 && (by_block || index == 0)) *scales = scale;
    }
    const bool given_by_row = !cast.computes_scale && cast.scale.varies_by_row();
    if (!cast.computes_scale && cast.scale.present) scale = *scales;

    char* to = cast.out.address(cast.batch, batch, row, col);
    scales += down * cast.scale.row_stride;
    with_8_bit_type(cast.out.dtype, [&](auto type) {
      constexpr DType kOut = decltype(type)::value;
      Divider divider(scale);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kRowsAtOnce >= rows) break;
        const bool live = pass * kRowsAtOnce + down < rows;
        Run values;
        packets[pass].widen(values);
        if (by_group) {
          scale = cast.scale_for(group_max(amax_of(values)));
          if (live && across == 0) *scales = scale;
        } else if (given_by_row && live) {
          scale = *scales;
        }
        if (by_group || given_by_row) divider = Divider(scale);
        if (live) store_run(divider.quantize<kOut>(values), to, cast.out.col_stride, count);
        to += kRowsAtOnce * cast.out.row_stride;
        scales += kRowsAtOnce * cast.scale.row_stride;
      }
    });
  }
  if (job.only_finds_amax) {
    amax = block_max<kThreads>(amax);
    if (threadIdx.x == 0) job.partial_maxima[blockIdx.x] = amax;
  }
}

}  // namespace

void quantize_tiles(const Cast& cast, const Context& context) {
  Job job{.down = ceil_div(cast.m, kGroup), .across = ceil_div(cast.k, kGroup), .cast = cast};
  job.tiles = std::int64_t{job.down} * job.across * cast.batch.count;
  const auto start = [&](unsigned blocks) {
    with_unquantized_type(cast.x.dtype, [&](auto type) {
      launch_kernel(reinterpret_cast<const void*>(quantize_by_tiles<decltype(type)::value>),
                    {.blocks = blocks, .threads = kThreads}, &job, context);
    });
  };
  if (cast.computes_scale && cast.scaling == Scaling::tensor) {
    job.partial_maxima = static_cast<float*>(context.scratch);
    job.partial_count = std::min<std::int64_t>({job.tiles, kPartialMaxima, 6 * context.device.multiprocessors});
    job.only_finds_amax = true;
    start(job.partial_count);
    job.only_finds_amax = false;
  }
  start(blocks_for(job.tiles));
}

}  // namespace gemm8::detail::cuda
