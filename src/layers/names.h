// What errors call a layer's weights. The Python package's arguments have the same names.
#pragma once

#include "core/norm.h"

namespace gemm8::detail::layers {

struct WeightNames {
  const char *data, *scale, *bias;
};

struct ProjectionNames {
  WeightNames single, gate, second;  // the last two are a pair's

  constexpr const WeightNames& first(bool is_pair) const { return is_pair ? gate : single; }
};

inline constexpr ProjectionNames kWeightNames{{"weight", "weight.scale", "bias"},
                                              {"weight[0]", "weight[0].scale", "bias"},
                                              {"weight[1]", "weight[1].scale", "bias[1]"}};
inline constexpr ProjectionNames kUpNames{
    {"up", "up.scale", "up_bias"}, {"up[0]", "up[0].scale", "up_bias"}, {"up[1]", "up[1].scale", "up_bias[1]"}};
inline constexpr ProjectionNames kDownNames{{"down", "down.scale", "down_bias"}, {}, {}};
inline constexpr NormNames kNormNames{"norm.weight", "norm.bias", "norm.eps"};

}  // namespace gemm8::detail::layers
