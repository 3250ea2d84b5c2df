// What the `pipelined` kernels take, how long they take, and their launch.
#include "core/text.h"
#include "cuda/portable/pipelined.h"
#include "cuda/portable/rates.h"
#include "plan/backends.h"
#include "plan/repack.h"

namespace gemm8::detail::portable {
namespace {

StageLayout lay_out(const Shape& shape, const Problem& problem, DType tokens) {
  const GroupScales& groups = problem.groups[0];
  StageLayout layout{};
  layout.runs = problem.has_four_bits() ? std::max(shape.stage_k() >> groups.shift, 1) : 0;
  layout.tokens = shape.weight_rows * shape.weight_pitch(problem.weights[0].b.dtype);
  layout.scales = layout.tokens + shape.tokens * shape.stage_k() * size_of(tokens);
  layout.zeros =
      layout.scales + (problem.scales_vary_along_k() ? 4 * shape.warps_k * (shape.weight_rows + shape.tokens)
                                                     : layout.runs * shape.weight_rows * size_of(groups.scales.dtype));
  layout.bytes = round_up(layout.zeros + (groups.zeros.present ? layout.runs * shape.weight_rows : 0), kLineBytes);
  return layout;
}

/// A part of K has its sums as [batch entry][token][projection][column].
std::int64_t sums_pitch(const Problem& problem) { return round_up(std::int64_t{problem.n}, 4); }

std::size_t part_bytes(const Problem& problem) {
  return sizeof(float) * problem.batch.count * problem.m * problem.projections() * sums_pitch(problem);
}

StoredSums stored_sums(const Problem& problem, int parts, char* start) {
  Matrix side{.data = start, .row_stride = problem.projections() * sums_pitch(problem), .col_stride = 1};
  std::int64_t stride = problem.m * side.row_stride;
  for (int axis = 0; axis < problem.batch.rank; stride *= problem.batch.sizes[axis++])
    side.batch_strides[axis] = stride;
  StoredSums sums{{side, side}, parts, stride};
  sums.sides[1].data += sizeof(float) * sums_pitch(problem);
  return sums;
}

class PipelinedKernel final : public Kernel {
 public:
  explicit PipelinedKernel(int index)
      : Kernel(text("pipelined_", kShapes[index].tokens, 'x', kShapes[index].weight_rows)),
        shape_(kShapes[index]),
        function_(pipelined_function(index)) {}

  bool runs_on(const DeviceInfo& device) const override { return device.device.is_cuda() && !device.is_hopper(); }

  Layouts reads(const Problem& problem) const override {
    return {.lacks_fp8_product = problem.has_four_bits(), .aligned_groups = true};
  }

  const char* why_not(const Problem& problem) const override {
    const DType tokens = problem.a.dtype, weights = problem.weights[0].b.dtype;
    const bool narrow = weights == DType::e4m3 || weights == DType::int8;
    if (format_of(tokens).bits == 16 ? !narrow && !problem.has_four_bits() : !narrow || tokens != weights)
      return "is for e4m3, int8 and 4-bit weights, with tokens of that type or of 16 bits";
    return problem.k == 0 ? "needs a K above 0" : nullptr;
  }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    const int room = std::min(device.multiprocessors, problem.max_blocks);
    const int alone = stages_that_fit(problem, device), paired = alone / 2;
    for (int splits = 1; alone >= 2 && may_split(problem, splits); ++splits) {
      if (splits > 1 && tiles_of(problem) * splits > 2 * room) break;
      // A deep ring serves a block that is alone on its multiprocessor. With more tiles, two blocks hide each other's
      // start.
      const bool pairs = tiles_of(problem) * splits > room && shape_.tokens <= kFewTokens && paired >= 3;
      const int needed = ceil_div(ceil_div(problem.k, shape_.stage_k()), splits) + 1;
      found.push_back(
          {{.kernel = name(), .splits = splits, .stages = std::min({pairs ? paired : alone, needed, kMostStages})},
           estimate_microseconds(problem, device, splits)});
    }
  }

  bool accepts(const Problem& problem, const DeviceInfo& device, const Config& config) const override {
    return config == Config{.kernel = name(), .splits = config.splits, .stages = config.stages} &&
           may_split(problem, config.splits) && config.stages >= 2 &&
           config.stages <= std::min(stages_that_fit(problem, device), kMostStages);
  }

  bool writes_group_scales(const Problem&, const Config&) const override { return false; }
  std::string arithmetic() const override { return text("pipelined ", shape_.warps_k); }

  std::string other_launches(const Problem& problem, const DeviceInfo& device, const Config& config) const override {
    return text(tokens_read(problem, device) == problem.a.dtype ? "" : "after a copy that widens a to fp16\n",
                config.splits > 1 ? "finish its sums in a pass\n" : "");
  }

  std::size_t scratch_bytes(const Problem& problem) const override {
    const std::size_t of_blocks = sizeof(float) * kMostSplitBlocks * shape_.tokens * shape_.weight_rows;
    WorkspaceLayout scratch = before_sums(problem);
    if (!problem.bounded()) scratch.reserve(kMostParts * std::min(of_blocks / kMostParts, part_bytes(problem)));
    return scratch.bytes();
  }

  std::size_t scratch_bytes_of_plan(const Problem& problem, const Config& config) const override {
    WorkspaceLayout scratch = before_sums(problem);
    if (config.splits > 1) scratch.reserve(config.splits * part_bytes(problem));
    return scratch.bytes();
  }

  void launch(const Problem& given, const Config& config, const Context& context) const override {
    Problem problem = given;
    if (tokens_read(given, context.device) != given.a.dtype) {
      WorkspaceLayout scratch;
      scratch.reserve(cuda::list_bytes(given, shape_.tokens));
      const Copy copy = widening(given, scratch).apply(problem, context.scratch);
      cuda::launch(std::span(&copy, 1), context);
    }
    shared_memory_.allow(function_, problem.device);
    PipelinedJob job{Tiling::of(problem, shape_.tokens, shape_.weight_rows, context),
                     lay_out(shape_, problem, problem.a.dtype),
                     config.stages,
                     {}};
    if (config.splits > 1)
      job.split = stored_sums(problem, config.splits, static_cast<char*>(context.scratch) + before_sums(given).bytes());
    const int sums_bytes = 4 * shape_.warps_k * shape_.tokens * shape_.sums_pitch();
    const int bytes = static_cast<int>(sizeof(Header)) + std::max(job.stages * job.layout.bytes, sums_bytes);
    cuda::Grid grid = job.tiling.grid(kConsumers + kLoaders, bytes);
    grid.blocks.y = config.splits;
    cuda::launch_kernel(function_, grid, &job, context);
    if (config.splits > 1) launch_finish_pass(problem, job.split, context);
  }

 private:
  static constexpr int kFewTokens = 16;
  static constexpr int kMostSplitBlocks = 384;  // two for each multiprocessor of the largest GPU

  int stages_that_fit(const Problem& problem, const DeviceInfo& device) const {
    return (device.shared_bytes - static_cast<int>(sizeof(Header))) /
           lay_out(shape_, problem, tokens_read(problem, device)).bytes;
  }

  double tiles_of(const Problem& problem) const {
    const double entries = problem.segmented() ? std::min(problem.batch.count, problem.m) : problem.batch.count;
    return entries * std::ceil(std::max(problem.usual_rows(), 1.0) / shape_.tokens) *
           ceil_div(problem.n, shape_.weight_rows / problem.projections());
  }

  bool may_split(const Problem& problem, int splits) const {
    return splits == 1 ||
           (splits > 1 && splits <= std::min(kMostParts, problem.k / shape_.stage_k()) && !problem.bounded() &&
            tiles_of(problem) * splits <= std::min(kMostSplitBlocks, problem.max_blocks));
  }

  double estimate_microseconds(const Problem& problem, const DeviceInfo& device, int splits) const {
    constexpr double kStart = 4.5, kCopyStart = 2.5, kPassStart = 3.5, kReadingCost = 1.3;
    const double per_tile = shape_.tokens <= kFewTokens ? 1 : 4;  // two small blocks hide each other's start and end
    constexpr double kL2BytesPerUs = 45e3;                        // for one block
    const Rates rates = rates_of(device);
    const DType tokens = tokens_read(problem, device);
    const double waves = std::ceil(tiles_of(problem) * splits / std::min(device.multiprocessors, problem.max_blocks));
    const double bytes = shape_.weight_rows * problem.weights[0].b.format().bits / 8.0 +
                         std::clamp<double>(problem.usual_rows(), 1, shape_.tokens) * size_of(tokens);
    const double products = (shape_.tokens + 24.0) * shape_.weight_rows / (tokens == DType::int8 ? 2 : 1);
    const double loading = bytes / kL2BytesPerUs, multiplying = products / rates.products;
    const double k = 1.0 * shape_.stage_k() * ceil_div(ceil_div(problem.usual_k(), shape_.stage_k()), splits);
    const double work =
        waves * (per_tile + k * (std::max(loading, multiplying) + 0.3 * std::min(loading, multiplying)));
    const double copy = tokens == problem.a.dtype ? 0 : kCopyStart + 3.0 * problem.m * problem.k / rates.memory_bytes;
    const double pass =
        splits == 1 ? 0 : kPassStart + splits * static_cast<double>(part_bytes(problem)) / rates.memory_bytes;
    // Where memory bounds several shapes, the one with the least other work wins.
    return kStart + copy + pass +
           std::max(work, kReadingCost * weight_bytes(problem) / rates.memory_bytes + 0.2 * work);
  }

  /// The workspace has a bounded product's list, then widened tokens, and then the sums of a split K.
  WorkspaceLayout before_sums(const Problem& problem) const {
    WorkspaceLayout scratch;
    scratch.reserve(cuda::list_bytes(problem, shape_.tokens));
    if (problem.a.dtype == DType::e4m3 && shape_.tokens > kFewTokens) widening(problem, scratch);
    return scratch;
  }

  /// Before Ada no instruction converts FP8, and every block would spend six on each pair of tokens.
  DType tokens_read(const Problem& problem, const DeviceInfo& device) const {
    const bool in_registers = shape_.takes_fp8_tokens() && (device.has_fp8() || shape_.tokens <= kFewTokens);
    return problem.a.dtype == DType::e4m3 && !in_registers ? DType::fp16 : problem.a.dtype;
  }

  static Repack widening(Problem problem, WorkspaceLayout& scratch) {
    return {problem, problem.a, DType::fp16, problem.rows_of_a(), problem.k, scratch, ""};
  }

  Shape shape_;
  const void* function_;
  mutable cuda::SharedMemoryLimit shared_memory_;
};

}  // namespace

void add_pipelined_kernels(KernelTable& table) {
  for (int index = 0; index < std::ssize(kShapes); ++index) table.push_back(std::make_unique<PipelinedKernel>(index));
}

}  // namespace gemm8::detail::portable
