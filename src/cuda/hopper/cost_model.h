// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.21;
  double reread_cost = 0.174;  // of weights that several clusters load
  double l2_mb_per_us = 11.6;
  double l2_weight_cost = 1.18;  // beside a token's
  double straddling_row = 0.00247;

  // A step of `wide`.
  double wide_step = 0.0711;  // the least that it takes
  double wide_step_scaled = 0.031;
  double wide_step_per_column = 0.00167;
  double scaling_per_column = 0.000176;
  double scaling_per_part = 0.0195;
  double wide_load_per_row = 0.000891;
  double wide_load_latency = 0.734;  // which the stages share
  double pair_latency = 0.168;       // a pair refills a stage only when both blocks have freed it
  double wide_l2_per_row = 0.00137;
  double l2_never_hidden = 0.063;
  double common_tokens_cost = 0.562;  // when all blocks read the same
  double power_slowdown = 0.59;       // with every multiprocessor busy, the clock falls
  // Around its steps.
  double wide_start = 2.02;
  double wide_tile = 0.707;
  double wide_tile_per_column = 0.00285;
  double drain_per_column = 0.00601;
  double few_tokens = 0.269;  // with which `skinny` ends sooner
  double pair_start = 0.0204;
  double split_start = 0.136;
  double split_per_column = 0.00874;  // and for each block that sends

  // A step of `skinny`.
  double step_latency = 0.00133;
  double step_latency_per_token = 0.00224;
  double widening_latency = 0.237;
  double step_work = 0.0592;
  double widening_work = 0.147;
  double scaling_per_token = 0.00157;
  double load_per_row = 0.000264;
  // Around its steps.
  double skinny_start = 2.13;
  double lone_start = 0.466;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.989;
  double skinny_tile_per_token = 0.0195;
  double epilogue_not_hidden = 0.277;
  double exchange = 0.199;
  double exchange_per_token = 0.00284;
  double doubling_up = 0.832;   // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.721;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 5.56;  // below which that gain fades
  double narrow_rows = 0.238;   // for a tile that leaves all of a warpgroup's rows unused
  double skinny_per_block = 0.00029;
  double skinny_memory_cost = 0.996;  // beside `wide`'s
  double unevenness = 0.115;          // of a multiprocessor's share of memory's rate, when some have more to read

  // The next kernel's gain from room beside this one, and more if there is room for all its blocks.
  double wide_head_start = 0.00872;
  double wide_whole_head_start = 0.178;
  double skinny_head_start = 0.061;
  double skinny_whole_head_start = 0.279;
  double early_weights_per_mb = 0.0369;  // that are promised, and so go straight to its stages
  double late_blocks_share = 1.32;
};

}  // namespace gemm8::detail::hopper
