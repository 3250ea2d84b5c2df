// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3.18;
  double reread_cost = 0.23;          // of weights that several clusters load
  double output_memory_cost = 0.568;  // of a byte, beside an operand's
  double l2_mb_per_us = 7.8;
  double l2_weight_cost = 0.717;  // beside a token's
  double straddling_row = 0.0022;
  double straddling_shared = 1.26;  // the power of the number of sharers by which it falls

  // Multiplying a step. A column is 128 of the tile's sums.
  double wide_step = 0.0968;  // the least that it takes
  double wide_step_scaled = 0.011;
  double wide_step_per_column = 0.00212;
  double wide_per_part = 0.00658;
  double scaling_per_column = 6.15e-05;
  double scaling_per_part = 0.0119;
  double turned_step = 0.106;
  double turned_step_per_column = 0.00219;
  double turned_scaling_per_column = 0.00157;
  double turned_per_part = 0.000249;  // where the warpgroups take turns
  double turned_series = 0.0071;      // where they do not
  double lone_step = 0.0902;          // `turned` with one warpgroup
  double lone_step_per_token = 0.000452;
  double lone_scaling_per_token = 0.000836;
  double power_slowdown = 0.2;      // with every multiprocessor busy, the clock falls
  double power_per_row = 0.000102;  // that a step takes from L2
  double one_wave_power_per_row = 1.84e-05;

  // Loading a step of `wide` or `turned`.
  double tiled_load_per_row = 0.000152;
  double lone_load_per_row = 0.000244;
  double token_load_cost = 2.77;      // of a row, beside a weight's
  double zero_row = 0.000227;         // that TMA fills past the last token
  double load_latency = 0.803;        // which the stages share
  double pair_latency = 0.108;        // a stage is refilled only when all the blocks that share it have freed it
  double l2_per_row = 0.000602;       // of weights
  double tokens_cost = 1.35;          // beside the weights', since the tokens stay in L2
  double common_tokens_cost = 1.85;   // when all blocks read the same
  double shared_weights_cost = 1.21;  // when a pair loads them once
  double shared_tokens_cost = 1.02;
  double tokens_by_four_cost = 0.713;
  double straddled_line_cost = 0.722;
  double later_waves_l2_cost = 0.714;
  double split_l2_cost = 1.12;
  double readers_cost = 0.269;  // for each doubling of the clusters that read the same weights
  double crowding_power = 1.29;
  double crowding = 0.261;
  double l2_never_hidden = 0.0284;

  // Around their steps.
  double wide_start = 2.83;
  double turned_start = 2.95;
  double lone_start = 2.96;
  double tiled_per_block = 0.000196;
  double last_wave_gain = 0.0983;
  double split_wave_gain = 0.418;
  double one_wave_memory_cost = 0.974;
  double wide_tile = 0.543;
  double wide_tile_per_column = 0.00273;
  double turned_tile = 0.343;
  double turned_tile_per_column = 0.00268;
  double drain_per_column = 0.0059;
  double turned_drain_per_column = 0.00696;
  double few_tokens = 0.318;             // with which the other families end sooner than `wide`
  double turned_few_tokens_cost = 0.15;  // of memory's time
  double unhidden_store_per_column = 0.0156;
  double pair_start = 0.0516;
  double square_start = 0.121;
  double split_start = 0.0166;
  double split_per_column = 0.00854;  // and for each block that sends

  // For each column of an output that is not plain.
  double finish = 0.0103;
  double finish_branches = 0.0202;  // without a shortcut
  double finish_curve = 0.00428;
  double finish_fp8 = 0.002;
  double finish_fp32 = 0.000504;
  double turned_finish_cost = 0.638;    // beside `wide`'s
  double two_part_finish_cost = 0.857;  // for `turned` with 256 rows
  double last_finish_cost = 0.654;      // for a block's last tile, beside the others'
  double skinny_finish_cost = 134;

  // A step of `skinny`.
  double step_latency = 0.0741;
  double step_latency_per_token = 0.00149;
  double step_work = 0.0322;
  double scaling_per_token = 0.00196;
  double load_per_row = 0.000476;
  // Around its steps.
  double skinny_start = 2.54;
  double skinny_lone_start = 0.702;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.776;
  double skinny_tile_per_token = 0.00555;
  double epilogue_not_hidden = 0.459;
  double exchange = 0.125;
  double exchange_per_token = 0.00527;
  double doubling_up = 0.502;   // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.435;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 3.45;  // below which that gain fades
  double narrow_rows = 0.403;   // for a tile that leaves all of a warpgroup's rows unused
  double skinny_per_block = 0.000361;
  double skinny_memory_cost = 0.973;  // beside `wide`'s
  double unevenness = 0.204;          // of a multiprocessor's share of memory's rate, when some have more to read

  // Weights that are widened in registers. A warpgroup's step of 8-bit integers is the unit of that work.
  double widen_e4m3_cost = 0.839;
  double widen_4_bits_cost = 0.763;
  double widen_4_bits_to_fp8_cost = 0.788;
  double widen_short_groups_cost = 1.6;  // beside that of a whole step's, as are the next two
  double widen_mxfp4_cost = 1.88;
  double widen_nvfp4_cost = 3.29;
  double widen_span_per_token = 0.000507;  // to add a span's sums to fp32
  double widen_per_column = 0.00158;       // the tensor cores' time for each of the tokens' boxes
  double widen_tiled_work = 0.193;
  double widen_tiled_unhidden = 0.471;  // the share of that work in which the tensor cores idle
  double widen_lone_latency = 0.239;
  double widen_tiled_loads_cost = 2.32;  // beside those of other operands, as are the next four
  double widen_tiled_l2_cost = 0.245;
  double widen_tiled_heat_cost = 0.16;
  double widen_tiled_between_cost = 1.41;
  double widen_tiled_start_cost = 1.32;
  double widen_skinny_latency = 0.309;
  double widen_skinny_latency_per_token = 6.88e-05;
  double widen_skinny_work = 0.216;
  double widen_skinny_per_token = 0.00252;
  double widen_skinny_l2_cost = 0.67;  // these too
  double widen_skinny_exchange_cost = 1.1;
  double widen_skinny_tile_cost = 1.17;
  double widen_light_latency = 0.261;  // in place of those, for 8 bits and at most 16 tokens
  double widen_light_work = 0.154;

  // The next kernel's gain from room beside this one, and more if there is room for all its blocks.
  double tiled_head_start = 0.00434;
  double tiled_whole_head_start = 0.359;
  double skinny_head_start = 0.121;
  double skinny_whole_head_start = 0.206;
};

}  // namespace gemm8::detail::hopper
