// One plan for operations that run in turn. Its workspace starts with the tensors that pass between them. The rest is
// scratch memory, which they share: no kernel writes before the one ahead of it has finished.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "core/norm.h"
#include "core/routing.h"
#include "gemm8/plan.h"

namespace gemm8::detail {

struct DeviceInfo;

struct Step {
  template <class Operation>
  explicit Step(const Operation& operation, const char* a = nullptr, const char* b = nullptr)
      : operation(operation), a(a), b(b) {}

  std::variant<Quantize, Normalize, Matmul, SortByExpert, SumExperts> operation;
  const char *a, *b;  // for a product's errors: what the caller knows its operands as
};

Plan plan(const Normalize& normalization);
void validate(const Normalize& normalization);

/// A cast that a product follows must make that product's tokens, and nothing that a later step reads.
Plan in_sequence(std::vector<Plan> plans, std::size_t temporaries_bytes);

/// A *region* is the memory of one tensor, or the workspace. This is an address that stands for the start of one, and
/// is aligned as `actual` is. Whatever is worked out from it still tells the region and the offset.
void* stand_in(int region, const void* actual);
constexpr int kWorkspaceRegion = 0;

/// Such a plan with its steps, each checked against it and described once for any number of runs.
class Sequence {
 public:
  /// The steps' addresses come from `stand_in`.
  Sequence(Plan plan, std::span<const Step> steps, std::size_t temporaries_bytes);

  const Plan& plan() const { return plan_; }
  /// Takes where each region really starts. Those addresses are the caller's to check.
  void launch(std::span<const void* const> regions, Stream stream) const;

 private:
  Plan plan_;
  std::vector<std::variant<Cast, Problem, Sorting, Mixing>> operations_;
};

/// The workspace of the step's own plan, on a device that need not be there.
GEMM8_API std::size_t scratch_bytes(const Step& step, const DeviceInfo& device);
/// At least that, for a step whose tokens are the rows of a matrix: on any fewer of them too, and with any kernel.
std::size_t max_scratch_bytes(const Step& step, const DeviceInfo& device);

}  // namespace gemm8::detail
