#include <algorithm>

#include "cuda/quantize/kernels.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

/// The cast as one way of the two-way kernel, which is the fastest for whole tiles. Empty if that cannot take it.
std::optional<TwoWayCast> as_one_way(const Cast& cast) {
  const bool one_scale = !cast.scale.varies_along_k() && cast.scale.row_stride == 0;
  if (cast.m < kGroup || cast.k == 0 || cast.batch.rank > 0 || !is_fp8(cast.out.dtype) || cast.norms() ||
      cast.amax_limit != INFINITY || (cast.computes_scale ? cast.scaling == Scaling::row : !one_scale))
    return {};
  return TwoWayCast{.device = cast.device, .m = cast.m, .k = cast.k, .by_rows = cast};
}

}  // namespace

std::size_t scratch_bytes(const Cast& cast) {
  if (!cast.computes_scale || cast.scaling != Scaling::tensor) return 0;
  // A norm is a step of its own under this scaling, so what follows it may go either way.
  const auto tiles = static_cast<std::size_t>(ceil_div(cast.m, kGroup)) * ceil_div(cast.k, kGroup);
  return std::max<std::size_t>(kPartialMaxima, tiles) * sizeof(float);
}

void launch(const Cast& cast, const Context& context) {
  if (suits_groups(cast)) return quantize_groups(cast, context);
  if (const auto one_way = as_one_way(cast)) return launch(*one_way, context);
  // A row of one group is a group, and a tile holds many of them.
  const bool scales_rows = cast.computes_scale && cast.scaling == Scaling::row && (cast.k > kGroup || cast.k == 0);
  scales_rows || cast.norms() ? quantize_rows(cast, context) : quantize_tiles(cast, context);
}

}  // namespace gemm8::detail::cuda
