// A launch takes a fixed time plus the slower of its busiest multiprocessor and the memory system. The constants are
// fitted on an H100 so as to rank each shape's candidates rightly.
#include "cuda/hopper/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

// For each 128 sums, where the epilogue reads or writes global memory element by element.
constexpr double kUnheldAddend = 0.02, kUnalignedOutput = 0.03;

/// The larger of two times, and more where they are close: two limits never overlap perfectly.
double slower(double x, double y) { return std::sqrt(std::sqrt(x * x * x * x + y * y * y * y)); }

/// What to expect of offsets that the host cannot see: sizes that scatter around their mean, more than by chance alone.
struct Segments {
  Segments(const Problem& problem, int tile_m) : entries(problem.batch.count), rows(problem.m), row_tiles(0) {
    if (!problem.segmented()) return;
    const double mean = problem.usual_rows(), spread = std::sqrt(2 * (mean + 0.01 * mean * mean));
    const double used = -std::expm1(-mean);
    double tiles = used;
    if (mean > 8 * tile_m)
      tiles = mean / tile_m + 0.5;
    else
      for (int full = 1; full <= 16; ++full) tiles += 0.5 * std::erfc((full * tile_m + 0.5 - mean) / spread);
    row_tiles = tiles * entries;
    // A trained router is far from even, and its favourites fill a second tile long before the mean does.
    constexpr double kSkew = 0.7;  // the sizes' deviation over their mean
    overflowing = 0.5 * std::erfc((tile_m + 0.5 - mean) / std::sqrt(2 * (mean + kSkew * kSkew * mean * mean)));
    rows = mean / used;
    entries *= used;
  }

  double entries, rows;  // the weights that are read, and the tokens that each meets
  double row_tiles;
  double overflowing = 0;  // the share of them with more than one tile
};

struct Launch {
  Launch(const Variant& variant, const Problem& problem, const DeviceInfo& device, const Config& config,
         const CostModel& model)
      : model(model),
        variant(variant),
        problem(problem),
        config(config),
        device(device),
        items(variant, problem, config),
        multiprocessors(device.multiprocessors),
        splits_last_wave(whole_tiles(variant, items, config) > 0),
        steps(ceil_div(ceil_div(problem.usual_k(), variant.step_k()), splits_last_wave ? 1 : config.splits)),
        segments(problem, variant.tile_m),
        all_tiles((problem.segmented() ? std::max(1.0, segments.row_tiles) * items.along_n
                                       : static_cast<double>(items.count)) *
                  (splits_last_wave ? 1 : items.cluster)),
        tiles(std::ceil(all_tiles / config.blocks)),
        tokens(std::min<double>(segments.rows, variant.tile_m)),
        token_rows(std::min(problem.m, variant.tile_m) * variant.token_boxes()),
        weight_rows(1.0 * config.tile_n * variant.weight_row_bytes() / kRowBytes) {}

  /// A constant that counts only where weights are widened.
  double if_widened(double cost) const { return variant.widens() && !widens_lightly() ? cost : 1; }

  /// Then widening only adds to each step, and the kernel is bound by memory as with other operands.
  bool widens_lightly() const { return variant.widens() && !variant.four_bits() && variant.tile_m <= 16; }

  /// See `CostModel` for the unit.
  double widening() const {
    if (!variant.four_bits()) return is_fp8(variant.b) ? model.widen_e4m3_cost : 1;
    if (is_fp8(variant.a)) return model.widen_4_bits_to_fp8_cost;
    const double costs[]{1, model.widen_short_groups_cost, model.widen_mxfp4_cost, model.widen_nvfp4_cost};
    return model.widen_4_bits_cost * costs[static_cast<int>(codes_of(problem))];
  }

  /// A warpgroup's time to add a step's sums to fp32, where weights are widened.
  double adding_spans() const {
    const int spans = variant.sum == Sum::chained                                         ? 0
                      : variant.four_bits() && codes_of(problem) == Codes::short_integers ? 4
                                                                                          : 1;
    return model.widen_span_per_token * variant.tile_m * spans;
  }

  double memory() const {
    const double m = segments.rows, n = problem.n, k = problem.usual_k();
    const double out_bytes = size_of(problem.out.dtype) + (problem.addend.present ? size_of(problem.addend.dtype) : 0);
    const double bytes =
        segments.entries * (m * k * size_of(variant.a) + n * k * problem.projections() * format_of(variant.b).bits / 8 +
                            m * n * out_bytes * model.output_memory_cost);
    const double reread = problem.segmented() ? segments.overflowing : problem.m > variant.tile_m * items.down ? 1 : 0;
    return bytes / model.memory_mb_per_us * (1 + model.reread_cost * reread) / 1e6;
  }

  /// TMA's time for the rows of a step that straddle 32-byte sectors, which it loads several times as slowly.
  double straddling() const {
    const auto straddles = [](const Matrix& operand) {
      return std::max(operand.row_stride, operand.col_stride) * size_of(operand.dtype) % 32 != 0 &&
             operand.row_stride != 0;
    };
    // A block that shares an operand by multicast asks for only its part of the rows.
    const auto own_share = [&](int sharers) {
      return variant.skinny() ? 1 : std::pow(sharers, -model.straddling_shared);
    };
    return model.straddling_row * ((straddles(problem.a) ? token_rows * own_share(items.across) : 0) +
                                   (straddles(problem.weights[0].b) ? config.tile_n * own_share(items.down) : 0));
  }

  /// L2's work for a step of a row, which is more where the rows' pitch makes it straddle two cache lines.
  double lines_of(const Matrix& operand) const {
    const std::int64_t pitch = std::max(operand.row_stride, operand.col_stride) * size_of(operand.dtype);
    const int row_bytes = is_four_bit(operand.dtype) ? variant.weight_row_bytes() : kRowBytes;
    const auto aligned_share = static_cast<double>(std::gcd(pitch, row_bytes)) / row_bytes;
    return operand.row_stride == 0 ? 1 : 1 + model.straddled_line_cost * (1 - aligned_share);
  }

  /// What the next kernel gains, if it is like this one, from the blocks that can set themselves up beside this one's.
  double head_start(int resident, double some, double all) const {
    const double grids = resident * multiprocessors / config.blocks;
    return some * std::log2(std::clamp(grids, 1.0, 16.0)) + (grids >= 2 ? all : 0);
  }

  /// What the epilogue takes beyond a plain one, for each 128 of the tile's sums.
  double finishing() const {
    const Output output = describe_output(variant, problem, config);
    if (output.plain()) return 0;
    const bool has_shortcut = output.shortcut != Shortcut::none && (!variant.wide() || variant.tile_n >= 2 * kChunk);
    return model.finish + (has_shortcut ? 0 : model.finish_branches) +
           (problem.activation.smooth() ? model.finish_curve / problem.projections() : 0) +
           (output.element_bytes == 1 ? model.finish_fp8 / problem.projections() : 0) +
           (output.element_bytes == 4 ? model.finish_fp32 : 0) +
           (problem.addend.present && !output.holds_addend && output.shortcut == Shortcut::none ? kUnheldAddend : 0) +
           (output.aligned ? 0 : kUnalignedOutput);
  }

  /// The tensor cores' time for a step, with the additions that they do not hide.
  double multiplying() const {
    const int scaling = variant.sum == Sum::group_scaled ? 3 : variant.sum == Sum::block_scaled ? 1 : 0;
    const double width = variant.tile_n * variant.tile_m / 128.0;
    const int parts = variant.wide() && variant.sum == Sum::chained ? 1 : variant.columns() / variant.part_columns();
    if (variant.wide())
      return slower(model.wide_step + model.wide_step_scaled * scaling,
                    (model.wide_step_per_column + model.scaling_per_column * scaling) * width +
                        (model.scaling_per_part * scaling + model.wide_per_part) * parts);
    if (variant.widens()) {
      const double tensor = model.widen_per_column * width * variant.token_boxes();
      const double own = (model.widen_tiled_work * widening() + adding_spans()) * variant.tile_n / kWgmmaRows;
      return slower(tensor + model.widen_tiled_unhidden * own,
                    variant.rows() == kWgmmaRows ? model.widen_lone_latency * widening() : own);
    }
    if (variant.rows() == kWgmmaRows)
      return model.lone_step + (model.lone_step_per_token + model.lone_scaling_per_token * scaling) * variant.tile_m;
    return slower(model.turned_step * parts,
                  (model.turned_step_per_column + model.turned_scaling_per_column * scaling) * width +
                      (variant.takes_turns() ? model.turned_per_part * parts : model.turned_series));
  }

  /// `wide` and `turned`.
  double tiled() const {
    const double width = variant.tile_n * variant.tile_m / 128.0,
                 busy = std::min(1.0, all_tiles / tiles / multiprocessors);
    const double math = multiplying() * (1 + model.power_slowdown * busy);
    const double latency = model.load_latency + (items.down * items.across > 1 ? model.pair_latency : 0);
    const double zero_rows = items.across > 1 && problem.m > variant.tile_m && !problem.segmented()
                                 ? round_up(problem.m, variant.tile_m) - problem.m
                                 : 0;
    const double load_per_row = variant.rows() == kWgmmaRows ? model.lone_load_per_row : model.tiled_load_per_row;
    const double loads = slower(std::max(straddling(), load_per_row * if_widened(model.widen_tiled_loads_cost) *
                                                           (variant.tile_n + model.token_load_cost * token_rows)) +
                                    model.zero_row * zero_rows,
                                steps > config.stages || tiles > 1 ? latency / (config.stages - 1) : 0);
    const bool one_row_of_tiles = items.along_m * items.down == 1;
    const double rows_from_l2 =
        weight_rows * lines_of(problem.weights[0].b) * (items.down > 1 ? model.shared_weights_cost : 1) +
        token_rows * lines_of(problem.a) * (one_row_of_tiles ? model.common_tokens_cost : model.tokens_cost) *
            (items.across > 2   ? model.tokens_by_four_cost
             : items.across > 1 ? model.shared_tokens_cost
                                : 1);
    // Clusters crowd into some GPCs, whose ports to L2 are then as busy as with a full grid.
    const double crowding = items.cluster > 1 && busy > 0.5 ? busy + (1 - busy) * model.crowding : busy;
    const double from_l2 = model.l2_per_row * if_widened(model.widen_tiled_l2_cost) * rows_from_l2 *
                           std::pow(crowding, model.crowding_power) * (tiles > 1 ? model.later_waves_l2_cost : 1) *
                           (config.splits > 1 && !splits_last_wave ? model.split_l2_cost : 1) *
                           (1 + model.readers_cost * std::log2(std::clamp(items.along_m, 1, 8)));
    // A long product runs at the power limit, where each row from L2 costs some of the clock.
    const double rows_moved =
        weight_rows * lines_of(problem.weights[0].b) / items.down + token_rows * lines_of(problem.a) / items.across;
    const double heat = (tiles > 1 ? model.power_per_row : model.one_wave_power_per_row) * rows_moved * busy *
                        if_widened(model.widen_tiled_heat_cost);
    const double step = slower(slower(math, loads), from_l2) + model.l2_never_hidden * from_l2 + heat;
    const double between = if_widened(model.widen_tiled_between_cost) *
                           (variant.wide() ? model.wide_tile + model.wide_tile_per_column * width
                                           : model.turned_tile + model.turned_tile_per_column * width);
    // `turned` leaves a tile's stores to the producer, and the next tile's steps must be long enough to hide them.
    const double unhidden_stores =
        variant.turned() ? model.unhidden_store_per_column * width * std::max(0.0, 1 - steps / 4) : 0;
    const double finish = finishing() * width *
                          (variant.wide()            ? 1
                           : variant.row_parts() > 1 ? model.two_part_finish_cost
                                                     : model.turned_finish_cost);
    // In a last wave that is not full, the blocks that are left run faster.
    const double idle = tiles - all_tiles / config.blocks;
    const double waves = splits_last_wave ? tiles - model.split_wave_gain - model.last_wave_gain * (idle - 0.5)
                                          : tiles - (tiles > 1 ? model.last_wave_gain * idle : 0);
    const double work = waves * steps * step + (tiles - 1) * (between + unhidden_stores + finish);

    const double start = variant.wide()                 ? model.wide_start
                         : variant.rows() == kWgmmaRows ? model.lone_start
                                                        : model.turned_start;
    const double drain =
        (variant.wide() ? model.drain_per_column : model.turned_drain_per_column) * width * tokens / variant.tile_m;
    double time = start * if_widened(model.widen_tiled_start_cost) +
                  slower(work, memory() * (tiles > 1 ? 1 : model.one_wave_memory_cost)) + drain +
                  finish * model.last_finish_cost + model.tiled_per_block * config.blocks -
                  head_start(1, model.tiled_head_start, model.tiled_whole_head_start);
    if (tokens <= kWarpRows && variant.wide()) time += model.few_tokens;
    // Few tokens give such tall tiles to only some multiprocessors, which cannot keep memory as busy as all would.
    if (problem.m <= kWgmmaRows && variant.turned() && variant.rows() > kWgmmaRows)
      time += model.turned_few_tokens_cost * memory();
    if (config.splits > 1)
      time += model.split_start + model.split_per_column * width * std::log2(config.splits);
    else if (items.cluster > 1)
      time += items.cluster > 2 ? model.square_start : model.pair_start;
    return time;
  }

  double skinny() const {
    constexpr double kClusterWaste = 0.0155, kSecondWave = 0.28;  // a cluster must fit in one GPC
    const int resident = variant.resident_blocks(), warpgroups = variant.tile_n / kWgmmaRows;
    const double fill =
        config.blocks / (multiprocessors * (1 - kClusterWaste * (items.cluster > 2 ? items.cluster + 4 : 0)));
    double together = std::ceil(fill);  // on the busiest multiprocessor
    if (together < resident) together += model.doubling_up * std::pow(fill / together, 4);

    const double latency =
        model.step_latency + model.step_latency_per_token * variant.tile_m +
        (widens_lightly()   ? model.widen_light_latency
         : variant.widens() ? model.widen_skinny_latency * widening() +
                                  model.widen_skinny_latency_per_token * variant.tile_m + adding_spans()
                            : 0);
    const double own = model.step_work +
                       (widens_lightly()   ? model.widen_light_work
                        : variant.widens() ? model.widen_skinny_work * widening() + adding_spans()
                                           : 0) +
                       (variant.scales_steps() ? model.scaling_per_token * variant.tile_m : 0);
    const double tensor = model.widen_skinny_per_token * variant.tile_m / 2 * variant.token_boxes();
    const double work = slower(warpgroups * (variant.widens() ? slower(own, tensor) : own),
                               std::max(straddling(), model.load_per_row * (config.tile_n + token_rows)));
    const double from_l2 = if_widened(model.widen_skinny_l2_cost) * all_tiles * steps *
                           (model.l2_weight_cost * weight_rows + token_rows) * kRowBytes / model.l2_mb_per_us / 1e6;
    const double epilogue = model.skinny_tile + model.skinny_tile_per_token * if_widened(model.widen_skinny_tile_cost) *
                                                    tokens * (1 + model.skinny_finish_cost * finishing());
    const double busiest =
        tiles * slower(steps * latency + epilogue, together * (steps * work + model.epilogue_not_hidden * epilogue));

    double time = model.skinny_start +
                  slower(busiest, slower(memory() * model.skinny_memory_cost, from_l2) *
                                      (1 + model.unevenness * (together * tiles * multiprocessors / all_tiles - 1))) *
                      (fill > resident ? 1 + kSecondWave : 1);
    if (resident == 1) time += model.skinny_lone_start;
    if (items.cluster > 1)
      time += if_widened(model.widen_skinny_exchange_cost) *
              (model.exchange + model.exchange_per_token * tokens * warpgroups * together);
    if (config.blocks > 2 * multiprocessors && fill <= resident)
      time -= model.stagger_gain * -std::expm1(-steps / model.stagger_steps);
    time += model.narrow_rows * (variant.tile_n - config.tile_n) / kWgmmaRows;
    return time + model.skinny_per_block * config.blocks -
           head_start(resident, model.skinny_head_start, model.skinny_whole_head_start);
  }

  /// Of the launch that quantises an fp32 output by groups, where the epilogue cannot.
  double second_pass() const {
    constexpr double kLaunch = 4, kBytesEach = 9, kBytesPerUs = 3e6;
    if (!problem.out_group_scales.present || holds_whole_groups(variant, problem, config)) return 0;
    return kLaunch + kBytesEach * segments.entries * segments.rows * problem.n / kBytesPerUs;
  }

  const CostModel& model;
  const Variant& variant;
  const Problem& problem;
  const Config& config;
  const DeviceInfo& device;
  Items items;
  double multiprocessors;
  bool splits_last_wave;
  double steps;  // for each tile
  Segments segments;
  double all_tiles, tiles;                 // in all, and for each block
  double tokens, token_rows, weight_rows;  // the last two count a step's rows of 128 bytes
};

}  // namespace

double estimate_microseconds(const Variant& variant, const Problem& problem, const DeviceInfo& device,
                             const Config& config, const CostModel& model) {
  const Launch launch(variant, problem, device, config, model);
  return (variant.skinny() ? launch.skinny() : launch.tiled()) + launch.second_pass();
}

}  // namespace gemm8::detail::hopper
