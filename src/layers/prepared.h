// A layer that has been checked, planned and described. A model repeats a few layouts on every pass, so each thread
// remembers these, and a call that it has seen before only checks its addresses and fills them in.
#pragma once

#include <memory>

#include "layers/chain.h"

namespace gemm8::detail::layers {

/// It serves every call that differs from its own only in where the tensors lie, with their 16-byte alignment kept.
template <class Layer>
class Prepared {
 public:
  /// With the plan that `gemm8::plan` gives now. Data pointers may still be null.
  static std::shared_ptr<const Prepared> of(const Layer& layer);
  /// What `of` would return, if this thread remembers it, or else null.
  static std::shared_ptr<const Prepared> remembered(const Layer& layer);
  /// Refuses a plan that was made for another layout.
  Prepared(const Layer& layer, const Plan& plan);

  const Plan& plan() const { return sequence_.plan(); }
  /// The caller vouches that `layer` is such a call. Its `out` may have any alignment.
  void run(const Layer& layer, Workspace workspace, Stream stream) const;

 private:
  Sequence sequence_;
};

extern template class GEMM8_API Prepared<Linear>;
extern template class GEMM8_API Prepared<Mlp>;
extern template class GEMM8_API Prepared<Moe>;

}  // namespace gemm8::detail::layers
