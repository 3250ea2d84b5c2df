// `Backend::cublaslt`: one FP8 call with nothing of gemm8's around it, as a second opinion and the benchmarks' peer.
#include "core/text.h"
#include "cuda/cublaslt/call.h"

namespace gemm8::detail::cublaslt {
namespace {

class Peer final : public Kernel {
 public:
  Peer() : Kernel("cublaslt") {}

  bool runs_on(const DeviceInfo& device) const override { return device.has_fp8(); }

  const char* why_not(const Problem& problem) const override {
    const DType a = problem.a.dtype, b = problem.weights[0].b.dtype;
    if (!is_fp8(a) || !is_fp8(b) || (a == DType::e5m2 && b == DType::e5m2))
      return "takes two FP8 operands, at most one of them e5m2";
    if (problem.accumulate == Accumulate::exact) return "has no exact accumulation";
    if (problem.k == 0 || problem.k % 16 != 0 || problem.n % 16 != 0) return "needs K and N in multiples of 16";
    return why_not_in_one_call(problem);
  }

  /// A copy would not be cuBLASLt's own time, so `why_not` refuses what it cannot read.
  Layouts reads(const Problem&) const override { return {.as_given = true}; }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    if (!device.is_hopper() && scale_mode(problem) != kOneScale)
      refuse("cuBLASLt is offered with row and block scales on Hopper alone. Use the default backend.");
    const auto count = static_cast<int>(algorithms(problem).size());
    if (count == 0) refuse("cuBLASLt has no algorithm for this product. Use the default backend.");
    for (int index = 0; index < count; ++index) found.push_back({{.kernel = name(), .algorithm = index}, 1.0 + index});
  }

  bool accepts(const Problem& problem, const DeviceInfo&, const Config& config) const override {
    return config.algorithm >= 0 && config.algorithm < std::ssize(algorithms(problem));
  }

  std::size_t scratch_bytes(const Problem&) const override { return kScratchBytes; }

  void launch(const Problem& problem, const Config& config, const Context& context) const override {
    if (!has_aligned_terms(problem))
      refuse("cuBLASLt needs out, the bias and the scales to start on 16 bytes. Use the default backend.");
    multiply(problem, algorithms(problem).at(config.algorithm), context);
  }
};

}  // namespace

void add_peer(KernelTable& table) { table.push_back(std::make_unique<Peer>()); }

}  // namespace gemm8::detail::cublaslt
