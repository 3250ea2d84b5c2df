// What the `stream` kernel takes, how it shares out a problem, and its launch.
#include "cuda/stream/kernel.h"

#include <algorithm>
#include <bit>

#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/hopper/geometry.h"
#include "cuda/stream/job.h"

namespace gemm8::detail::stream {
namespace {

constexpr int kSharedBytes = 113 * 1024;  // half of a multiprocessor's, less what the driver keeps for each block
constexpr int kMostTokenBytes = 64 * 1024;
constexpr int kFewestStages = 2;

/// How K is cut: into as few stages as give each warp at most one step, all of one size.
struct Steps {
  explicit Steps(const Problem& problem)
      : count(ceil_div(problem.k, kGroup)), stages(ceil_div(count, kWarps)), in_stage(ceil_div(count, stages)) {}

  int count, stages, in_stage;
};

int tile_rows(const Problem& problem, const Config& config) { return config.tile_n / problem.projections(); }
int all_tiles(const Problem& problem, const Config& config) { return ceil_div(problem.n, tile_rows(problem, config)); }
bool weight_scales_vary(const Problem& problem) { return problem.weights[0].scale.varies_along_k(); }

/// The ring gets what the tokens and a norm's terms leave. Its depth changes no bit of the result.
SharedLayout lay_out(const Problem& problem, const Config& config, const Cast* cast) {
  const Steps steps(problem);
  const int weight_bytes = cast && cast->norm_weight.present ? problem.k * kTokenBytes : 0;
  const int bias_bytes = cast && cast->norm_bias.present ? problem.k * kTokenBytes : 0;

  SharedLayout layout{};
  layout.stage_bytes =
      config.tile_n * steps.in_stage * static_cast<int>(problem.weights[0].b.format().bytes_of(kGroup)) +
      (weight_scales_vary(problem) ? static_cast<int>(sizeof(StageScales)) : 0);
  layout.token_pitch = steps.count * kGroup * kTokenBytes + 16;  // which puts neighbouring tokens in other banks
  const int token_bytes = problem.m * layout.token_pitch;
  const int scale_bytes = problem.scale_a.varies_along_k() ? round_up(4 * problem.m * steps.count, 16) : 0;
  const int sum_bytes = std::max<int>(sizeof(Sums), weight_bytes + bias_bytes);
  const int rest = static_cast<int>(sizeof(Header)) + token_bytes + scale_bytes + sum_bytes;
  layout.stages = std::min(config.stages, (kSharedBytes - rest) / layout.stage_bytes);

  layout.tokens = static_cast<int>(sizeof(Header)) + layout.stages * layout.stage_bytes;
  layout.group_scales = layout.tokens + token_bytes;
  layout.sums = layout.norm_weight = layout.group_scales + scale_bytes;
  layout.norm_bias = layout.norm_weight + weight_bytes;
  layout.bytes = layout.sums + sum_bytes;
  return layout;
}

/// Tiles are no higher than is needed for equal shares. Every multiprocessor gets a block: one that was left free would
/// take two of the next kernel's, which would then end late.
Config share_out(std::string_view name, const Problem& problem, const DeviceInfo& device) {
  const int room = std::min(device.multiprocessors, problem.max_blocks), rows = ceil_div(problem.n, room);
  const int tiles = ceil_div(rows, kTileRows / problem.projections()), height = ceil_div(rows, tiles);
  Config config{
      .kernel = name,
      .tile_n = height * problem.projections(),
      .stages = static_cast<int>(std::min<std::int64_t>(kMaxStages, std::int64_t{tiles} * Steps(problem).stages)),
      .blocks = std::min(ceil_div(problem.n, height), room)};
  config.stages = lay_out(problem, config, nullptr).stages;
  return config;
}

/// A chain of these beats one of quantisers and `skinny` while the tokens take a block little time and little of its
/// ring.
bool wins_in_a_chain(const Problem& problem) {
  const bool quantized = problem.a.format().quantized();
  const int values = static_cast<int>(std::bit_ceil(static_cast<unsigned>(problem.m))) * problem.k;
  return problem.chained &&
         (problem.m <= (quantized ? 2 : 4) || (quantized ? problem.m <= 4 && values <= 8192 : values <= 16384));
}

/// On the scale of the other Hopper kernels' estimates. In a chain, the kernel before hides all but the reading. Alone
/// it starts about a microsecond later than `skinny`, since it has more cold code to get through. With 16-bit tokens
/// `skinny` must widen the weights too, and loses that lead.
double estimate_microseconds(const Problem& problem) {
  constexpr double kMemoryBytesPerUs = 3.2e6, kValuesPerUs = 16384, kAloneSlowdown = 1.1;
  const double start = problem.a.format().quantized() ? 4 : 3;
  const double reading = 1.0 * problem.n * problem.projections() * problem.k / kMemoryBytesPerUs;
  return wins_in_a_chain(problem) ? reading : start + kAloneSlowdown * reading + problem.m * problem.k / kValuesPerUs;
}

TokenJob describe_tokens(const Problem& problem, const Cast* cast) {
  TokenJob job{};
  job.source = Elements::of(cast ? cast->x : problem.a);
  job.scales = Scales::of(problem.scale_a);
  if (!cast) return job;
  job.norm = cast->norm;
  job.eps = cast->eps;
  job.norm_weight = Elements::of(cast->norm_weight).data;
  job.norm_bias = Elements::of(cast->norm_bias).data;
  job.quantizes = cast->out.format().quantized();
  if (cast->computes_scale)
    job.scaling = problem.scale_a.varies_along_k()                    ? TokenScaling::group
                  : cast->scaling == Scaling::tensor && problem.m > 1 ? TokenScaling::tensor
                                                                      : TokenScaling::row;
  return job;
}

/// The amounts are a block's. At an H100's rate of memory, a block gets 16 KB in 0.7 microseconds.
void describe_pace(Job& job, const Problem& problem) {
  constexpr int kBytesInL2 = 80 * 1024, kBytesPerNs = 32;
  // The next kernel starts with so much left to ask for. Earlier, it would have filled its ring before the gap.
  constexpr int kBytesLeft = 96 * 1024;
  // With more in flight, some multiprocessors get a larger share of memory's rate, and the others end late.
  constexpr int kBytesInFlight = 52 * 1024, kLongShare = 256 * 1024;
  const int bytes = job.shared.stage_bytes;
  const int stages = (job.tiles_in_block + (job.longer_blocks > 0)) * Steps(problem).stages;
  const auto stages_in = [&](float share) { return static_cast<int>(share * static_cast<float>(stages)); };
  job.stages_in_flight = std::min(job.shared.stages, stages > kLongShare / bytes ? kBytesInFlight / bytes : kMaxStages);
  job.prefetch_stages = problem.prefetch < 0 ? kBytesInL2 / bytes : stages_in(problem.prefetch);
  job.pause_ns = bytes / kBytesPerNs;
  // Under a limit on the SMs, the next kernel would settle on those that were left free.
  job.release_stage = problem.overlap < 0 || problem.limits_blocks() ? -1
                      : problem.overlap > 0                          ? stages_in(problem.overlap)
                                                                     : std::max(0, stages - kBytesLeft / bytes);
}

Job describe_job(const Problem& problem, const Config& config, const Cast* cast) {
  const Steps steps(problem);
  Job job{};
  job.m = problem.m, job.n = problem.n, job.k = problem.k;
  job.token_shift = std::bit_width(static_cast<unsigned>(problem.m - 1));
  job.steps = steps.count, job.steps_in_stage = steps.in_stage;
  job.tile_rows = tile_rows(problem, config), job.tiles_in_block = all_tiles(problem, config) / config.blocks;
  job.longer_blocks = all_tiles(problem, config) % config.blocks;
  job.constant_weights = problem.constant_b;
  job.weight_scales_vary = weight_scales_vary(problem), job.token_scales_vary = problem.scale_a.varies_along_k();
  job.sums_integers = problem.a.dtype == DType::int8 && !problem.scales_vary_along_k();
  job.exact = problem.accumulate == Accumulate::exact;
  job.shared = lay_out(problem, config, cast);
  describe_pace(job, problem);
  job.tokens = describe_tokens(problem, cast);
  for (int side = 0; side < problem.projections(); ++side) {
    const auto& [b, scale, bias] = problem.weights[side];
    const auto words = [&](int elements) { return static_cast<int>(b.format().bytes_of(elements) / 4); };
    const std::int64_t pitch = b.format().bytes_of(problem.n > 1 ? b.row_stride : round_up(problem.k, kGroup));
    job.weights[side] = cuda::tensor_map(b.data, 4, {words(problem.k), problem.n, 1}, {pitch, pitch},
                                         {words(steps.in_stage * kGroup), job.tile_rows, 1}, false);
    job.weight_scales[side] = Scales::of(scale);
    job.biases[side] = Elements::of(bias);
  }
  job.addend = Elements::of(problem.addend), job.out = Elements::of(problem.out);
  job.out_scale = Scales::of(problem.out_scale);
  job.activation = problem.activation;
  return job;
}

class StreamKernel final : public Kernel {
 public:
  StreamKernel() : Kernel("stream") {}

  bool runs_on(const DeviceInfo& device) const override { return device.is_hopper(); }

  const char* why_not(const Problem& problem) const override {
    constexpr int kMostRows = 1 << 24;  // so that a block's count of stages is an int
    const Matrix& b = problem.weights[0].b;
    if ((b.dtype != DType::e4m3 && b.dtype != DType::int8) ||
        (problem.a.dtype != b.dtype && problem.a.format().bits != 16))
      return "is for e4m3 and int8 weights, with tokens of that type or of 16 bits";
    if (problem.batch.rank > 0 || problem.bounded()) return "takes no batch and no offsets";
    if (problem.m > kMaxTokens || std::int64_t{problem.m} * problem.k * kTokenBytes > kMostTokenBytes)
      return "cannot hold so many tokens";
    if (problem.k == 0 || b.format().bytes_of(problem.k) % 4 != 0) return "needs rows of whole words";
    if (problem.n > kMostRows || !hopper::within_tma_limits(b, problem.batch) ||
        !hopper::within_tma_limits(problem.weights[1].b, problem.batch))
      return "cannot address tensors this large";
    if (problem.gated() && problem.weights[1].scale.varies_along_k() != weight_scales_vary(problem))
      return "needs a gate and an up projection with one kind of scale";
    if (problem.amax.present || problem.stops_before_bias()) return "has no amax and no output before the bias";
    if (problem.batch_invariant) return "is not batch-invariant, since large batches need another kernel";
    return nullptr;
  }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    found.push_back({share_out(name(), problem, device), estimate_microseconds(problem)});
  }

  bool accepts(const Problem& problem, const DeviceInfo&, const Config& config) const override {
    if (config.tile_n < problem.projections() || config.tile_n > kTileRows ||
        config.tile_n % problem.projections() != 0 || config.blocks < 1 || config.blocks > problem.max_blocks ||
        config.stages < 1 || config.stages > kMaxStages)
      return false;
    return config.blocks <= all_tiles(problem, config) && config.splits == 1 && config.share == Share::nothing;
  }

  bool writes_group_scales(const Problem&, const Config&) const override { return false; }

  bool absorbs(const Cast& cast, const Problem& problem, const Config& config) const override {
    const auto contiguous = [&](const Matrix& row) {
      return !row.present || (row.col_stride == 1 && row.dtype == cast.x.dtype);
    };
    const bool takes_scales = cast.computes_scale ? !cast.power_of_two && cast.amax_limit == INFINITY &&
                                                        (cast.scaling != Scaling::block || cast.m == 1)
                                                  : !cast.scale.varies_along_k();
    return takes_scales && cast.batch.rank == 0 && cast.x.format().bits == 16 && cast.k % 8 == 0 &&
           contiguous(cast.x) && contiguous(cast.norm_weight) && contiguous(cast.norm_bias) && !cast.residual.present &&
           lay_out(problem, config, &cast).stages >= std::min(config.stages, kFewestStages);
  }

  void launch(const Problem& problem, const Config& config, const Context& context) const override {
    const DType held = problem.a.dtype == DType::bf16 ? DType::bf16 : DType::fp16, weight = problem.weights[0].b.dtype;
    const void* function = function_for(held, weight, problem.scales_vary_along_k());
    allowed_[held == DType::bf16][weight == DType::int8][problem.scales_vary_along_k()].allow(function, problem.device);
    const Job job = describe_job(problem, config, context.absorbed);
    cuda::launch_kernel(function,
                        {.blocks = dim3(config.blocks),
                         .threads = kThreads,
                         .shared_bytes = job.shared.bytes,
                         .may_start_early = problem.overlap >= 0},
                        &job, context);
  }

 private:
  mutable cuda::SharedMemoryLimit allowed_[2][2][2];
};

}  // namespace

void add_kernel(KernelTable& table) { table.push_back(std::make_unique<StreamKernel>()); }

}  // namespace gemm8::detail::stream
