// The default backend's ways through cuBLASLt, where gemm8 has no kernel as fast: for fp32, and for many tokens off
// Hopper. cuBLASLt leaves unscaled sums in the workspace and gemm8 finishes them, so any output rounds only once.
#include "cuda/cublaslt/call.h"
#include "cuda/portable/finish_pass.h"
#include "cuda/portable/rates.h"
#include "plan/backends.h"
#include "plan/repack.h"

namespace gemm8::detail::cublaslt {
namespace {

enum class Operands : std::uint8_t {
  fp32,
  stored,   // FP8, int8 or 16 bits, as they lie
  widened,  // exact 16-bit copies of those that have 8
};

/// A route's parts of the workspace.
class Scratch {
 public:
  Scratch(Problem problem, Operands operands) {
    layout_.reserve(kScratchBytes);
    const DType wide = problem.a.dtype == DType::bf16 ? DType::bf16 : DType::fp16;
    const auto widen = [&](Matrix& operand, int rows) {
      if (operands == Operands::widened && operand.dtype != wide)
        widenings_.emplace_back(problem, operand, wide, rows, problem.k, layout_, "");
    };
    widen(problem.a, problem.m);
    Matrix for_each_entry;
    std::fill_n(for_each_entry.batch_strides, problem.batch.rank, 1);
    for (int side = 0; side < problem.projections(); ++side) {
      widen(problem.weights[side].b, problem.n);
      sums_[side] = Temporary::packed(for_each_entry, problem.a.dtype == DType::int8 ? DType::int32 : DType::fp32,
                                      problem.batch, problem.m, problem.n, layout_);
    }
  }

  std::size_t bytes() const { return layout_.bytes(); }

  /// Points the problem at the widened operands, and returns the work that fills them.
  std::vector<Copy> widen(Problem& problem, void* start) const {
    std::vector<Copy> copies;
    copies.reserve(widenings_.size());
    for (const Repack& widening : widenings_) copies.push_back(widening.apply(problem, start));
    return copies;
  }

  /// One projection's sums, with no scale and no bias.
  Problem bare(const Problem& problem, int side, void* start) const {
    Problem bare;
    bare.device = problem.device, bare.batch = problem.batch, bare.accumulate = problem.accumulate;
    bare.m = problem.m, bare.n = problem.n, bare.k = problem.k;
    bare.a = problem.a, bare.weights[0].b = problem.weights[side].b, bare.out = sums_[side].in(start);
    return bare;
  }

 private:
  WorkspaceLayout layout_;
  std::vector<Repack> widenings_;
  Temporary sums_[2];
};

/// Whether cuBLASLt can write the output itself. Off Hopper it has only one scale for each operand.
bool needs_no_pass(const Problem& problem, const DeviceInfo& device) {
  return problem.a.dtype != DType::int8 && problem.a.dtype == problem.weights[0].b.dtype &&
         !why_not_in_one_call(problem) && scale_mode(problem) == kOneScale && has_aligned_terms(problem) &&
         device.cublaslt_offers(problem);
}

class Route final : public Kernel {
 public:
  Route(const char* name, Operands operands) : Kernel(name), operands_(operands) {}

  bool runs_on(const DeviceInfo& device) const override {
    return device.device.is_cuda() && (operands_ == Operands::fp32 || !device.is_hopper());
  }

  Layouts reads(const Problem& problem) const override {
    const bool either_way = format_of(problem.weights[0].b.dtype).bits >= 16 && !problem.gated() && !why_not(problem);
    return {.row_major_strip = either_way ? 1 : 0};
  }

  const char* why_not(const Problem& problem) const override {
    const DType a = problem.a.dtype, b = problem.weights[0].b.dtype;
    const bool alike = a == b || (is_fp8(a) && is_fp8(b));
    const bool takes_types = operands_ == Operands::fp32     ? a == DType::fp32
                             : operands_ == Operands::stored ? alike && a != DType::fp32
                                                             : format_of(b).bits == 8 && a != DType::int8;
    if (!takes_types) return "is for other types";
    if (problem.backend == Backend::native) return "is not gemm8's own";
    if (problem.k == 0 || problem.bounded() || problem.batch.rank > 1) return "takes one batch axis, and no offsets";
    // For int8, its heuristic offers algorithms that drop the end of any other K.
    if (operands_ == Operands::stored && size_of(a) == 1 && (problem.k % 16 != 0 || problem.n % 4 != 0))
      return "needs K in multiples of 16, and N of 4";
    if (problem.scales_vary_along_k()) return "takes no scales that vary along K";
    if (problem.accumulate == Accumulate::exact && a != DType::fp32 && a != DType::int8)
      return "is less accurate than asked";
    if (problem.batch_invariant || problem.limits_blocks()) return "is not batch-invariant, and leaves no SM free";
    return nullptr;
  }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    if (const Config config{.kernel = name()}; accepts(problem, device, config))
      found.push_back({config, estimate_microseconds(problem, device)});
  }

  bool accepts(const Problem& given, const DeviceInfo& device, const Config& config) const override {
    if (config != Config{.kernel = name()}) return false;
    if (operands_ == Operands::stored && is_fp8(given.a.dtype) && !device.has_fp8()) return false;
    const Scratch scratch(given, operands_);
    Problem problem = given;
    scratch.widen(problem, nullptr);
    for (int side = 0; side < problem.projections(); ++side) {
      const Problem bare = scratch.bare(problem, side, nullptr);
      if (why_not_in_one_call(bare) || !device.cublaslt_offers(bare)) return false;
    }
    return true;
  }

  bool writes_group_scales(const Problem&, const Config&) const override { return false; }

  std::string other_launches(const Problem& problem, const DeviceInfo& device, const Config&) const override {
    return std::string(operands_ == Operands::widened ? "after copies that widen its 8-bit operands\n" : "") +
           (skips_pass(problem, device) ? "" : "finish its sums in a pass\n");
  }

  std::size_t scratch_bytes(const Problem& problem) const override {
    return why_not(problem) ? 0 : Scratch(problem, operands_).bytes();
  }

  void launch(const Problem& given, const Config&, const Context& context) const override {
    if (skips_pass(given, context.device)) return multiply(given, algorithms(given).front(), context);
    const Scratch scratch(given, operands_);
    Problem problem = given;
    if (const std::vector<Copy> copies = scratch.widen(problem, context.scratch); !copies.empty())
      cuda::launch(copies, context);
    portable::StoredSums sums;
    for (int side = 0; side < problem.projections(); ++side) {
      const Problem bare = scratch.bare(problem, side, context.scratch);
      multiply(bare, algorithms(bare).front(), context);
      sums.sides[side] = bare.out;
    }
    portable::launch_finish_pass(problem, sums, context);
  }

 private:
  bool skips_pass(const Problem& problem, const DeviceInfo& device) const {
    return operands_ != Operands::widened && needs_no_pass(problem, device);
  }

  double estimate_microseconds(const Problem& problem, const DeviceInfo& device) const {
    constexpr double kLaunch = 3, kReadingCost = 1.2, kWrittenAndReadCost = 5;  // L2 holds much of the sums
    const portable::Rates rates = portable::rates_of(device);
    const double outputs = 1.0 * problem.batch.count * problem.m * problem.n * problem.projections();
    const double weights = portable::weight_bytes(problem);
    const bool widened = operands_ == Operands::widened, narrow = !widened && size_of(problem.a.dtype) == 1;
    const double rate =
        device.multiprocessors *
        (operands_ == Operands::fp32 ? rates.fp32_products : rates.products * rates.library_speedup * (narrow ? 2 : 1));
    const double copies = widened ? kLaunch + 3.3 * weights / rates.memory_bytes : 0;
    const double pass = skips_pass(problem, device) ? 0 : kLaunch + kWrittenAndReadCost * outputs / rates.memory_bytes;
    return kLaunch * problem.projections() + copies + pass +
           std::max(kReadingCost * weights / rates.memory_bytes, outputs * problem.k / rate);
  }

  Operands operands_;
};

}  // namespace

bool offers(const Problem& problem) {
  try {
    return !algorithms(problem).empty();
  } catch (const Error&) {  // it is not installed
    return false;
  }
}

void add_routes(KernelTable& table) {
  table.push_back(std::make_unique<Route>("via_cublaslt_fp32", Operands::fp32));
  table.push_back(std::make_unique<Route>("via_cublaslt", Operands::stored));
  table.push_back(std::make_unique<Route>("via_cublaslt_widened", Operands::widened));
}

}  // namespace gemm8::detail::cublaslt
