// The choices that make a product's plan.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "gemm8/view.h"

namespace gemm8::detail {

/// The operand that a pair of blocks loads once, by multicast.
enum class Share : std::uint8_t { nothing, weights, tokens };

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
