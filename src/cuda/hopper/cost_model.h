// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.19;
  double reread_cost = 0.154;  // of weights that several clusters load
  double l2_mb_per_us = 11.5;
  double l2_weight_cost = 1.28;  // beside a token's
  double straddling_row = 0.00152;

  // A step of `wide`.
  double wide_step = 0.043;  // the least that it takes
  double wide_step_scaled = 0.0407;
  double wide_step_per_column = 0.00167;
  double scaling_per_column = 0.000161;
  double scaling_per_part = 0.0215;
  double wide_load_per_row = 0.000875;
  double wide_load_latency = 0.775;  // which the stages share
  double pair_latency = 0.115;       // a pair refills a stage only when both blocks have freed it
  double wide_l2_per_row = 0.00131;
  double l2_never_hidden = 0.121;
  double common_tokens_cost = 0.363;  // when all blocks read the same
  double power_slowdown = 0.564;      // with every multiprocessor busy, the clock falls
  // Around its steps.
  double wide_start = 2.08;
  double wide_tile = 1.12;
  double wide_tile_per_column = 0.000598;
  double drain_per_column = 0.0062;
  double few_tokens = 0.224;  // with which `skinny` ends sooner
  double pair_start = 0.02;
  double split_start = 0.0875;
  double split_per_column = 0.00908;  // and for each block that sends

  // A step of `skinny`.
  double step_latency = 0.00131;
  double step_latency_per_token = 0.00225;
  double widening_latency = 0.268;
  double step_work = 0.0568;
  double widening_work = 0.106;
  double scaling_per_token = 0.00219;
  double load_per_row = 0.000272;
  // Around its steps.
  double skinny_start = 2.15;
  double lone_start = 0.325;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.953;
  double skinny_tile_per_token = 0.0173;
  double epilogue_not_hidden = 0.361;
  double exchange = 0.186;
  double exchange_per_token = 0.00272;
  double doubling_up = 0.641;   // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.767;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 5.48;  // below which that gain fades
  double narrow_rows = 0.273;   // for a tile that leaves all of a warpgroup's rows unused
  double skinny_per_block = 0.000246;
  double skinny_memory_cost = 0.988;  // beside `wide`'s
  double unevenness = 0.137;          // of a multiprocessor's share of memory's rate, when some have more to read

  // The next kernel's gain from room beside this one, and more if there is room for all its blocks.
  double wide_head_start = 0.00784;
  double wide_whole_head_start = 0.284;
  double skinny_head_start = 0.0506;
  double skinny_whole_head_start = 0.297;
  double early_weights_per_mb = 0.05;  // that are promised, and so go straight to its stages
  double late_blocks_share = 0.909;
};

}  // namespace gemm8::detail::hopper
