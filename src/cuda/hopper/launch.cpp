#include "cuda/hopper/launch.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/four_bits.h"
#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

struct Extent {
  int rows, cols;
  int strips = 0;  // if set, the third axis walks strips of `cols` columns and not the batch
  bool swizzled = true;
};

void encode_map(Params& params, MapIndex map, const Matrix& matrix, Extent whole, Extent box) {
  const Batch& batch = params.problem.batch;
  const BatchAxis entries(matrix, batch);
  for (int axis = 0; axis < batch.rank && entries.stride != 0; ++axis)
    params.batch_steps[map][axis] = static_cast<int>(matrix.batch_strides[axis] / entries.stride);

  const std::int64_t size = size_of(matrix.dtype);
  const std::int64_t pitch = whole.rows > 1 ? matrix.row_stride * size : round_up(whole.cols * size, 16);
  const std::int64_t third_pitch = whole.strips          ? whole.cols * size
                                   : entries.stride != 0 ? entries.stride * size
                                                         : pitch;
  params.maps[map] = cuda::tensor_map(
      matrix.data, size_of(matrix.dtype), {whole.cols, whole.rows, whole.strips ? whole.strips : entries.last + 1},
      {pitch, third_pitch}, {box.cols, box.rows, std::max(box.strips, 1)}, box.swizzled);
}

/// Gives each rank its box, for an operand that several blocks load in `pieces`. Ranks that differ only in `bits` share
/// it.
void share_out(Source& source, const std::array<Box, kMulticastRanks>& pieces, unsigned bits) {
  for (unsigned rank = 0; rank < kMulticastRanks; ++rank) {
    Box& box = source.box[rank] = pieces[(rank & bits) >> std::countr_zero(bits)];
    for (unsigned other = 0; other < kMulticastRanks; ++other)
      box.receivers |= ((rank ^ other) & ~bits) == 0 ? 1 << other : 0;
  }
  source.multicast = true;
  source.boxes = 1;
}

void describe_tokens(Params& params, const Variant& variant) {
  const Problem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  Source& source = params.sources[0];
  const int pieces = schedule.sharers > 1 ? schedule.across : 1;
  // TMA is slow to fill rows past the edge with zeros, and there is no need: whatever those rows hold reaches only
  // sums that are never stored. So a ragged last tile gets a smaller box.
  const int rows = std::min(variant.tile_m, problem.m);
  const int along_k = variant.token_boxes(), along_m = ceil_div(pieces, along_k);
  const Extent box{along_m > 1 ? round_up(ceil_div(rows, along_m), kSwizzleRows) : rows,
                   format_of(variant.a).elements_in(kRowBytes)};
  params.last_tile_row = INT32_MAX;
  if (problem.gathered.present) {
    params.gathered = {reinterpret_cast<const int*>(problem.gathered.data), problem.a_rows - 1};
    return;
  }
  source.boxes = along_k;
  source.bytes = along_k * along_m * box.rows * kRowBytes;
  encode_map(params, kTokenMap, problem.a, {problem.m, problem.k}, box);
  const auto box_at = [&](int row, int half) {
    return Box{static_cast<std::int16_t>(row), static_cast<std::int16_t>(half * box.cols),
               static_cast<std::uint16_t>(params.shared.tokens_in_stage + (half * variant.tile_m + row) * kRowBytes),
               kTokenMap, 0};
  };
  if (pieces > 1) {
    std::array<Box, kMulticastRanks> boxes{};
    for (int i = 0; i < pieces; ++i)  // the last ones may overlap
      boxes[i] = box_at(std::min(i / along_k * box.rows, round_up(rows, kSwizzleRows) - box.rows), i % along_k);
    return share_out(source, boxes, (pieces - 1) * schedule.down);
  }
  source.box[0] = box_at(0, 0);
  source.box[1] = box_at(0, 1);
  if (const int rest = problem.m % variant.tile_m; rest > 0 && problem.m > variant.tile_m && !problem.segmented()) {
    params.last_tile_row = problem.m - rest;
    params.last_tile_bytes = source.boxes * rest * kRowBytes;
    encode_map(params, kLastTokenMap, problem.a, {problem.m, problem.k}, {rest, box.cols});
  }
}

/// The few blocks that need a weight read it at about the same time. Left in L2 for longer, a layer's weights would
/// push out all else, and the small kernels around the product would wait on memory for their code and terms.
/// Over more waves the blocks drift apart, and a late one would have to read the weight from memory again.
bool weights_pass_once(const Variant& variant, const Problem& problem, const Config& config) {
  constexpr int kMostReaders = 4, kMostWaves = 3;
  if (problem.segmented()) return 3 * problem.usual_rows() <= 2 * variant.tile_m;  // so few experts have a second tile
  if (problem.batch.rank > 0 && !problem.weights[0].b.batch_strides[0]) return false;
  const Items items(variant, problem, config);
  const bool keep_in_step = items.count * items.cluster <= std::int64_t{kMostWaves} * config.blocks;
  return items.along_m <= (keep_in_step ? std::min(kMostReaders, config.band) : 1);
}

void describe_weights(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  Source& source = params.sources[1];
  const bool multicast = params.schedule.down > 1;
  source.boxes = multicast || problem.gated() ? 2 : 1;
  source.bytes = config.tile_n * variant.weight_row_bytes();
  source.read_once = weights_pass_once(variant, problem, config);
  const Extent box{config.tile_n / source.boxes, variant.weight_row_bytes() / size_of(variant.b)};
  const int columns = variant.four_bits() ? ceil_div(problem.k, kChunkCodes) * kChunkBytes : problem.k;
  for (int side = 0; side < problem.projections(); ++side) {
    Matrix b = problem.weights[side].b;
    if (variant.row_major) std::swap(b.row_stride, b.col_stride);
    encode_map(params, side ? kUpMap : kWeightMap, b,
               variant.row_major ? Extent{problem.k, kStrip, problem.n / kStrip} : Extent{problem.n, columns},
               variant.row_major ? Extent{box.cols, kStrip, box.rows / kStrip} : box);
  }
  source.constant = problem.constant_b;
  source.box[0].map = kWeightMap;
  source.box[1].map = problem.gated() ? kUpMap : kWeightMap;
  source.box[1].row = static_cast<std::int16_t>(problem.gated() ? 0 : box.rows);
  source.box[1].offset = box.rows * variant.weight_row_bytes();
  if (multicast) share_out(source, {source.box[0], source.box[1]}, 1);
}

int steps_in(const Params& params, float share) {
  return static_cast<int>(share * static_cast<float>(params.schedule.steps_each));
}

void describe_release(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  // Under a limit on the SMs, the next kernel would settle on those that were left free.
  const float overlap = problem.limits_blocks() ? -1 : problem.overlap;
  params.first_loads.releases_at_once = overlap == 0;
  params.release_step = overlap > 0 ? std::min(steps_in(params, overlap), params.schedule.steps_each - 1) : -1;
  if (overlap != 0 || !decodes_in_a_chain(problem)) return;
  // A kernel that starts early fills its ring while this one still needs all of memory's rate, and has nothing left to
  // ask for in the gap between the two. So it starts about when this one's last loads are on their way.
  constexpr int kBytesLeft = 8 << 20;
  const int step = params.schedule.steps_each - kBytesLeft / weight_bytes_in_step(variant, config);
  if (step <= 0 && params.schedule.entries <= params.schedule.clusters) return;
  params.first_loads.releases_at_once = false;
  params.release_step = std::clamp(step, 0, params.schedule.steps_each - 1);
}

FirstBox first_box(const Params& params, bool weights, int index, int rank) {
  const Schedule& schedule = params.schedule;
  const Source& source = params.sources[weights];
  const Box& box = source.box[source.multicast ? rank : index];
  const int tile = weights ? schedule.tile_n : schedule.tile_m, tiles = weights ? schedule.across : schedule.down;
  const int place = weights ? rank / schedule.down : rank % schedule.down;
  const bool multicasts = schedule.sharers > 1;  // otherwise the cluster may have more ranks than there are boxes
  return {.row = box.row + (multicasts && tiles > 1 ? place * tile : 0),
          .row_per_down = weights ? 0 : tiles * tile,
          .row_per_across = weights ? tiles * tile : 0,
          .row_per_rank = !multicasts && tiles > 1 ? tile : 0,
          .col = box.col,
          .batch_step = params.batch_steps[box.map][0],
          .offset = box.offset,
          .bytes = index == 0 ? source.bytes : 0,
          .map = box.map,
          .receivers = box.receivers,
          .present = index < source.boxes,
          .read_once = source.read_once,
          .constant = source.constant,
          .last_tile_row = weights ? INT32_MAX : params.last_tile_row};
}

/// See `read_ahead`.
void describe_reading_ahead(Params& params, const Variant& variant, const Config& config) {
  constexpr int kBytesAtFirst = 6 << 20, kBytesInL2 = 8 << 20;
  constexpr int kBytesIn16Ns = 70'000;  // somewhat above memory's rate, since a sleep lasts longer than it is asked to
  FirstLoads& first_loads = params.first_loads;
  const int bytes = weight_bytes_in_step(variant, config);
  const auto at_most_255 = [](int count) { return static_cast<std::uint8_t>(std::min(count, 255)); };
  first_loads.stages =
      std::clamp((kBytesAtFirst + bytes / 2) / bytes, 1, std::min(params.shared.stages, params.schedule.steps_each));
  first_loads.prefetch_steps = std::min(first_loads.prefetch_steps, first_loads.stages);
  first_loads.early_steps = at_most_255(params.shared.stages + kBytesInL2 / bytes);
  first_loads.pause_16ns = at_most_255(bytes / kBytesIn16Ns);
}

void describe_first_loads(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  FirstLoads& first_loads = params.first_loads;
  const Items items(variant, problem, config);
  const int band = std::min(config.band, items.along_m);
  if (problem.bounded() || band > SmallDivisor::kLimit) return;
  const int band_items = std::min(band * items.along_n, SmallDivisor::kLimit);
  first_loads.entries = band == items.along_m && problem.batch.rank <= 1 ? SmallDivisor::kLimit : band_items;
  if (params.schedule.whole_entries > 0) first_loads.entries /= 2;  // each has two tiles
  first_loads.batch_entry = SmallDivisor(band_items);
  first_loads.band = SmallDivisor(band);

  constexpr int kColumnsAtFirst = 512;  // enough for `wide` to multiply while the next stages arrive
  const int most = std::min(params.shared.stages, params.schedule.steps_each);
  first_loads.stages = variant.skinny()
                           ? std::min(most, std::max(4, kBytesInFlight / weight_bytes_in_step(variant, config)))
                           : std::min(most, ceil_div(kColumnsAtFirst * 128, variant.tile_m * variant.tile_n));
  first_loads.paces = first_loads.stages < most;
  first_loads.prefetch_steps = problem.prefetch < 0 ? config.prefetch_steps : steps_in(params, problem.prefetch);
  if (variant.skinny() && problem.constant_b && decodes_in_a_chain(problem))
    describe_reading_ahead(params, variant, config);
  for (int rank = 0; rank < kMulticastRanks; ++rank)
    for (int i = 0; i < 4; ++i) params.first_boxes[rank][i] = first_box(params, i >= 2, i % 2, rank);
}

void describe_terms(Params& params) {
  const Problem& problem = params.problem;
  Terms& terms = params.terms;
  const auto place = [&](int term, const Matrix& matrix) {
    terms.places[term] = reinterpret_cast<const char*>(&matrix) - reinterpret_cast<const char*>(&problem);
  };
  const auto add_scale = [&](int term, const ScaleGrid& scale) {
    place(term, scale);
    terms.vectors[term] = {
        scale.present ? scale.data : nullptr,       4 * scale.row_stride, 4 * scale.col_stride, scale.first_row,
        static_cast<std::uint8_t>(scale.row_shift), scale.dtype,          scale.value};
  };
  add_scale(kTokenScales, problem.scale_a);
  for (int side = 0; side < 2; ++side) {
    const Matrix& bias = problem.weights[side].bias;
    add_scale(kWeightScales + side, problem.weights[side].scale);
    place(kBiases + side, bias);
    Vector& vector = terms.vectors[kBiases + side];
    vector.data = bias.present ? bias.data : nullptr;
    vector.row_pitch = bias.col_stride * size_of(bias.dtype);
    vector.dtype = bias.dtype;
  }
  place(kOut, problem.out), place(kAddend, problem.addend);
  terms.destination = Destination(problem, 0, problem.out_scale.value);
  terms.out_scale = problem.out_scale.present ? reinterpret_cast<const float*>(problem.out_scale.data) : nullptr;
}

void describe_stores(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  const auto starts_aligned = [](const Matrix& matrix) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
  };
  Output& output = params.output = describe_output(variant, problem, config);
  output.aligned &= starts_aligned(problem.out);
  output.addend_alike &= starts_aligned(problem.addend);
  output.holds_addend &= output.addend_alike;
  if (!output.aligned || (problem.addend.present && !output.addend_alike)) output.shortcut = Shortcut::none;
  if (variant.skinny()) return;

  const Extent whole{problem.m, problem.n}, box{outbox_rows(variant), output.box_columns};
  const int rest = output.plain() ? schedule.tile_n % output.box_columns : 0;
  if (output.aligned) encode_map(params, kOutMap, problem.out, whole, box);
  if (rest) encode_map(params, kNarrowOutMap, problem.out, whole, {.rows = kWarpRows, .cols = rest, .swizzled = false});
  if (output.holds_addend) encode_map(params, kAddendMap, problem.addend, whole, box);
  output.has_narrow_box = rest > 0;

  // With 16 steps, one box at a time still ends before the next tile does. A few short tiles give no such time. An
  // addend can be loaded only once the stores are done, so they must hurry, and only the producer knows when they are.
  const int steps = schedule.steps(0, 0).count;
  const bool has_time = steps >= (schedule.entries > 2 * schedule.clusters ? 4 : 8);
  if (output.holds_addend)
    output.stores_in_flight = ceil_div(48, steps);
  else if (variant.turned())
    output.stores_in_flight = 1;
  else if (has_time && output.aligned && !output.reuses_slots)
    output.stores_in_flight = ceil_div(16, steps);
  output.addend_pause_ns = std::min(std::max(steps - 8, 0), 32) * variant.tile_n / 16;
}

}  // namespace

void launch(const Entry& entry, const Problem& problem, const Config& config, const Context& context) {
  const Variant& variant = entry.variant;
  Params params{};
  params.problem = problem;
  params.schedule = make_schedule(variant, problem, config);
  params.shared = make_shared_layout(variant, problem, config);
  if (variant.four_bits()) params.groups = make_group_layout(variant, problem);
  params.weight_rows = config.tile_n;
  params.fills_step_scales = !problem.scale_a.present || !problem.weights[0].scale.present ||
                             (problem.gated() && !problem.weights[1].scale.present);
  describe_release(params, variant, config);
  describe_tokens(params, variant);
  describe_weights(params, variant, config);
  if (problem.gathered.present) params.maps[kTokenMap] = params.maps[kWeightMap];  // every block prefetches it
  describe_first_loads(params, variant, config);
  describe_terms(params);
  describe_stores(params, variant, config);
  params.schedule.list = cuda::list_work(problem, variant.tile_m, context);
  const int cluster = config.blocks / params.schedule.clusters;
  cuda::launch_kernel(entry.function,
                      {.blocks = dim3(cluster, params.schedule.clusters),
                       .threads = variant.threads(),
                       .shared_bytes = params.shared.bytes,
                       .clustered = cluster > 1,
                       .may_start_early = params.problem.overlap >= 0},
                      &params, context);
}

}  // namespace gemm8::detail::hopper
