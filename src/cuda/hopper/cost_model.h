// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.12;
  double reread_cost = 0.19;  // of weights that several clusters load
  double l2_mb_per_us = 12.4;
  double l2_weight_cost = 1.29;  // beside a token's
  double straddling_row = 0.00253;

  // A step of `wide`.
  double wide_step = 0.0699;  // the least that it takes
  double wide_step_scaled = 0.0336;
  double wide_step_per_column = 0.00181;
  double scaling_per_column = 0.000209;
  double scaling_per_part = 0.0285;
  double wide_load_per_row = 0.00094;
  double wide_load_latency = 0.795;  // which the stages share
  double wide_l2_per_row = 0.00145;
  double common_tokens_cost = 0.626;  // when all blocks read the same
  double power_slowdown = 0.436;      // with every multiprocessor busy, the clock falls
  // Around its steps.
  double wide_start = 1.87;
  double wide_tile = 0.939;
  double wide_tile_per_column = 0.00149;
  double drain_per_column = 0.00617;
  double pair_start = 0.046;
  double split_start = 0.146;
  double split_per_column = 0.00861;  // and for each block that sends

  // A step of `skinny`.
  double step_latency = 0.00201;
  double step_latency_per_token = 0.00221;
  double widening_latency = 0.246;
  double step_work = 0.0588;
  double widening_work = 0.0879;
  double scaling_per_token = 0.00214;
  double load_per_row = 0.000631;
  // Around its steps.
  double skinny_start = 2.12;
  double lone_start = 0.506;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.934;
  double skinny_tile_per_token = 0.0166;
  double epilogue_not_hidden = 0.408;
  double exchange = 0.101;
  double exchange_per_token = 0.00246;
  double doubling_up = 0.333;   // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.772;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 6.25;  // below which that gain fades
  double skinny_per_block = 0.000269;
  double skinny_memory_cost = 0.989;  // beside `wide`'s
  double unevenness = 0.101;          // of a multiprocessor's share of memory's rate, when some have more to read

  // The next kernel's gain from room beside this one, and more if there is room for all its blocks.
  double wide_head_start = 0.0096;
  double wide_whole_head_start = 0.182;
  double skinny_head_start = 0.0381;
  double skinny_whole_head_start = 0.282;
  double early_weights_per_mb = 0.0337;  // that are promised, and so go straight to its stages
  double late_blocks_share = 1.47;
};

}  // namespace gemm8::detail::hopper
