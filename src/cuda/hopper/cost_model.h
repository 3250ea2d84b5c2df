// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.23;
  double reread_cost = 0.148;         // of weights that several clusters load
  double output_memory_cost = 0.686;  // of a byte, beside an operand's
  double l2_mb_per_us = 10.8;
  double l2_weight_cost = 1.14;  // beside a token's
  double straddling_row = 0.00106;

  // Multiplying a step. A column is 128 of the tile's sums.
  double wide_step = 0.0866;  // the least that it takes
  double wide_step_scaled = 0.0182;
  double wide_step_per_column = 0.00193;
  double wide_per_part = 0.00636;
  double scaling_per_column = 3.04e-05;
  double scaling_per_part = 0.0126;
  double turned_step = 0.0781;
  double turned_step_per_column = 0.00199;
  double turned_scaling_per_column = 0.0014;
  double turned_per_part = 0.00114;  // where the warpgroups take turns
  double turned_series = 0.00422;    // where they do not
  double lone_step = 0.0689;         // `turned` with one warpgroup
  double lone_step_per_token = 0.000512;
  double lone_scaling_per_token = 0.000973;
  double power_slowdown = 0.267;  // with every multiprocessor busy, the clock falls

  // Loading a step of `wide` or `turned`.
  double tiled_load_per_row = 0.0007;
  double lone_load_per_row = 0.0009;
  double token_load_cost = 1;          // of a row, beside a weight's
  double zero_row = 0.000777;          // that TMA fills past the last token
  double load_latency = 0.742;         // which the stages share
  double pair_latency = 0.143;         // a stage is refilled only when all the blocks that share it have freed it
  double l2_per_row = 0.00125;         // of weights
  double tokens_cost = 0.736;          // beside the weights', since the tokens stay in L2
  double common_tokens_cost = 1;       // when all blocks read the same
  double shared_weights_cost = 0.762;  // when a pair loads them once
  double shared_tokens_cost = 1.15;
  double tokens_by_four_cost = 0.404;
  double straddled_line_cost = 0.731;
  double later_waves_l2_cost = 0.9;
  double split_l2_cost = 1;
  double readers_cost = 0.05;  // for each doubling of the clusters that read the same weights
  double crowding_power = 1.2;
  double crowding = 0.352;
  double l2_never_hidden = 0.0131;

  // Around their steps.
  double wide_start = 2.69;
  double turned_start = 2.86;
  double lone_start = 2.66;
  double tiled_per_block = 0.000439;
  double last_wave_gain = 0.2;
  double split_wave_gain = 0.5;
  double one_wave_memory_cost = 1.02;
  double wide_tile = 0.747;
  double wide_tile_per_column = 0.00452;
  double turned_tile = 0.602;
  double turned_tile_per_column = 0.00526;
  double drain_per_column = 0.00581;
  double turned_drain_per_column = 0.00685;
  double few_tokens = 0.224;  // with which the other families end sooner than `wide`
  double pair_start = 0.0437;
  double square_start = 0.0304;
  double split_start = 0.045;
  double split_per_column = 0.00585;  // and for each block that sends

  // For each column of an output that is not plain.
  double finish = 0.00857;
  double finish_branches = 0.0118;  // without a shortcut
  double finish_curve = 0.00631;
  double finish_fp8 = 0.00335;
  double finish_fp32 = 0.00122;
  double turned_finish_cost = 0.706;  // beside `wide`'s
  double last_finish_cost = 0.623;    // for a block's last tile, beside the others'
  double skinny_finish_cost = 58.5;

  // A step of `skinny`.
  double step_latency = 0.00323;
  double step_latency_per_token = 0.00266;
  double widening_latency = 0.237;
  double step_work = 0.0636;
  double widening_work = 0.151;
  double scaling_per_token = 0.00151;
  double load_per_row = 0.000758;
  // Around its steps.
  double skinny_start = 2.65;
  double skinny_lone_start = 0.413;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.434;
  double skinny_tile_per_token = 0.0117;
  double epilogue_not_hidden = 0.419;
  double exchange = 0.0939;
  double exchange_per_token = 0.00296;
  double doubling_up = 0.66;    // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.729;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 5.23;  // below which that gain fades
  double narrow_rows = 0.287;   // for a tile that leaves all of a warpgroup's rows unused
  double skinny_per_block = 0.000209;
  double skinny_memory_cost = 0.983;  // beside `wide`'s
  double unevenness = 0.121;          // of a multiprocessor's share of memory's rate, when some have more to read

  // The next kernel's gain from room beside this one, and more if there is room for all its blocks.
  double tiled_head_start = 0.00711;
  double tiled_whole_head_start = 0.24;
  double skinny_head_start = 0.0252;
  double skinny_whole_head_start = 0.317;
};

}  // namespace gemm8::detail::hopper
