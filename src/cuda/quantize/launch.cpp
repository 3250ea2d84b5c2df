#include "cuda/quantize/kernels.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {

std::size_t scratch_bytes(const Cast& cast) {
  return cast.computes_scale && cast.scaling == Scaling::tensor ? kPartialMaxima * sizeof(float) : 0;
}

void launch(const Cast& cast, const Context& context) {
  // A row of one group is a group, and a tile holds many of them.
  const bool scales_rows = cast.computes_scale && cast.scaling == Scaling::row && (cast.k > kGroup || cast.k == 0);
  scales_rows || cast.norm_weight.present ? quantize_rows(cast, context) : quantize_tiles(cast, context);
}

}  // namespace gemm8::detail::cuda
