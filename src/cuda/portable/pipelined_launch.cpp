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
    constexpr double kStart = 4.5, kPerTile = 0.5, kCopyStart = 2.5, kReadingCost = 1.3;
    constexpr double kL2BytesPerUs = 35e3;  // for one block
    const Rates rates = rates_of(device);
    const DType tokens = tokens_read(problem, device);
    const double entries = problem.segmented() ? std::min(problem.batch.count, problem.m) : problem.batch.count;
    const double rows = std::max(problem.usual_rows(), 1.0);
    const double tiles =
        entries * std::ceil(rows / shape_.tokens) * ceil_div(problem.n, shape_.weight_rows / problem.projections());
    const double waves = std::ceil(tiles / std::min(device.multiprocessors, problem.max_blocks));
    const double bytes = shape_.weight_rows * problem.weights[0].b.format().bits / 8.0 +
                         std::min<double>(rows, shape_.tokens) * size_of(tokens);
    const double products = (shape_.tokens + 24.0) * shape_.weight_rows / (tokens == DType::int8 ? 2 : 1);
    const double tile =
        kPerTile + problem.usual_k() * (std::max(bytes / kL2BytesPerUs, products / rates.products) +
                                        0.3 * std::min(bytes / kL2BytesPerUs, products / rates.products));
    const double copy = tokens == problem.a.dtype ? 0 : kCopyStart + 3.0 * problem.m * problem.k / rates.memory_bytes;
    // Where memory bounds several shapes, the one with the least other work wins.
    const double time =
        kStart + copy +
        std::max(waves * tile, kReadingCost * weight_bytes(problem) / rates.memory_bytes + 0.2 * waves * tile);

    // A deep ring serves a block that is alone on its multiprocessor. With more tiles, two blocks hide each other's
    // start.
    const int stage_bytes = lay_out(shape_, problem, tokens).bytes;
    const int alone = stages_within(device.shared_bytes, stage_bytes), paired = alone / 2;
    const int stages = waves > 1 && shape_.tokens <= kFewTokens && paired >= 3 ? paired : alone;
    const int needed = ceil_div(problem.k, shape_.stage_k()) + 1;
    if (alone >= 2) found.push_back({{.kernel = name(), .stages = std::min({stages, needed, kMostStages})}, time});
  }

  bool accepts(const Problem& problem, const DeviceInfo& device, const Config& config) const override {
    const int most = stages_within(device.shared_bytes, lay_out(shape_, problem, tokens_read(problem, device)).bytes);
    return config == Config{.kernel = name(), .stages = config.stages} && config.stages >= 2 &&
           config.stages <= std::min(most, kMostStages);
  }

  bool writes_group_scales(const Problem&, const Config&) const override { return false; }
  std::string arithmetic() const override { return text("pipelined ", shape_.warps_k); }

  std::string other_launches(const Problem& problem, const DeviceInfo& device) const override {
    return tokens_read(problem, device) == problem.a.dtype ? "" : "after a copy that widens a to fp16\n";
  }

  std::size_t scratch_bytes(const Problem& problem) const override {
    WorkspaceLayout scratch;
    scratch.reserve(cuda::list_bytes(problem, shape_.tokens));
    if (problem.a.dtype == DType::e4m3 && shape_.tokens > kFewTokens) widening(problem, scratch);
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
    const PipelinedJob job{Tiling::of(problem, shape_.tokens, shape_.weight_rows, context),
                           lay_out(shape_, problem, problem.a.dtype), config.stages};
    const int sums_bytes = 4 * shape_.warps_k * shape_.tokens * shape_.sums_pitch();
    const int bytes = static_cast<int>(sizeof(Header)) + std::max(job.stages * job.layout.bytes, sums_bytes);
    cuda::launch_kernel(function_, job.tiling.grid(kConsumers + kLoaders, bytes), &job, context);
  }

 private:
  static constexpr int kFewTokens = 16;

  static int stages_within(int shared_bytes, int stage_bytes) {
    return (shared_bytes - static_cast<int>(sizeof(Header))) / stage_bytes;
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
