// The product with the least latency, for small problems on any GPU. Operands go from global memory straight into
// registers, so there is no barrier or tensor map to set up. A block takes 16 x 16 of the output: its warps split K,
// and then each thread finishes one value. FP8 is widened to fp16, which meets every accumulation mode; fp32 takes
// FMAs.
//
// A kernel starts with cold caches, and each line of code or parameters that it touches costs some 0.1 microseconds. So
// the host flattens the problem, and the code stays short.
#include "cuda/portable/direct.h"

#include <algorithm>

#include "core/finish.h"
#include "cuda/common/runtime.h"
#include "cuda/common/widen.cuh"
#include "cuda/portable/rates.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kTile = 16, kThreads = kTile * kTile, kWarps = kThreads / 32;
constexpr int kChunkBytes = 64;                                 // of a row: 16 for each of the four lanes that share it
constexpr int kRoundBytes = kWarps * kChunkBytes, kRounds = 2;  // that are loaded at once

/// One warp's sums as [token][weight row]. The padding spreads a fragment's stores over all banks.
using WarpSums = float[kTile][kTile + 4];

/// A batch of rows, with strides in bytes. It is null if it is absent.
struct Rows {
  Rows(const Matrix& matrix, std::int64_t stride)
      : data(matrix.present ? matrix.data : nullptr),
        pitch(stride * size_of(matrix.dtype)),
        batch_pitch(matrix.batch_strides[0] * size_of(matrix.dtype)) {}
  explicit Rows(const Matrix& matrix) : Rows(matrix, matrix.row_stride) {}

  __device__ char* at(int row) const { return data + blockIdx.z * batch_pitch + row * pitch; }

  char* data;
  std::int64_t pitch, batch_pitch;
};

struct Job {
  explicit Job(const Problem& problem)
      : m(problem.m),
        n(problem.n),
        row_bytes(problem.k * size_of(problem.a.dtype)),
        activation(problem.activation),
        bias_type(problem.weights[0].bias.dtype),
        out_type(problem.out.dtype),
        rounds(problem.round_before_bias),
        keeps(problem.out_before_bias.present),
        releases(problem.overlap == 0 && !problem.limits_blocks()),
        prefetches(problem.prefetch != 0),
        numbers{problem.scale_a.value, problem.weights[0].scale.value, problem.out_scale.value},
        a(problem.a),
        b(problem.weights[0].b),
        scale_a(problem.scale_a),
        scale_b(problem.weights[0].scale),
        bias(problem.weights[0].bias, problem.weights[0].bias.col_stride),
        out(problem.out),
        out_step(problem.out.col_stride * size_of(out_type)),
        out_scale(Rows(problem.out_scale).data),
        before_bias(problem.out_before_bias),
        before_bias_step(problem.out_before_bias.col_stride * 2) {}

  int m, n, row_bytes;
  Nonlinearity activation;
  DType bias_type, out_type;
  bool rounds, keeps, releases, prefetches;
  struct {
    float a, b, out;
  } numbers;  // for the scales that are absent
  Rows a, b, scale_a, scale_b, bias, out;
  std::int64_t out_step;
  const char* out_scale;
  Rows before_bias;
  std::int64_t before_bias_step;
};

/// A lane's 16 bytes of a row; zeros past its end.
__device__ __forceinline__ uint4 load_piece(const Job& job, const char* row, int byte) {
  return byte < job.row_bytes ? *reinterpret_cast<const uint4*>(row + byte) : uint4{};
}
__device__ __forceinline__ std::uint32_t word_of(const uint4& piece, int i) {
  return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
}
/// The tile's token i. Rows past an edge repeat the last.
__device__ __forceinline__ const char* token_at(const Job& job, int i) {
  return job.a.at(min(static_cast<int>(blockIdx.y) * kTile + i, job.m - 1));
}

/// A lane's pieces of the tile's weight rows lane / 4 and 8 + lane / 4.
using Weights = uint4[kRounds][2];

/// A lane's 16 bytes stand for other values of K than the tensor cores expect. Both operands agree, so the sum is the
/// same.
template <DType A, DType B>
class TensorCoreSum {
 public:
  __device__ explicit TensorCoreSum(const Job& job)
      : tokens_{token_at(job, threadIdx.x % 32 / 4), token_at(job, threadIdx.x % 32 / 4 + 8)} {}

  __device__ __forceinline__ void add(const Job& job, const Weights& weights, int byte) {
    uint4 tokens[kRounds][2];
#pragma unroll
    for (int i = 0; i < 2 * kRounds; ++i)
      tokens[i / 2][i % 2] = load_piece(job, tokens_[i % 2], byte + i / 2 * kRoundBytes);
    float sums[2][4]{};
#pragma unroll
    for (int i = 0; i < 4 * kRounds; ++i) {
      if (i > 0 && i % 4 == 0 && i / 4 * kRoundBytes >= job.row_bytes) break;
      const std::uint32_t top = word_of(weights[i / 4][0], i % 4), bottom = word_of(weights[i / 4][1], i % 4);
      const std::uint32_t weight[4]{widen<B>(top), widen<B>(bottom), widen<B>(top >> 16), widen<B>(bottom >> 16)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t token = word_of(tokens[i / 4][half], i % 4);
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

  const char* tokens_[2];
  float total_[8]{};
};

class Fp32Sum {
 public:
  __device__ explicit Fp32Sum(const Job&) {}

  __device__ __forceinline__ void add(const Job& job, const Weights& weights, int byte) {
#pragma unroll
    for (int token = 0; token < kTile; ++token) {
      if (token % 2 == 0 && blockIdx.y * kTile + token >= job.m) break;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const uint4 values = load_piece(job, token_at(job, token), byte + round * kRoundBytes);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          total_[token][i % 2] +=
              __uint_as_float(word_of(weights[round][i % 2], i / 2)) * __uint_as_float(word_of(values, i / 2));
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

/// A thread's one value, whose terms are all in registers by the time that the sum is.
struct LoneValue {
  static constexpr Recipe kRecipe{
      .bias = When::always, .gate = When::never, .addend = When::never, .amax = When::never};
  using Values = float[1];

  __device__ static constexpr bool fuses_bias(int) { return false; }
  __device__ void sums(int, Values& value) const { value[0] = sum; }
  __device__ void scales(int, Values& value) const { value[0] = scale; }
  __device__ void biases(int, Values& value) const { value[0] = bias; }
  __device__ void keep_before_bias(const Packet<DType::bf16, 1>& rounded) const {
    *reinterpret_cast<std::uint16_t*>(job.before_bias.at(row) + col * job.before_bias_step) = rounded.bits(0);
  }

  const Job& job;
  int row, col;
  float sum, scale, bias;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Sum, Fp32Sum> ? 2 : 4)
    direct_product(const __grid_constant__ Job job) {
  constexpr int kPrefetchBytes = 4096;
  __shared__ WarpSums sums[kWarps];
  if (job.releases) ptx::let_next_kernel_start();
  const int first_col = blockIdx.x * kTile, cols = job.n - first_col;
  const auto weight_at = [&](int i) { return job.b.at(first_col + min(i, cols - 1)); };
  const char* weight_rows[2]{weight_at(threadIdx.x % 32 / 4), weight_at(threadIdx.x % 32 / 4 + 8)};
  const int down = threadIdx.x / kTile, across = threadIdx.x % kTile;
#pragma unroll
  for (int byte = 128 * across, i = 0; i < kPrefetchBytes / (128 * kTile); ++i, byte += 128 * kTile)
    if (job.prefetches && byte < job.row_bytes) ptx::prefetch_to_l2(weight_at(down) + byte);

  // All that needs no data is worked out while the kernel before still runs.
  const bool live = blockIdx.y * kTile + down < job.m && across < cols;
  const int row = live ? blockIdx.y * kTile + down : 0, col = live ? first_col + across : 0;
  const char *scale_a_at = job.scale_a.at(row), *scale_b_at = job.scale_b.at(col), *bias_at = job.bias.at(col);
  char* out = job.out.at(row) + col * job.out_step;
  Sum sum(job);
  ptx::settle(scale_a_at, scale_b_at, bias_at, out, weight_rows[0], weight_rows[1]);
  ptx::wait_for_previous_kernel();

  // These reads go first and are used last, so that the kernel waits for memory only once.
  const auto float_at = [](const char* address) { return *reinterpret_cast<const float*>(address); };
  const float scale_a = job.scale_a.data ? float_at(scale_a_at) : job.numbers.a;
  const float scale_b = job.scale_b.data ? float_at(scale_b_at) : job.numbers.b;
  const float out_scale = job.out_scale ? float_at(job.out_scale) : job.numbers.out;
  const float fp32_bias = job.bias.data && job.bias_type == DType::fp32 ? float_at(bias_at) : 0;
  const std::uint16_t short_bias =
      job.bias.data && job.bias_type != DType::fp32 ? *reinterpret_cast<const std::uint16_t*>(bias_at) : 0;

  const int warp = threadIdx.x / 32;
#pragma unroll 1
  for (int first = warp * kChunkBytes; first < job.row_bytes; first += kRounds * kRoundBytes) {
    const int byte = first + threadIdx.x % 4 * 16;
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kRounds; ++i)
      weights[i / 2][i % 2] = load_piece(job, weight_rows[i % 2], byte + i / 2 * kRoundBytes);
    sum.add(job, weights, byte);
  }
  sum.store(sums[warp]);
  __syncthreads();
  if (!live) return;

  float total = 0, value[1];
#pragma unroll
  for (const WarpSums& of_warp : sums) total += of_warp[down][across];
  const float bias =
      fp32_bias + (job.bias_type == DType::fp16 ? decode<DType::fp16>(short_bias) : decode<DType::bf16>(short_bias));
  finish_run<LoneValue::kRecipe>(
      {.activation = job.activation, .rounds_before_bias = job.rounds, .keeps_before_bias = job.keeps},
      LoneValue{job, row, col, total * scale_a, scale_b, bias}, value);
  const float inverse_scale = out_scale == 1 ? 1 : 1 / out_scale;
  with_output_type(job.out_type, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    *reinterpret_cast<Bits<kType>*>(out) = cast_run<kType>(value, inverse_scale).bits(0);
  });
}

dim3 tiles_of(const Problem& problem) {
  return dim3(ceil_div(problem.n, kTile), ceil_div(problem.m, kTile), problem.batch.count);
}

class DirectKernel final : public Kernel {
 public:
  DirectKernel() : Kernel("direct") {}

  bool runs_on(const DeviceInfo& device) const override { return device.device.is_cuda(); }

  /// Every option that it lacks is code that a tiny product need not fetch.
  const char* why_not(const Problem& problem) const override {
    constexpr int kGridLimit = 65535;
    if (problem.has_four_bits() || (!is_fp8(problem.a.dtype) && problem.a.dtype != DType::fp32))
      return "is for FP8 and fp32 operands";
    if (problem.weights_are_row_major()) return "needs K contiguous in b";
    if (problem.k == 0 || problem.a.format().bytes_of(problem.k) % 16 != 0) return "needs rows of whole 16 bytes";
    if (problem.scales_vary_along_k() || problem.scale_a.row_shift || problem.weights[0].scale.row_shift)
      return "takes tensor and row scales";
    if (problem.gated() || problem.bounded() || problem.addend.present || problem.amax.present ||
        problem.out_group_scales.present)
      return "has no gate, offsets, addend, amax or group scales";
    if (problem.m > kGridLimit || problem.batch.count > kGridLimit || problem.batch.rank > 1 || problem.k > 1 << 24)
      return "is for small problems";
    if (problem.batch_invariant) return "is not batch-invariant, since large batches need another kernel";
    if (std::int64_t{ceil_div(problem.m, kTile)} * ceil_div(problem.n, kTile) * problem.batch.count >
        problem.max_blocks)
      return "needs a block for each tile";
    return nullptr;
  }

  /// It widens FP8 itself, which for a small product beats a launch that widens the tokens for a Hopper kernel.
  Layouts reads(const Problem& problem) const override {
    constexpr double kBytes = 8e6;
    constexpr int kLongestK = 4096;  // a block walks all of K by itself
    const double bytes =
        1.0 * ceil_div(problem.m, kTile) * problem.batch.count * problem.n * std::max(problem.k, kGroup);
    return {.beats_widening = problem.k <= kLongestK && bytes <= kBytes && !why_not(problem)};
  }

  /// In microseconds, on the scale of the Hopper kernels' estimates. Every tile reads its operands from L2 by itself.
  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    constexpr double kStart = 1.9, kLaterTurn = 1.3, kPerTile = 0.15, kMemoryShare = 0.86, kL2BytesPerUs = 5e6;
    constexpr double kWorthwhile = 20;  // beyond this, and with many tokens, tiles that share their operands are faster
    const dim3 grid = tiles_of(problem);
    const double tiles = 1.0 * grid.x * grid.y * grid.z, row_bytes = 1.0 * problem.k * size_of(problem.a.dtype);
    // Each further row of tiles finds most of the weights in L2, but not all.
    const double reads = device.is_hopper() ? 1 : 0.85 + 0.15 * ceil_div(problem.m, kTile);
    const double weights = reads * row_bytes * problem.n * problem.batch.count,
                 from_l2 = tiles * row_bytes * (kTile + std::min(problem.m, kTile));
    const double time = kStart + kLaterTurn * std::floor((row_bytes - 1) / (kRounds * kRoundBytes)) +
                        kPerTile * tiles / device.multiprocessors +
                        std::max(weights / (kMemoryShare * rates_of(device).memory_bytes), from_l2 / kL2BytesPerUs);
    // On Hopper, such tokens were left unwidened for this kernel's sake.
    const bool counted_on = device.is_hopper() && problem.accumulate == Accumulate::exact && is_fp8(problem.a.dtype);
    if (time < kWorthwhile || problem.m <= 2 * kTile || counted_on) found.push_back({{.kernel = name()}, time});
  }

  void launch(const Problem& problem, const Config&, const Context& context) const override {
    using enum DType;
    constexpr void (*kFp8[2][2])(Job){
        {direct_product<TensorCoreSum<e4m3, e4m3>>, direct_product<TensorCoreSum<e4m3, e5m2>>},
        {direct_product<TensorCoreSum<e5m2, e4m3>>, direct_product<TensorCoreSum<e5m2, e5m2>>}};
    const auto function = problem.a.dtype == fp32 ? direct_product<Fp32Sum>
                                                  : kFp8[problem.a.dtype == e5m2][problem.weights[0].b.dtype == e5m2];
    const Job job(problem);
    cuda::launch_kernel(reinterpret_cast<const void*>(function),
                        {.blocks = tiles_of(problem), .threads = kThreads, .may_start_early = problem.overlap >= 0},
                        &job, context);
  }
};

}  // namespace

void add_direct_kernel(KernelTable& table) { table.push_back(std::make_unique<DirectKernel>()); }

}  // namespace gemm8::detail::portable
