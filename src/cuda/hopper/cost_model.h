// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.21;
  double reread_cost = 0.174;     // of weights that several clusters load
  double output_memory_cost = 1;  // of a byte, beside an operand's
  double l2_mb_per_us = 11.6;
  double l2_weight_cost = 1.18;  // beside a token's
  double straddling_row = 0.00247;

  // Multiplying a step. A column is 128 of the tile's sums.
  double wide_step = 0.0711;  // the least that it takes
  double wide_step_scaled = 0.031;
  double wide_step_per_column = 0.0016;
  double wide_per_part = 0.005;
  double scaling_per_column = 0.000176;
  double scaling_per_part = 0.0195;
  double turned_step = 0.07;
  double turned_step_per_column = 0.0016;
  double turned_scaling_per_column = 0.0004;
  double turned_per_part = 0.005;  // where the warpgroups take turns
  double turned_series = 0.005;    // where they do not
  double lone_step = 0.03;         // `turned` with one warpgroup
  double lone_step_per_token = 0.001;
  double lone_scaling_per_token = 0.0004;
  double power_slowdown = 0.55;  // with every multiprocessor busy, the clock falls

  // Loading a step of `wide` or `turned`.
  double tiled_load_per_row = 0.000891;
  double zero_row = 0.002;            // that TMA fills past the last token
  double load_latency = 0.734;        // which the stages share
  double pair_latency = 0.168;        // a stage is refilled only when all the blocks that share it have freed it
  double l2_per_row = 0.0012;         // of weights
  double tokens_cost = 0.8;           // beside the weights', since the tokens stay in L2
  double common_tokens_cost = 0.562;  // when all blocks read the same
  double shared_weights_cost = 0.5;   // when a pair loads them once
  double shared_tokens_cost = 0.7;
  double tokens_by_four_cost = 0.4;
  double straddled_line_cost = 0.5;
  double crowding = 0.5;
  double l2_never_hidden = 0.04;

  // Around their steps.
  double wide_start = 1.8;
  double turned_start = 1.8;
  double lone_start = 1.8;
  double tiled_per_block = 0.001;
  double one_wave_memory_cost = 1;
  double wide_tile = 0.6;
  double wide_tile_per_column = 0.00285;
  double turned_tile = 0.4;
  double turned_tile_per_column = 0.00285;
  double drain_per_column = 0.00601;
  double turned_drain_per_column = 0.006;
  double few_tokens = 0.1;  // with which the other families end sooner than `wide`
  double pair_start = 0.0204;
  double square_start = 0.1;
  double split_start = 0.136;
  double split_per_column = 0.00874;  // and for each block that sends

  // For each column of an output that is not plain.
  double finish = 0.003;
  double finish_branches = 0.005;  // without a shortcut
  double finish_curve = 0.004;
  double finish_fp8 = 0.003;
  double finish_fp32 = 0.003;
  double turned_finish_cost = 1;  // beside `wide`'s
  double last_finish_cost = 1;    // for a block's last tile, beside the others'
  double skinny_finish_cost = 30;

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
  double skinny_lone_start = 0.466;  // a block that fills its multiprocessor cannot start beside the last kernel's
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
  double tiled_head_start = 0.00872;
  double tiled_whole_head_start = 0.178;
  double skinny_head_start = 0.061;
  double skinny_whole_head_start = 0.279;
};

}  // namespace gemm8::detail::hopper
