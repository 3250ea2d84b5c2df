// The choices that make a product's plan.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "gemm8/view.h"

namespace gemm8::detail {

/// What neighbouring blocks share: an operand, which a pair loads once by multicast; the output's group scales; both
/// operands, in a square of four; or the tokens, in a row of four.
enum class Share : std::uint8_t { nothing, weights, tokens, scales, both, tokens_by_four };
constexpr std::array<std::string_view, 6> kShareNames{"nothing", "weights", "tokens",
                                                      "scales",  "both",    "tokens_by_four"};

struct Config {
  std::string_view kernel;  // a name in the kernel table
  int tile_n = 0;           // weight rows in a tile
  int splits = 1;           // blocks of a cluster that share one tile's K
  Share share = Share::nothing;
  int stages = 0;          // depth of the shared-memory pipeline
  int blocks = 0;          // size of the grid
  int band = 1;            // rows of tiles that are walked together, to keep their operands in L2
  int prefetch_steps = 0;  // steps of weights sent to L2 while the previous kernel ends
  int algorithm = 0;       // place in the list that cuBLASLt proposes

  bool operator==(const Config&) const = default;
};

GEMM8_API std::string to_string(const Config& config);

}  // namespace gemm8::detail
