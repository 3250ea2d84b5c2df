// The cost model's constants, in microseconds where they are times. tools/fit_costs.cpp rewrites the numbers.
#pragma once

namespace gemm8::detail::hopper {

struct CostModel {
  // Memory.
  double memory_mb_per_us = 3;
  double reread_cost = 0.143;  // of weights that several clusters load
  double l2_mb_per_us = 13.3;
  double l2_weight_cost = 0.812;  // beside a token's
  double shared_weights_save = 0.248;
  double shared_tokens_save = 0.111;
  double straddling_row = 0.00252;

  // A step of `wide`.
  double wide_step = 0.0674;  // the least that it takes
  double wide_step_scaled = 0.0636;
  double wide_step_per_column = 0.00218;
  double scaling_per_column = 0.000156;
  double scaling_per_part = 0.0123;
  double wide_load_per_row = 0.000665;
  double wide_load_latency = 0.96;  // which the stages share
  double power_slowdown = 0.302;    // with every multiprocessor busy, the clock falls
  // Around its steps.
  double wide_start = 2.05;
  double wide_tile = 0.499;
  double wide_tile_per_column = 0.00233;
  double drain_per_column = 0.00511;
  double pair_start = 0.275;
  double split_start = 0.344;
  double split_per_column = 0.00769;  // and for each block that sends
  double idle_gain = 0.235;           // the next kernel sets itself up on the multiprocessors that this one leaves

  // A step of `skinny`.
  double step_latency = 0.00856;
  double step_latency_per_token = 0.00264;
  double widening_latency = 0.275;
  double step_work = 0.0778;
  double widening_work = 0.147;
  double scaling_per_token = 0.000909;
  double load_per_row = 0.00105;
  // Around its steps.
  double skinny_start = 2.02;
  double lone_start = 0.935;  // a block that fills its multiprocessor cannot start beside the last kernel's
  double skinny_tile = 0.877;
  double skinny_tile_per_token = 0.0162;
  double epilogue_not_hidden = 0.244;
  double exchange = 0.109;
  double exchange_per_token = 0.00312;
  double doubling_up = 0.227;   // blocks placed while the last kernel runs spread unevenly
  double stagger_gain = 0.451;  // many small blocks end at different times, which keeps memory busy
  double stagger_steps = 8.08;  // below which that gain fades
  double early_weights_gain = 0.452;
  double skinny_memory_cost = 1.01;  // beside `wide`'s
  double unevenness = 0.0551;        // of a multiprocessor's share of memory's rate, when some have more to read
};

}  // namespace gemm8::detail::hopper
