// The product for any GPU from Ampere on, and any types. Operands are widened to 16 bits on their way into shared
// memory and each slab's sum is added to fp32, so it meets every accumulation mode. fp32 operands take plain FMAs.
// 4-bit weights are widened without their scales, which multiply each group's sum in fp32.
#include "core/four_bits.h"
#include "cuda/common/odd_runs.cuh"
#include "cuda/common/widen.cuh"
#include "cuda/portable/product.h"
#include "cuda/portable/tile.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kTile = 64, kThreads = 128;  // each of four warps has 32 x 32
constexpr int kSlabWords = 64;
constexpr int kPitch = kSlabWords + 4;  // the padding spreads a fragment's eight rows over all banks

using Slab = std::uint32_t[kTile][kPitch];

/// `row_start(i)` is the address of the tile's row i, whose elements lie `stride` apart.
template <DType Stored, DType Widened, class RowStart>
__device__ __forceinline__ void load_slab(Slab& slab, RowStart row_start, std::int64_t stride, int first_k,
                                          int count_k) {
  constexpr int kElements = 16 / size_of(Widened), kPackets = kSlabWords / 4, kRowsAtOnce = kThreads / kPackets;
  const int k = threadIdx.x % kPackets * kElements;
  using Piece = Packet<Stored, kElements>;
  const int first_row = threadIdx.x / kPackets;
  const std::int64_t offset = (std::int64_t{first_k} + k) * stride * size_of(Stored);
  Piece pieces[kTile / kRowsAtOnce];
  if (stride == 1 && count_k - k >= kElements) {  // with no branch between them, the loads are in flight together
#pragma unroll
    for (int i = 0; i < kTile / kRowsAtOnce; ++i)
      pieces[i] = *reinterpret_cast<const Piece*>(row_start(first_row + i * kRowsAtOnce) + offset);
  } else {
#pragma unroll
    for (int i = 0; i < kTile / kRowsAtOnce; ++i)
      pieces[i] =
          cuda::load_odd_run<Stored, kElements>(row_start(first_row + i * kRowsAtOnce) + offset, stride, count_k - k);
  }
#pragma unroll
  for (int turn = 0; turn < kTile / kRowsAtOnce; ++turn) {
    const Piece& packet = pieces[turn];
    std::uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Stored == Widened)
        words[i] = packet.words[i];
      else
        words[i] = widen_pair<Stored, Widened>(packet.words[i / 2] >> i % 2 * 16);
    }
    reinterpret_cast<uint4*>(slab[first_row + turn * kRowsAtOnce])[threadIdx.x % kPackets] = {words[0], words[1],
                                                                                              words[2], words[3]};
  }
}

template <DType Widened, class RowStart>
__device__ __forceinline__ void load_slab(Slab& slab, DType stored, RowStart row_start, std::int64_t stride,
                                          int first_k, int count_k) {
  if (stored == Widened) return load_slab<Widened, Widened>(slab, row_start, stride, first_k, count_k);
  if constexpr (Widened != DType::fp32)
    with_8_bit_type(
        stored, [&](auto type) { load_slab<decltype(type)::value, Widened>(slab, row_start, 1, first_k, count_k); });
}

/// Widens the slab of the tile's 4-bit weights from `first_k` on, and notes each half chunk's scale. Two threads share
/// a row. Past K, the scales are zeros.
template <DType Widened>
__device__ __forceinline__ void load_codes(Slab& slab, float (&scales)[kGroup / kHalfChunk][kTile], const Tile& tile,
                                           int first_k) {
  const Problem& problem = tile.problem;
  const int own = threadIdx.x / 2, row = tile.weight_row(own);
  const Matrix& codes = tile.projection(own).b;
  const GroupScales& groups = problem.groups[own >= tile.width];
#pragma unroll 1
  for (int chunk = threadIdx.x % 2; chunk < kGroup / kChunkCodes; chunk += 2) {
    const int left = problem.k - first_k - chunk * kChunkCodes;
    std::uint32_t words[4]{};
    float zero = 0;
    if (left > 0) {
      const int k = first_k + chunk * kChunkCodes;
      const auto loaded = *reinterpret_cast<const uint4*>(codes.address(problem.batch, tile.batch, row, k / 2));
      words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
      zero = group_zero(groups, problem.batch, tile.batch, row, k >> groups.shift);
    }
#pragma unroll 1
    for (int half = 0; half < 2; ++half)
      scales[2 * chunk + half][own] =
          left <= half * kHalfChunk ? 0
                                    : group_scale(groups, problem.batch, tile.batch, row,
                                                  (first_k + chunk * kChunkCodes + half * kHalfChunk) >> groups.shift);
#pragma unroll
    for (int pair = 0; pair < kChunkCodes / 2; ++pair) {
      const std::uint32_t nibbles = words[pair % 4] >> pair / 4 * 4;
      slab[own][chunk * kChunkCodes / 2 + pair] = encode_pair<Widened>(
          code_value(codes.dtype, nibbles & 15, zero), code_value(codes.dtype, nibbles >> 16 & 15, zero));
    }
  }
}

/// Where this thread's sums[i][j][part] lies in the tile.
__device__ int row_of(int i, int part) { return threadIdx.x / 64 * 32 + 16 * i + threadIdx.x % 32 / 4 + part / 2 * 8; }
__device__ int col_of(int j, int part) { return threadIdx.x / 32 % 2 * 32 + 8 * j + threadIdx.x % 4 * 2 + part % 2; }

template <class Body>
__device__ __forceinline__ void for_each_sum(Body&& body) {
#pragma unroll
  for (int index = 0; index < 32; ++index) body(index / 16, index / 4 % 4, index % 4);
}

/// Adds 16 of K to the sums.
template <DType Widened>
__device__ __forceinline__ void multiply_step(float (&sums)[2][4][4], const Slab& tokens, const Slab& weights,
                                              int step) {
  const int first_weight = threadIdx.x / 32 % 2 * 32 + threadIdx.x % 32 / 4, k = 8 * step + threadIdx.x % 4;
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const std::uint32_t *top = tokens[row_of(index / 4, 0)], *bottom = tokens[row_of(index / 4, 2)];
    const std::uint32_t* weight = weights[first_weight + index % 4 * 8];
    ptx::mma<Widened>(sums[index / 4][index % 4], {top[k], bottom[k], top[k + 4], bottom[k + 4]},
                      {weight[k], weight[k + 4]});
  }
}

template <DType Widened>
__device__ __forceinline__ void multiply(float (&sums)[2][4][4], const Slab& tokens, const Slab& weights) {
  if constexpr (Widened == DType::fp32) {
#pragma unroll 2
    for (int k = 0; k < kSlabWords; k += 4)
      for_each_sum([&](int i, int j, int part) {
        const auto& x = reinterpret_cast<const float4&>(tokens[row_of(i, part)][k]);
        const auto& w = reinterpret_cast<const float4&>(weights[col_of(j, part)][k]);
        sums[i][j][part] = x.w * w.w + (x.z * w.z + (x.y * w.y + (x.x * w.x + sums[i][j][part])));
      });
  } else {
#pragma unroll
    for (int step = 0; step < kSlabWords / 8; ++step) multiply_step<Widened>(sums, tokens, weights, step);
  }
}

/// Leaves a tile's sums in `tokens`. `Total` is int for int8 x int8: a slab's sum is below 2^24, so fp32 holds it
/// exactly.
template <DType Widened, class Total>
__device__ __forceinline__ void sum_tile(const Tile& tile, Slab& tokens) {
  constexpr int kSlabK = kSlabWords * 4 / size_of(Widened);
  __shared__ alignas(16) Slab weights;
  __shared__ const char* row_starts[2 * kTile];
  __shared__ float scales[2 * kTile];  // like row_starts: the tokens', then the weights'
  const Problem& problem = tile.problem;
  const bool is_token = threadIdx.x < kTile;
  const int own = threadIdx.x % kTile, own_row = is_token ? tile.token(own) : tile.weight_row(own);
  const ScaleGrid& own_scale = is_token ? problem.scale_a : tile.projection(own).scale;
  row_starts[threadIdx.x] = (is_token ? problem.a : tile.projection(own).b).address(problem.batch, tile.batch, own_row);
  __syncthreads();

  Total total[2][4][4]{};
  for (int left = tile.end_k - tile.begin_k; left > 0; left -= kSlabK) {
    const int first_k = tile.end_k - left;
    const Matrix& operand = is_token ? problem.a : problem.weights[0].b;
    for (int k = kSlabK; k < min(left, 2 * kSlabK) && operand.col_stride == 1; k += 128 / size_of(operand.dtype))
      ptx::prefetch_to_l2(row_starts[threadIdx.x] + (std::int64_t{first_k} + k) * size_of(operand.dtype));
    load_slab<Widened>(tokens, problem.a.dtype, [&](int i) { return row_starts[i]; }, 1, first_k, left);
    load_slab<Widened>(
        weights, problem.weights[0].b.dtype, [&](int i) { return row_starts[kTile + i]; },
        problem.weights[0].b.col_stride, first_k, left);
    scales[threadIdx.x] =
        problem.scales_vary_along_k() ? own_scale.at(problem.batch, tile.batch, own_row, first_k / kGroup) : 1;
    __syncthreads();
    float sums[2][4][4]{};
    multiply<Widened>(sums, tokens, weights);
    for_each_sum([&](int i, int j, int part) {
      total[i][j][part] +=
          static_cast<Total>(sums[i][j][part] * scales[row_of(i, part)] * scales[kTile + col_of(j, part)]);
    });
    __syncthreads();
  }
  for_each_sum([&](int i, int j, int part) {
    tokens[row_of(i, part)][col_of(j, part)] = __float_as_uint(static_cast<float>(total[i][j][part]));
  });
  __syncthreads();
}

/// The same for 4-bit weights.
template <DType Widened>
__device__ __forceinline__ void sum_four_bit_tile(const Tile& tile, Slab& tokens) {
  constexpr int kSteps = kGroup / kHalfChunk;
  __shared__ alignas(16) Slab weights;
  __shared__ const char* row_starts[kTile];
  __shared__ float scales[kSteps][kTile];
  const Problem& problem = tile.problem;
  if (threadIdx.x < kTile)
    row_starts[threadIdx.x] = problem.a.address(problem.batch, tile.batch, tile.token(threadIdx.x));
  __syncthreads();

  const int group_steps = (1 << min(problem.groups[0].shift, kGroupShift)) / kHalfChunk;
  float total[2][4][4]{};
  for (int left = problem.k; left > 0; left -= kGroup) {
    load_slab<Widened>(tokens, problem.a.dtype, [&](int i) { return row_starts[i]; }, 1, problem.k - left, left);
    load_codes<Widened>(weights, scales, tile, problem.k - left);
    __syncthreads();
    for (int first = 0; first < kSteps; first += group_steps) {
      float sums[2][4][4]{};
      for (int step = first; step < first + group_steps; ++step) multiply_step<Widened>(sums, tokens, weights, step);
      for_each_sum(
          [&](int i, int j, int part) { total[i][j][part] += sums[i][j][part] * scales[first][col_of(j, part)]; });
    }
    __syncthreads();
  }
  for_each_sum(
      [&](int i, int j, int part) { tokens[row_of(i, part)][col_of(j, part)] = __float_as_uint(total[i][j][part]); });
  __syncthreads();
}

template <DType Widened, class Total, bool FourBits = false>
__global__ void __launch_bounds__(kThreads, 3) product(const __grid_constant__ Tiling job) {
  const Problem& problem = job.problem;
  __shared__ alignas(16) Slab sums;
  __shared__ float row_maxima[kTile];
  Packet<DType::fp32, kRun> parked[kTile * kGroup / kThreads / kRun];  // a group's runs, until its amax is known
  const bool by_groups = problem.out_group_scales.present;
  if (problem.overlap == 0 && !problem.limits_blocks()) ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  for (std::int64_t index = blockIdx.x; index < job.strips(job.listed()); index += gridDim.x) {
    const Tile first(job, index, 0);
    const Destination destination(problem, first.batch);
    const int parts = ceil_div(min(job.strip_width(), problem.n - first.col), first.width);
    if (threadIdx.x < kTile) row_maxima[threadIdx.x] = 0;
    for (int part = 0, count = 0; part < parts; ++part) {
      const Tile tile(job, index, part);
      if constexpr (FourBits)
        sum_four_bit_tile<Widened>(tile, sums);
      else
        sum_tile<Widened, Total>(tile, sums);
      const auto load = [&](Run& run, int row, int side, int col) {
        to_floats(run, *reinterpret_cast<const StoredRun*>(&sums[row][side * tile.width + col]), false);
      };
      finish_tile(tile, destination, load, [&](Run& values, int row, int col) {
        if (!by_groups)
          return destination.store(values, tile.row + row, tile.col + col, tile.cols - col, destination.inverse_scale);
        raise_atomically(&row_maxima[row], amax_of_first(values, tile.cols - col));
        parked[count++] = parked->of(values);
      });
    }
    if (!by_groups) continue;
    __syncthreads();
    for (int part = 0, count = 0; part < parts; ++part) {
      const Tile tile(job, index, part);
      for_each_run(tile, [&](int row, int col) {
        const Place at{tile.row + row, tile.col + col, true};
        Run values;
        parked[count++].widen(values);
        destination.store(values, at.row, at.col, tile.cols - col,
                          settle_group_scale(problem, row_maxima[row], tile.batch, at));
      });
    }
    __syncthreads();
  }
}

class PortableKernel final : public Kernel {
 public:
  PortableKernel() : Kernel("portable") {}

  bool runs_on(const DeviceInfo& device) const override { return device.device.is_cuda(); }

  void propose(const Problem&, const DeviceInfo&, std::vector<Candidate>& found) const override {
    found.push_back({{.kernel = name()}, INFINITY});  // it serves only where no other kernel can
  }

  std::size_t scratch_bytes(const Problem& problem) const override { return cuda::list_bytes(problem, kTile); }

  void launch(const Problem& problem, const Config&, const Context& context) const override {
    const DType type = problem.a.dtype;
    const auto for_four_bits =
        type == DType::bf16 ? product<DType::bf16, float, true> : product<DType::fp16, float, true>;
    const auto function = problem.has_four_bits()  ? for_four_bits
                          : type == DType::fp32    ? product<DType::fp32, float>
                          : type == DType::bf16    ? product<DType::bf16, float>
                          : sums_integers(problem) ? product<DType::fp16, int>
                                                   : product<DType::fp16, float>;
    const Tiling job = Tiling::of(problem, kTile, kTile, context);
    cuda::launch_kernel(reinterpret_cast<const void*>(function), job.grid(kThreads), &job, context);
  }
};

}  // namespace

void add_kernel(KernelTable& table) { table.push_back(std::make_unique<PortableKernel>()); }

}  // namespace gemm8::detail::portable
