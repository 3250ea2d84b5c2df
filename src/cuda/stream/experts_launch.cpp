// Which mixtures `stream_experts` takes, how it shares them out, and its two launches.
#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/hopper/geometry.h"
#include "cuda/stream/experts_job.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

using namespace stream;

constexpr int kReleaseLead = 4;  // steps before its end at which a block lets the next kernel start
constexpr int kMostSums = 256;   // rows of a tile's sums in a block: 16 KB

/// One of the two launches.
struct Product {
  /// A hidden layer with group scales passes in fp32, since no block of the up kernel has a whole group.
  static Matrix hidden_of(const Mixture& mixture, void* scratch) {
    const Problem& up = *mixture.up;
    if (!up.out_group_scales.present) return up.out;
    return {.data = static_cast<char*>(scratch), .row_stride = up.n, .col_stride = 1, .present = true};
  }

  Product(const Mixture& mixture, bool mixes, void* scratch = nullptr)
      : mixture(mixture),
        problem(mixes ? *mixture.down : *mixture.up),
        cast(mixes ? mixture.hidden_cast : mixture.input_cast),
        mixes(mixes),
        source(mixes  ? hidden_of(mixture, scratch)
               : cast ? cast->x
                      : problem.a),
        out(mixes ? mixture.mixing->out : hidden_of(mixture, scratch)),
        choices(mixes ? mixture.sorting->top_k : 1),
        steps(ceil_div(problem.k, kGroup)),
        run_bytes(source.dtype == DType::fp32 ? 32 : 16) {}

  std::int64_t token_bytes() const { return std::int64_t{choices} * steps * (kGroup / 8) * run_bytes; }
  std::int64_t sums_offset() const {
    return std::int64_t{sizeof(ExpertsHeader)} + token_bytes() + std::int64_t{4} * choices * steps;
  }

  bool is_possible() const {
    constexpr int kMostRows = 1 << 24;
    const DType weight = problem.weights[0].b.dtype;
    const bool takes_cast =
        !cast || !cast->computes_scale || cast->scaling == Scaling::row || cast->scaling == Scaling::group;
    return (weight == DType::e4m3 || weight == DType::int8) &&
           (problem.a.dtype == weight || problem.a.format().bits == 16) && takes_cast && source.col_stride == 1 &&
           problem.k > 0 && problem.k % 16 == 0 && problem.n > 0 && problem.n <= kMostRows &&
           !problem.weights_are_row_major() &&
           sums_offset() + std::int64_t{4} * kMostSums * kTileRows <= hopper::kSharedBytesLimit;
  }

  TokenJob tokens() const {
    TokenJob job{};
    job.source = Elements::of(source);
    job.scales = Scales::of(problem.scale_a);
    job.quantizes = source.dtype != problem.a.dtype;
    if (cast && cast->computes_scale)
      job.scaling = cast->scaling == Scaling::group ? TokenScaling::group : TokenScaling::row;
    if (mixes && mixture.up->out_group_scales.present) job.scaling = TokenScaling::group;
    return job;
  }

  /// For one token, a block on each multiprocessor leaves room for the next kernel's. With more to read, it pays more
  /// that a second block loads while the first quantises or finishes. Many choices also take two to share evenly.
  void share_out(ExpertsJob& job, const DeviceInfo& device) const {
    const int sharers = mixture.sorting->m * mixture.sorting->top_k / choices;
    int room = device.multiprocessors * (mixture.sorting->m > 1 ? 2 : 1);
    if (8 * (room / sharers * sharers) < 7 * room) room *= 2;
    job.tiles_in_block = std::min(ceil_div(job.tiles, std::max(room / sharers, 1)), kMostSums / choices);
    const int tasks = job.tiles_in_block * choices;
    int least = INT32_MAX;
    for (int shift = 0; 1 << shift <= kWarps && tasks << shift <= kMostSums; ++shift) {
      const int parts = 1 << shift, each = ceil_div(steps, parts), time = ceil_div(tasks * parts, kWarps) * each;
      if ((parts - 1) * each < steps && time < least) least = time, job.part_shift = shift, job.steps_in_part = each;
    }
  }

  ExpertsJob job(const DeviceInfo& device) const {
    ExpertsJob job{};
    job.ids = Elements::of(mixture.sorting->expert_ids);
    job.experts = mixture.sorting->experts, job.top_k = mixture.sorting->top_k;
    job.n = problem.n, job.k = problem.k, job.steps = steps;
    job.tile_columns = kTileRows / problem.projections(), job.tiles = ceil_div(problem.n, job.tile_columns);
    share_out(job, device);
    job.release_lead = kReleaseLead;
    job.tokens = tokens();
    job.run_bytes = run_bytes;
    job.token_scales = static_cast<int>(sizeof(ExpertsHeader) + token_bytes());
    job.sums = static_cast<int>(sums_offset());
    for (int half = 0; half < 2; ++half) {
      const auto& [b, scale, bias] = problem.weights[problem.gated() ? half : 0];
      job.halves[half] = {.weights = Elements::of(b),
                          .bias = Elements::of(bias),
                          .scales = Scales::of(scale),
                          .weights_pitch = b.batch_strides[0],
                          .bias_pitch = bias.batch_strides[0] * size_of(bias.dtype),
                          .scales_stride = scale.batch_strides[0],
                          .first_row = problem.gated() ? 0 : half * kTileRows / 2};
    }
    job.out = Elements::of(out);
    job.addend = Elements::of(mixture.mixing->addend), job.expert_weights = Elements::of(mixture.mixing->weights);
    job.out_scale = Scales::of(problem.out_scale);
    job.activation = problem.activation;
    return job;
  }

  void launch(const Context& context) const {
    static SharedMemoryLimit allowed[2][2][2];
    const DType held = problem.a.dtype == DType::bf16 ? DType::bf16 : DType::fp16, weight = problem.weights[0].b.dtype;
    const void* function = experts_function_for(held, weight, mixes);
    allowed[held == DType::bf16][weight == DType::int8][mixes].allow(function, problem.device);
    const ExpertsJob parameters = job(context.device);
    const int sums = parameters.tiles_in_block * choices << parameters.part_shift;
    launch_kernel(function,
                  {.blocks = dim3(ceil_div(parameters.tiles, parameters.tiles_in_block), parameters.top_k / choices,
                                  mixture.sorting->m),
                   .threads = kConsumers,
                   .shared_bytes = parameters.sums + 4 * kTileRows * sums},
                  &parameters, context);
  }

  const Mixture& mixture;
  const Problem& problem;
  const Cast* cast;
  bool mixes;
  Matrix source, out;
  int choices;  // of a block
  int steps, run_bytes;
};

}  // namespace

bool can_stream(const Mixture& mixture, const DeviceInfo& device) {
  constexpr int kMostTokens = 256;
  const Sorting& sorting = *mixture.sorting;
  return device.is_hopper() && sorting.m > 0 && sorting.m <= kMostTokens && sorting.top_k > 0 &&
         sorting.top_k <= kMostChoices && !mixture.up->batch_invariant && !mixture.up->limits_blocks() &&
         Product(mixture, false).is_possible() && Product(mixture, true).is_possible();
}

bool gains_by_streaming(const Mixture& mixture) {
  const Sorting& sorting = *mixture.sorting;
  return sorting.m == 1 || 2 * sorting.m * sorting.top_k <= sorting.experts;
}

std::size_t scratch_bytes(const Mixture& mixture) {
  const Problem& up = *mixture.up;
  return up.out_group_scales.present ? sizeof(float) * up.m * up.n : 0;
}

void launch(const Mixture& mixture, const Context& context) {
  for (const bool mixes : {false, true}) Product(mixture, mixes, context.scratch).launch(context);
}

}  // namespace gemm8::detail::cuda
