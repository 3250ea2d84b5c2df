// The launches that compute one layout of an operation, in order. Each class plans in its constructor, from an
// operation whose pointers mean nothing but their alignment.
#pragma once

#include <optional>

#include "plan/kernel.h"
#include "plan/repack.h"
#include "plan/widened_weights.h"

namespace gemm8::detail {

class CopySteps {
 public:
  CopySteps(Copy copy, const DeviceInfo& device, WorkspaceLayout& workspace);
  std::string explain() const;
  void run(Copy copy, const Context& context) const;

 private:
  std::vector<Repack> repacks_;
};

class CastSteps {
 public:
  CastSteps(Cast cast, const DeviceInfo& device, WorkspaceLayout& workspace);
  std::string explain() const;
  void run(Cast cast, const Context& context) const;
  /// The cast as a kernel would get it, unless it needs a copy first.
  const std::optional<Cast>& in_place() const { return in_place_; }
  const std::string& summary() const { return summary_; }

 private:
  std::optional<Cast> in_place_;
  std::vector<Repack> repacks_;
  std::optional<Temporary> normed_;  // the norm's result, where a scale covers several rows
  std::size_t scratch_offset_ = 0;
  std::string summary_;
};

/// An operation that goes to its back end as it is.
template <class Operation>
class PlainSteps {
 public:
  PlainSteps(const Operation& operation, const DeviceInfo& device, WorkspaceLayout& workspace);
  const std::string& explain() const { return summary_; }
  void run(const Operation& operation, const Context& context) const;

 private:
  std::string summary_;
};

class ProductSteps {
 public:
  ProductSteps(Problem problem, const DeviceInfo& device, WorkspaceLayout& workspace, const Config* forced = nullptr);
  std::string explain(bool is_listed = false) const;
  void run(Problem& problem, const Context& context) const;
  /// Whether it reads its inputs where they are.
  bool in_place() const { return !widened_ && repacks_.empty(); }
  /// Whether its kernel does the cast of its tokens too.
  bool absorbs(const Cast& cast) const { return kernel_ && kernel_->absorbs(cast, problem_, config_); }
  /// See `Context::listed_rows`. 0 if it must make its own list.
  int listed_rows() const { return kernel_ && in_place() ? kernel_->listed_rows() : 0; }

  /// The problem as a kernel gets it.
  static Problem repacked(Problem problem, const DeviceInfo& device);

 private:
  std::optional<WidenedWeights> widened_;
  std::vector<Repack> repacks_;
  const Kernel* kernel_ = nullptr;  // null for an empty output
  Problem problem_;                 // as the kernel gets it
  Config config_;
  std::optional<Temporary> unquantized_;  // the output, where the kernel cannot quantise it by groups
  std::size_t scratch_offset_ = 0;
  std::string summary_;
};

}  // namespace gemm8::detail
