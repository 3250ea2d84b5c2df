// The product with the least latency, for small problems on any GPU. Operands go from global memory straight into
// registers, so there is no barrier or tensor map to set up. A block takes 16 x 16 of the output and its warps split K.
// FP8 is widened to fp16, which meets every accumulation mode; fp32 takes plain FMAs.
#include <algorithm>

#include "core/epilogue.h"
#include "cuda/amax.cuh"
#include "cuda/parameters.cuh"
#include "cuda/portable/direct.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared_memory.cuh"
#include "cuda/runtime.h"
#include "cuda/widen.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kTile = 16, kMaxWarps = 16, kRun = 4;
constexpr int kChunkBytes = 64;  // of a row: 16 for each of the four lanes that share it
constexpr int kChunksAtOnce = 2;

/// One warp's sums as [token][weight row]. The padding spreads a fragment's stores over all banks.
using WarpSums = float[kTile][kTile + 4];

/// What a lane reads: the tile's weight rows lane / 4 and 8 + lane / 4, and its tokens. Rows past an edge repeat the
/// last.
struct Rows {
  __device__ Rows(const Problem& problem, int first_col)
      : first_token(problem.a.address(problem.batch, blockIdx.z, blockIdx.y * kTile)),
        token_pitch(problem.a.row_stride * size_of(problem.a.dtype)),
        tokens(min(kTile, problem.m - static_cast<int>(blockIdx.y) * kTile)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_col + threadIdx.x % 32 / 4 + (problem.gated() ? 0 : 8 * half);
      weights[half] =
          problem.weights[problem.gated() ? half : 0].b.address(problem.batch, blockIdx.z, min(row, problem.n - 1));
    }
  }
  __device__ const char* token(int index) const { return first_token + min(index, tokens - 1) * token_pitch; }

  const char *weights[2], *first_token;
  std::int64_t token_pitch;
  int tokens;
};

/// A lane's 16 bytes stand for other values of K than the tensor cores expect. Both operands agree, so the sum is the
/// same.
template <DType A, DType B>
class TensorCoreSum {
 public:
  using Piece = Packet<A, 16>;

  /// `load(row, i)` is this lane's piece of a row's chunk i.
  template <int Chunks, class Load>
  __device__ __forceinline__ void add(const Rows& rows, Load load) {
    Piece weights[Chunks][2], tokens[Chunks][2];
#pragma unroll
    for (int i = 0; i < 2 * Chunks; ++i) {
      weights[i / 2][i % 2] = load(rows.weights[i % 2], i / 2);
      tokens[i / 2][i % 2] = load(rows.token(threadIdx.x % 32 / 4 + i % 2 * 8), i / 2);
    }
    float sums[2][4]{};
#pragma unroll
    for (int i = 0; i < 4 * Chunks; ++i) {
      const std::uint32_t top = weights[i / 4][0].words[i % 4], bottom = weights[i / 4][1].words[i % 4];
      const std::uint32_t weight[4]{widen<B>(top), widen<B>(bottom), widen<B>(top >> 16), widen<B>(bottom >> 16)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t token = tokens[i / 4][half].words[i % 4];
        ptx::mma<DType::fp16>(sums[half], weight, {widen<A>(token), widen<A>(token >> 16)});
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) total_[i] += sums[i / 4][i % 4];
  }

  __device__ __forceinline__ void store(WarpSums& to) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      to[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][threadIdx.x % 32 / 4 + i / 2 % 2 * 8] = total_[i];
  }

 private:
  template <DType Type>
  __device__ static std::uint32_t widen(std::uint32_t pair) {
    return widen_pair<Type, DType::fp16>(pair);
  }

  float total_[8]{};
};

class Fp32Sum {
 public:
  using Piece = Packet<DType::fp32, 4>;

  template <int Chunks, class Load>
  __device__ __forceinline__ void add(const Rows& rows, Load load) {
    Piece weights[Chunks][2];
#pragma unroll
    for (int i = 0; i < 2 * Chunks; ++i) weights[i / 2][i % 2] = load(rows.weights[i % 2], i / 2);
#pragma unroll
    for (int token = 0; token < kTile; ++token) {
      if (token % 4 == 0 && token >= rows.tokens) break;
#pragma unroll
      for (int chunk = 0; chunk < Chunks; ++chunk) {
        const Piece values = load(rows.token(token), chunk);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          total_[token][i % 2] +=
              __uint_as_float(weights[chunk][i % 2].words[i / 2]) * __uint_as_float(values.words[i / 2]);
      }
    }
  }

  __device__ __forceinline__ void store(WarpSums& to) const {
#pragma unroll
    for (int i = 0; i < 2 * kTile; ++i) {
      float sum = total_[i / 2][i % 2];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (threadIdx.x % 4 == 0) to[i / 2][threadIdx.x % 32 / 4 + i % 2 * 8] = sum;
    }
  }

 private:
  float total_[kTile][2]{};
};

template <class Sum>
__device__ __forceinline__ void sum_share_of_k(const Rows& rows, std::int64_t row_bytes, WarpSums& to) {
  using Piece = typename Sum::Piece;
  const int warp = threadIdx.x / 32, turn = blockDim.x / 32 * kChunkBytes, own = threadIdx.x % 4 * 16;
  const std::int64_t whole = row_bytes / kChunkBytes * kChunkBytes;
  Sum sum;
#pragma unroll 1
  for (std::int64_t byte = warp * kChunkBytes; byte < whole; byte += kChunksAtOnce * turn)
    sum.template add<kChunksAtOnce>(rows, [&](const char* row, int chunk) {
      return byte + chunk * turn < whole ? *reinterpret_cast<const Piece*>(row + byte + chunk * turn + own) : Piece{};
    });
  if (whole < row_bytes && warp == blockDim.x / 32 - 1)
    sum.template add<1>(rows, [&](const char* row, int) {
      return Piece::load(row + whole + own, 1, static_cast<int>(row_bytes - whole - own) / (Piece::kBits / 8));
    });
  sum.store(to);
}

template <class Sum>
__global__ void __launch_bounds__(32 * kMaxWarps, std::is_same_v<Sum, Fp32Sum> ? 1 : 2)
    direct_product(const __grid_constant__ Problem problem) {
  __shared__ alignas(16) WarpSums sums[kMaxWarps];
  if (problem.overlap == 0) ptx::let_next_kernel_start();
  const int width = problem.gated() ? kTile / 2 : kTile, first_col = blockIdx.x * width, batch = blockIdx.z;
  const std::int64_t row_bytes = std::int64_t{problem.k} * Sum::Piece::kBits / 8;
  const Rows rows(problem, first_col);
  if (const int line = (threadIdx.x / 32 * 4 + threadIdx.x % 4) * 128;
      line < row_bytes && blockIdx.y == 0 && problem.prefetch != 0)
    ptx::prefetch_to_l2(rows.weights[0] + line), ptx::prefetch_to_l2(rows.weights[1] + line);
  // The first 64 threads each finish a run.
  const int token = threadIdx.x / kRun, in_tile = threadIdx.x % kRun * kRun;
  const Place at{static_cast<int>(blockIdx.y) * kTile + token, first_col + in_tile,
                 token < rows.tokens && in_tile < width && in_tile < problem.n - first_col};
  const int count = problem.n - at.col;
  ptx::keep(touch_parameters<2>(problem, threadIdx.x / 32 % 2), ptx::shared_address(&sums[0][0][kTile]));
  ptx::wait_for_previous_kernel();

  // Their reads go first, so that the whole kernel waits for memory once.
  ColumnTerms<kRun> terms;
  float token_scale = 0;
  Destination destination;
  if (at.live) {
    terms.load(problem, batch, at.col);
    token_scale = problem.scale_a.at(problem.batch, batch, at.row);
    destination = Destination(problem, batch);
  }
  sum_share_of_k<Sum>(rows, row_bytes, sums[threadIdx.x / 32]);
  __syncthreads();

  float amax = 0;
  if (at.live) {
    float values[2][kRun]{};
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
        values[i / kRun][i % kRun] += sums[warp][token][(in_tile + i / kRun * 8) % kTile + i % kRun];
    terms.finish(problem, values, token_scale, batch, at, count);
    destination.complete(values[0], at.row, at.col, count, amax);
    destination.store(values[0], at.row, at.col, count, destination.inverse_scale);
  }
  if (problem.amax.present) publish_amax(problem, amax);
}

struct Shape {
  Shape(const Problem& problem, const DeviceInfo& device)
      : blocks(ceil_div(problem.n, kTile / problem.projections()), ceil_div(problem.m, kTile), problem.batch.count),
        tiles(1.0 * blocks.x * blocks.y * blocks.z),
        row_bytes(1.0 * problem.k * size_of(problem.a.dtype)) {
    constexpr int kWarpsAtOnce = 16;  // on a multiprocessor, which leaves room for the next kernel
    const double useful = std::min(std::ceil(row_bytes / kChunkBytes), kWarpsAtOnce * device.multiprocessors / tiles);
    warps = static_cast<int>(std::clamp<double>(useful, 2, kMaxWarps));
  }

  dim3 blocks;
  double tiles, row_bytes;
  int warps;
};

class DirectKernel final : public Kernel {
 public:
  DirectKernel() : Kernel("direct") {}

  bool runs_on(const DeviceInfo& device) const override { return device.device.is_cuda(); }

  const char* why_not(const Problem& problem) const override {
    constexpr int kGridLimit = 65535;
    if (!is_fp8(problem.a.dtype) && problem.a.dtype != DType::fp32) return "is for FP8 and fp32 operands";
    if (problem.scales_vary_along_k() || problem.out_group_scales.present) return "has no scales by groups";
    if (problem.grouped()) return "takes no offsets";
    if (problem.m > kTile * kGridLimit || problem.batch.count > kGridLimit) return "is for small problems";
    return nullptr;
  }

  /// In microseconds, on the scale of the Hopper kernels' estimates. Every tile reads its operands from L2 by itself.
  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    constexpr double kStart = 1.6, kTurn = 0.3, kMemoryBytesPerUs = 2.5e6, kL2BytesPerUs = 3e6, kPerTile = 0.001;
    constexpr double kWorthwhile = 20;  // beyond this, and with many tokens, tiles that share their operands are faster
    const Shape shape(problem, device);
    const double weights = shape.row_bytes * problem.n * problem.projections() * problem.batch.count;
    const double from_l2 = shape.tiles * shape.row_bytes * (kTile + std::min(problem.m, kTile));
    const double time = kStart + kTurn * std::ceil(shape.row_bytes / (shape.warps * kChunksAtOnce * kChunkBytes)) +
                        std::max(weights / kMemoryBytesPerUs, from_l2 / kL2BytesPerUs) + kPerTile * shape.tiles;
    if (time < kWorthwhile || problem.m <= 32) found.push_back({{.kernel = name()}, time});
  }

  void launch(const Problem& problem, const Config&, const Context& context) const override {
    using enum DType;
    constexpr void (*kFp8[2][2])(Problem){
        {direct_product<TensorCoreSum<e4m3, e4m3>>, direct_product<TensorCoreSum<e4m3, e5m2>>},
        {direct_product<TensorCoreSum<e5m2, e4m3>>, direct_product<TensorCoreSum<e5m2, e5m2>>}};
    const auto function = problem.a.dtype == fp32 ? direct_product<Fp32Sum>
                                                  : kFp8[problem.a.dtype == e5m2][problem.weights[0].b.dtype == e5m2];
    const Shape shape(problem, context.device);
    cuda::launch_kernel(reinterpret_cast<const void*>(function),
                        {.blocks = shape.blocks, .threads = 32 * shape.warps, .may_start_early = problem.overlap >= 0},
                        &problem, context);
  }
};

}  // namespace

void add_direct_kernel(KernelTable& table) { table.push_back(std::make_unique<DirectKernel>()); }

}  // namespace gemm8::detail::portable
