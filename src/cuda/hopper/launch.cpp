#include "cuda/hopper/launch.h"

#include <algorithm>

#include "core/text.h"
#include "cuda/hopper/geometry.h"
#include "cuda/runtime.h"

namespace gemm8::detail::hopper {
namespace {

constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // bytes

struct Extent {
  int rows, cols;
  int strips = 0;  // if set, the third axis walks strips of `cols` columns and not the batch
  bool swizzled = true;
};

void encode_map(Params& params, MapIndex map, const Matrix& matrix, Extent whole, Extent box) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(cuda::driver_function("cuTensorMapEncodeTiled"));
  const Batch& batch = params.problem.batch;
  const BatchAxis entries(matrix, batch);
  for (int axis = 0; axis < batch.rank && entries.stride != 0; ++axis)
    params.batch_steps[map][axis] = static_cast<int>(matrix.batch_strides[axis] / entries.stride);

  const cuuint64_t size = size_of(matrix.dtype);
  const cuuint64_t pitch = whole.rows > 1 ? matrix.row_stride * size : round_up(whole.cols * size, 16);
  const cuuint64_t sizes[]{cuuint64_t(whole.cols), cuuint64_t(whole.rows),
                           cuuint64_t(whole.strips ? whole.strips : entries.last + 1)};
  const cuuint64_t strides[]{pitch, whole.strips          ? whole.cols * size
                                    : entries.stride != 0 ? entries.stride * size
                                                          : pitch};
  const cuuint32_t box_sizes[]{cuuint32_t(box.cols), cuuint32_t(box.rows), cuuint32_t(std::max(box.strips, 1))},
      unit_steps[]{1, 1, 1};
  const CUtensorMapDataType type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                               : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUtensorMapSwizzle swizzle = !box.swizzled            ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box.cols * size == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                              : CU_TENSOR_MAP_SWIZZLE_64B;
  const CUresult status = encode(&params.maps[map], type, 3, matrix.data, sizes, strides, box_sizes, unit_steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) refuse("the driver refused a tensor map with error ", int{status}, ".");
}

void describe_tokens(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  Source& source = params.sources[0];
  source.multicast = config.share == Share::tokens;
  source.boxes = source.multicast || variant.widens() ? 2 : 1;
  // TMA is slow to fill rows past the edge with zeros, and there is no need: whatever those rows hold reaches only
  // sums that are never stored. So a ragged last tile gets a smaller box.
  const Extent box{source.multicast ? variant.tile_m / 2 : std::min(variant.tile_m, problem.m),
                   kRowBytes / size_of(variant.a)};
  source.bytes = source.boxes * box.rows * kRowBytes;
  Box &first = source.box[0], &second = source.box[1];

  first.offset = params.shared.tokens_in_stage;
  first.map = kTokenMap;
  encode_map(params, kTokenMap, problem.a, {problem.m, problem.k}, box);
  params.last_tile_row = INT32_MAX;
  if (const int rest = problem.m % variant.tile_m;
      rest > 0 && problem.m > variant.tile_m && !source.multicast && !problem.grouped()) {
    params.last_tile_row = problem.m - rest;
    params.last_tile_bytes = source.boxes * rest * kRowBytes;
    encode_map(params, kLastTokenMap, problem.a, {problem.m, problem.k}, {rest, box.cols});
  }
  second = first;
  second.offset += (source.multicast ? box.rows : variant.tile_m) * kRowBytes;
  if (source.multicast)
    second.row = box.rows;
  else
    second.col = box.cols;
}

void describe_weights(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  Source& source = params.sources[1];
  source.multicast = config.share == Share::weights;
  source.boxes = source.multicast || problem.gated() ? 2 : 1;
  source.bytes = config.tile_n * kRowBytes;
  source.read_once = problem.grouped() ? 3 * (problem.m / problem.batch.count) <= 2 * variant.tile_m
                                       : Items(variant, problem, config).along_m == 1 &&
                                             (problem.batch.rank == 0 || problem.weights[0].b.batch_strides[0]);
  const Extent box{config.tile_n / source.boxes, variant.step_k()};
  for (int side = 0; side < problem.projections(); ++side) {
    Matrix b = problem.weights[side].b;
    if (variant.row_major) std::swap(b.row_stride, b.col_stride);
    encode_map(params, side ? kUpMap : kWeightMap, b,
               variant.row_major ? Extent{problem.k, kStrip, problem.n / kStrip} : Extent{problem.n, problem.k},
               variant.row_major ? Extent{box.cols, kStrip, box.rows / kStrip} : box);
  }
  source.constant = problem.constant_b;
  source.box[0].map = kWeightMap;
  source.box[1].map = problem.gated() ? kUpMap : kWeightMap;
  source.box[1].row = problem.gated() ? 0 : box.rows;
  source.box[1].offset = box.rows * kRowBytes;
}

int steps_in(const Params& params, float share) {
  return static_cast<int>(share * static_cast<float>(params.schedule.steps_each));
}

void describe_release(Params& params) {
  const Problem& problem = params.problem;
  // Under a limit on the SMs, the next kernel would settle on those that were left free.
  const float overlap = problem.limits_blocks() ? -1 : problem.overlap;
  params.opening.releases_at_once = overlap == 0;
  params.release_step = overlap > 0 ? std::min(steps_in(params, overlap), params.schedule.steps_each - 1) : -1;
}

FirstBox first_box(const Params& params, bool weights, int index, int rank) {
  const Schedule& schedule = params.schedule;
  const Source& source = params.sources[weights];
  const Box& box = source.box[source.multicast ? rank : index];
  const int tile = weights ? schedule.tile_n : schedule.tile_m, tiles = weights ? schedule.across : schedule.down;
  return {.row = box.row,
          .row_per_down = weights ? 0 : tiles * tile,
          .row_per_across = weights ? tiles * tile : 0,
          .row_per_rank = tiles > 1 ? tile : 0,
          .col = box.col,
          .batch_step = params.batch_steps[box.map][0],
          .offset = box.offset,
          .bytes = index == 0 ? source.bytes : 0,
          .map = box.map,
          .present = index < (source.multicast ? 1 : source.boxes),
          .multicast = source.multicast,
          .read_once = source.read_once,
          .constant = source.constant,
          .last_tile_row = weights ? INT32_MAX : params.last_tile_row};
}

void describe_opening(Params& params, const Variant& variant, const Config& config) {
  const Problem& problem = params.problem;
  Opening& opening = params.opening;
  const Items items(variant, problem, config);
  const int band = std::min(config.band, items.along_m);
  if (problem.grouped() || band > SmallDivisor::kLimit) return;
  const int band_items = std::min(band * items.along_n, SmallDivisor::kLimit);
  opening.items = band == items.along_m && problem.batch.rank <= 1 ? SmallDivisor::kLimit : band_items;
  opening.entry = SmallDivisor(band_items);
  opening.band = SmallDivisor(band);

  constexpr int kColumnsAtFirst = 512;  // enough for `wide` to multiply while the next stages arrive
  const int most = std::min(params.shared.stages, params.schedule.steps_each);
  opening.stages = variant.skinny() ? most : std::min(most, ceil_div(kColumnsAtFirst, variant.tile_n));
  opening.paces = opening.stages < most;
  // Promised weights go straight to the stages, and the prefetch takes the steps after those.
  opening.prefetch_begin = problem.constant_b ? params.shared.stages : 0;
  opening.prefetch_end =
      opening.prefetch_begin + (problem.prefetch < 0 ? config.prefetch_steps : steps_in(params, problem.prefetch));
  for (int rank = 0; rank < 2; ++rank)
    for (int i = 0; i < 4; ++i) params.first_boxes[rank][i] = first_box(params, i >= 2, i % 2, rank);
}

void describe_output(Params& params, const Variant& variant) {
  const Problem& problem = params.problem;
  const Matrix& out = problem.out;
  const int size = size_of(out.dtype);
  const auto aligned = [&](std::int64_t stride) { return stride * size % 16 == 0; };
  const bool whole_vectors = out.col_stride == 1 && reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0 &&
                             aligned(params.schedule.tile_n) && aligned(out.row_stride) &&
                             std::ranges::all_of(out.batch_strides, aligned) && within_tma_limits(out, problem.batch);
  params.shortcut = whole_vectors ? shortcut_for(variant, problem) : Shortcut::none;
  params.stores_by_tma = whole_vectors && !variant.skinny();
  if (!params.stores_by_tma) return;
  const auto encode = [&](MapIndex map, Extent box) { encode_map(params, map, out, {problem.m, problem.n}, box); };
  encode(kOutMap, {kWarpRows, std::min(kChunk, kRowBytes / size)});
  if (params.shortcut != Shortcut::plain) return;
  // With 16 steps, one box at a time still ends before the next tile does. A few short tiles give no such time.
  const Schedule& schedule = params.schedule;
  const bool has_time = schedule.steps_each >= (schedule.items > 2 * schedule.clusters ? 4 : 8);
  params.stores_in_flight = has_time ? ceil_div(16, schedule.steps_each) : 0;
  if (const int rest = variant.tile_n % kChunk)
    encode(kNarrowOutMap, {.rows = kWarpRows, .cols = rest, .swizzled = false});
}

}  // namespace

bool within_tma_limits(const Matrix& matrix, const Batch& batch) {
  const BatchAxis entries(matrix, batch);
  return entries.last < INT32_MAX &&
         std::max({entries.stride, matrix.row_stride, matrix.col_stride}) * size_of(matrix.dtype) < kStrideLimit;
}

void prepare(const Entry& entry) {
  cuda::check(cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytesLimit),
              "loading a kernel");
  cuda::check(cudaFuncSetAttribute(entry.function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              "loading a kernel");
}

void launch(const Entry& entry, const Problem& problem, const Config& config, const Context& context) {
  const Variant& variant = entry.variant;
  Params params{};
  params.problem = problem;
  params.schedule = make_schedule(variant, problem, config);
  params.shared = make_shared_layout(variant, problem, config);
  params.weight_rows = config.tile_n;
  params.fills_step_scales = !problem.scale_a.present || !problem.weights[0].scale.present ||
                             (problem.gated() && !problem.weights[1].scale.present);
  describe_release(params);
  describe_tokens(params, variant, config);
  describe_weights(params, variant, config);
  describe_opening(params, variant, config);
  describe_output(params, variant);
  params.schedule.row_tiles = cuda::list_row_tiles(problem, variant.tile_m, context);
  const int cluster = config.blocks / params.schedule.clusters;
  cuda::launch_kernel(entry.function,
                      {.blocks = dim3(cluster, params.schedule.clusters),
                       .threads = variant.threads(),
                       .shared_bytes = params.shared.bytes,
                       .clustered = cluster > 1,
                       .may_start_early = problem.overlap >= 0},
                      &params, context);
}

}  // namespace gemm8::detail::hopper
