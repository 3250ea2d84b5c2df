// A row of the kernel table, and what else the planner needs from a back end.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/problem.h"
#include "plan/inspect.h"

namespace gemm8::detail {

/// All that planning knows about a device, so that a test can plan for one that is not there.
struct DeviceInfo {
  Device device = Device::cpu();
  std::string name;
  int compute_capability = 0;  // 90 for Hopper
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that a block may have
  /// Whether cuBLASLt is there, and has an algorithm for a problem as it stands.
  bool (*cublaslt_offers)(const Problem&) = [](const Problem&) { return false; };

  bool is_hopper() const { return compute_capability == 90; }
  /// Whether it converts and multiplies FP8 in hardware.
  bool has_fp8() const { return compute_capability >= 89; }
};

struct Context {
  const DeviceInfo& device;
  Stream stream;
  void* scratch;                   // this step's part of the workspace
  const Cast* absorbed = nullptr;  // see `Kernel::absorbs`
  // In a mixture of experts. If set, the sort leaves the work list for tiles of so many rows in the scratch memory, and
  // a product finds it there.
  int listed_rows = 0;
};

/// What a kernel reads in place and at full speed. A plan repacks the rest into its workspace first.
struct Layouts {
  int row_alignment = 16;      // bytes, for operands with K contiguous; 0 takes any strides and addresses
  int row_major_strip = 0;     // if set, it also reads weights that lie as [K, N], in whole strips of so many columns
  bool strided_addend = true;  // false if the addend needs N contiguous
  // For FP8 tokens under `Accumulate::exact`: whether it needs a 16-bit copy, or ends sooner than one is worth.
  bool needs_widened_tokens = false, beats_widening = false;
  bool lacks_fp8_product = false;  // for these weights, so that FP8 tokens need that copy in every mode
  bool aligned_groups = false;     // whether `GroupScales` need N contiguous, with each group's run on 16 bytes
  bool as_given = false;           // never repack its operands
};

/// One way to compute products. The problems that it sees are folded, not empty, and, except in `reads`,
/// repacked as it asked.
class Kernel {
 public:
  explicit Kernel(std::string name) : name_(std::move(name)) {}
  virtual ~Kernel() = default;

  const std::string& name() const { return name_; }

  virtual bool runs_on(const DeviceInfo& device) const = 0;
  virtual Layouts reads(const Problem&) const { return {}; }
  /// Null if it can compute the problem.
  virtual const char* why_not(const Problem&) const { return nullptr; }
  /// Adds the configurations worth considering, with their estimated times.
  virtual void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const = 0;
  /// Whether a configuration from elsewhere is safe to launch.
  virtual bool accepts(const Problem&, const DeviceInfo&, const Config& config) const {
    return config == Config{.kernel = name_};
  }
  /// If not, the kernel gets an fp32 output in the workspace, which a second launch quantises.
  virtual bool writes_group_scales(const Problem&, const Config&) const { return true; }
  /// Whether it can do the cast that makes the problem's tokens itself. That cast then has no launch, its outputs are
  /// never written, and `launch` finds it in the context.
  virtual bool absorbs(const Cast&, const Problem&, const Config&) const { return false; }
  /// The height of its tiles, if a bounded product's work list is all that it keeps in the scratch memory.
  virtual int listed_rows() const { return 0; }
  /// Kernels that give the same answer here also give the same bits, unless they split K.
  virtual std::string arithmetic() const { return name_; }
  /// Lines for `explain`, if it takes more than its one launch.
  virtual std::string other_launches(const Problem&, const DeviceInfo&, const Config&) const { return ""; }
  /// The most that any of its plans needs, for so many tokens or fewer.
  virtual std::size_t scratch_bytes(const Problem&) const { return 0; }
  virtual std::size_t scratch_bytes_of_plan(const Problem& problem, const Config&) const {
    return scratch_bytes(problem);
  }
  virtual void launch(const Problem& problem, const Config& config, const Context& context) const = 0;

 private:
  std::string name_;
};

using KernelTable = std::vector<std::unique_ptr<const Kernel>>;

/// Every kernel in this build.
GEMM8_API const KernelTable& kernel_table();

}  // namespace gemm8::detail
