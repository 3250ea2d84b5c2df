// The sum over K: a consumer warpgroup turns stages into one tile's accumulators.
//
// wgmma is asynchronous, and its FP8 accumulator keeps too few bits for a long sum. So most variants *promote*: each
// step's four wgmmas sum into a fresh `partial`, which ordinary fp32 additions then add to the `total`. While a
// warpgroup adds, the tensor cores need other work, and the loops below differ in where that comes from:
//
//   chain              no promotion, so the wgmmas simply queue up
//   take_turn          from the block's other warpgroup, whose step takes long enough
//   promote_in_series   from this warpgroup's next step, which sums into a second `partial`
//   widen_and_...      the same two ways, for weights that pass through registers to be widened
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/widen.cuh"

namespace gemm8::detail::hopper {

template <class V>
class MainLoop {
  static constexpr Variant kVariant = V::variant();
  static constexpr bool kWide = kVariant.wide(), kScaled = kVariant.scales_steps();
  static constexpr DType kRowType = kWide ? kVariant.a : kVariant.b, kColumnType = kWide ? kVariant.b : kVariant.a;
  static constexpr int kRows = kVariant.rows(), kColumns = kVariant.columns();
  static constexpr int kPartColumns = kVariant.part_columns();
  static constexpr int kGranule = kVariant.scale_granule();
  static constexpr bool kChained = kVariant.sum == Sum::chained, kWidens = kVariant.widens();

  static constexpr ptx::Transposed kTransposed = !kVariant.row_major ? ptx::Transposed::neither
                                                 : !kWide            ? ptx::Transposed::rows
                                                                     : ptx::Transposed::columns;
  // In a transposed tile, each element of K is a whole row further on.
  static constexpr int kRowsAlongK = kTransposed == ptx::Transposed::rows ? kStrip : 1,
                       kColumnsAlongK = kTransposed == ptx::Transposed::columns ? kStrip : 1;

  using Product = std::conditional_t<kVariant.a == DType::int8, int, float>;
  using Partial = Product[kPartColumns / 2];

 public:
  using Accumulator = std::conditional_t<kChained, Product, float>;
  using Accumulators = Accumulator[kColumns / 2];

  __device__ explicit MainLoop(const Block& block)
      : block_(block),
        ring_(block.stage_ring()),
        rows_(block.base + (kWide ? block.params.shared.tokens_in_stage : 0) +
              warp_index() / 4 * kWgmmaRows * kRowBytes),
        columns_(block.base + (kWide ? 0 : block.params.shared.tokens_in_stage),
                 kColumnsAlongK > 1 ? kStrip * kRowBytes : 16),
        // A stage is refilled by every block that multicasts to it, so the first lanes each tell one of them.
        release_(ptx::in_block(ring_.empty(), block.rank ^ min(lane_index(), block.sharers() - 1))),
        releases_(lane_index() < block.sharers()) {
    if constexpr (kScaled) ptx::pin(row_);  // or the compiler reads the thread's index anew in every step
  }

  /// Whether the caller *opens* each tile: runs its first step by a call of its own. That step overwrites `total` only
  /// when its wgmmas are done, so the previous tile's epilogue can still read `total` while they run.
  static constexpr bool kOpens = kVariant.takes_turns() && !kChained;

  /// A tile's first step. Before a range of `total`'s columns is overwritten, it calls `vacate<First, End>()`.
  template <class Vacate>
  __device__ __forceinline__ void open(Accumulators& total, Steps steps, Vacate&& vacate) {
    stage_ = next_stage();
    scales_ = scales_in(stage_.slot);
    take_turn<true>(total, steps.count == 1, vacate);
  }
  __device__ __forceinline__ void open(Accumulators& total, Steps steps) { open(total, steps, Idle{}); }

  /// All the steps, or those after `open`.
  __device__ __forceinline__ void run(Accumulators& total, Steps steps) {
    if constexpr (kOpens) {
#pragma unroll 1
      for (int left = steps.count - 1; left > 0; --left) take_turn<false>(total, left == 1, Idle{});
      scales_ = {};  // or the compiler keeps them through the epilogue, which needs the registers
    } else {
#pragma unroll
      for (Accumulator& sum : total) sum = 0;
      if constexpr (kChained && kWidens)
        widen_and_chain(total, steps.count);
      else if constexpr (kChained)
        chain(total, steps.count);
      else if constexpr (kWidens)
        widen_and_promote(total, steps.count);
      else
        promote_in_series(total, steps.count);
    }
  }

 private:
  struct Idle {
    template <int First, int End>
    __device__ void operator()() const {}
  };

  /// A step's scales for this thread's two rows, and for the columns. If each column has its own there are too many
  /// for registers, so they are read from shared memory as they are used.
  struct Scales {
    float top, bottom;
    float granules[kWide && kGranule > 1 ? kColumns / kGranule : 1];
    SharedAddress columns;
  };

  /// A full stage. It carries its descriptors, so that they are worked out while earlier wgmmas run.
  struct Stage {
    int slot;
    ptx::TileDescriptor rows, columns;
  };

  __device__ Stage next_stage() {
    const unsigned offset = ring_.slot() * block_.params.shared.stage_bytes;
    const Stage stage{ring_.slot(), rows_ + offset, columns_ + offset};
    ring_.wait_until_full();
    ring_.advance();
    return stage;
  }

  __device__ void release(int slot) const {
    if (releases_) ptx::arrive_in_cluster(release_ + slot * Ring::kSlotBytes);
  }

  template <int First, int Registers>
  __device__ __forceinline__ static void multiply(Product (&sums)[Registers], const Stage& stage, bool accumulate) {
    const ptx::TileDescriptor rows = stage.rows + (kWide || First == 0 ? 0 : kRows * kRowBytes);
    const ptx::TileDescriptor columns = stage.columns + (kWide ? First * kRowBytes : 0);
    ptx::wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32)
      ptx::wgmma<kRowType, kColumnType, kTransposed>(sums, rows + byte * kRowsAlongK, columns + byte * kColumnsAlongK,
                                                     accumulate || byte > 0);
    ptx::wgmma_commit();
  }

  /// Starts the step's sum for the part that begins at column `First`.
  template <int First = 0>
  __device__ __forceinline__ static void start(Partial& partial, const Stage& stage) {
    ptx::pin(partial);
    multiply<First>(partial, stage, false);
  }

  __device__ __forceinline__ Scales scales_in(int slot) const {
    Scales scales{};
    if constexpr (kScaled) {
      const float* all = ptx::shared_pointer<float>(block_.step_scales(slot));
      const int row = row_[0];
      if constexpr (kVariant.turned())  // a part's rows all have one scale
        scales.top = all[row / kWgmmaRows], scales.bottom = all[(kVariant.row_parts() - 1) * 2 + row / kWgmmaRows];
      else
        scales.top = all[row], scales.bottom = all[row + 8];
      if constexpr (kWide && kGranule > 1) {
#pragma unroll
        for (int i = 0; i < kColumns / kGranule; ++i) scales.granules[i] = all[kRows + i];
      }
      scales.columns = block_.step_scales(slot) + 4 * kVariant.row_scales() + lane_index() % 4 * 8;
    }
    return scales;
  }

  /// Waits for `partial`, leaving the `Later` commits of wgmmas that followed it in flight. Adds it, scaled, to the
  /// columns of `total` from `First` on, or overwrites them if it `Opens` the tile. After the last columns, no wgmma
  /// reads the stage any more, so it is freed.
  template <int Later, int First = 0, bool Opens = false>
  __device__ __forceinline__ void promote(Accumulators& total, Partial& partial, const Scales& scales, int slot) const {
    constexpr bool kReadsStage = kScaled && kGranule == 1, kFrees = First + kPartColumns == kColumns;
    // With a scale for each of wgmma's columns, `turned` works out its factors while the wgmmas still run.
    constexpr bool kPrepares = kScaled && kVariant.turned();
    float prepared[kPrepares ? kPartColumns / 4 : 1];
    if constexpr (kPrepares) {
#pragma unroll
      for (int i = 0; i < kPartColumns / 4; i += 2) {
        const float2 pair = ptx::load_pair(scales.columns + 16 * i);
        const float of_weights = First == 0 ? scales.top : scales.bottom;
        prepared[i] = pair.x * of_weights, prepared[i + 1] = pair.y * of_weights;
      }
      ptx::pin(prepared);
    }
    ptx::wgmma_wait<Later>();
    ptx::pin(partial);
    if (kFrees && !kReadsStage) release(slot);
#pragma unroll
    for (int i = 0; i < kPartColumns / 2; i += 4) {
      const int column = First + 2 * i;
      const float granule = kWide && kGranule > 1 ? scales.granules[column / kGranule] : 1;
      const float2 pair = kReadsStage ? ptx::load_pair(scales.columns + 4 * column) : float2{granule, granule};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float factor = kPrepares ? prepared[i / 2 + j % 2]
                             : kScaled ? (j & 2 ? scales.bottom : scales.top) * (j & 1 ? pair.y : pair.x)
                                       : 1;
        float& sum = total[column / 2 + j];
        sum = partial[i + j] * factor + (Opens ? 0 : sum);
      }
    }
    if (Opens) ptx::pin(total);  // otherwise the compiler delays this copy, keeps both arrays alive, and spills
    if (kFrees && kReadsStage) {
      __syncwarp();
      release(slot);
    }
  }

  __device__ __forceinline__ void chain(Accumulators& total, int left) {
    ptx::pin(total);
    int previous = -1;
#pragma unroll 1
    do {
      const Stage stage = next_stage();
      multiply<0>(total, stage, true);
      ptx::wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = stage.slot;
    } while (--left > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(total);
    release(previous);
  }

  /// One step, in which one warpgroup adds while the other multiplies. That leaves no slack, so the wait for the next
  /// stage and the reads of its scales happen while this warpgroup's own wgmmas are in flight.
  template <bool Opens, class Vacate>
  __device__ __forceinline__ void take_turn(Accumulators& total, bool last, Vacate&& vacate) {
    constexpr int kLastPart = kColumns - kPartColumns;
    const int slot = stage_.slot;
    const Scales scales = scales_;
    Partial partial;  // one for both parts: given two, the compiler overlaps them and runs out of registers
    if constexpr (kLastPart > 0) {
      start(partial, stage_);
      vacate.template operator()<0, kLastPart>();
      promote<0, 0, Opens>(total, partial, scales, slot);
    }
    start<kLastPart>(partial, stage_);
    vacate.template operator()<kLastPart, kColumns>();
    if (!last) {
      stage_ = next_stage();
      scales_ = scales_in(stage_.slot);
    }
    promote<0, kLastPart, Opens>(total, partial, scales, slot);
  }

  /// A narrow product is too short to hide the additions, so the next step's runs while this step's sum is added.
  /// The compiler serialises wgmmas that stay in flight around a loop, hence a series of `Count` steps in straight
  /// code.
  template <int Count>
  __device__ __forceinline__ void promote_series(Accumulators& total) {
    Partial partial[2];
    int slot[2];
    Scales scales[2];
    const auto start_next = [&](int buffer) {
      const Stage stage = next_stage();
      slot[buffer] = stage.slot;
      scales[buffer] = scales_in(stage.slot);
      start(partial[buffer], stage);
    };
    start_next(0);
#pragma unroll
    for (int step = 0; step < Count - 1; ++step) {
      const int now = step % 2;
      start_next(1 - now);
      promote<1>(total, partial[now], scales[now], slot[now]);
    }
    constexpr int kLast = (Count - 1) % 2;
    promote<0>(total, partial[kLast], scales[kLast], slot[kLast]);
  }

  __device__ __forceinline__ void promote_in_series(Accumulators& total, int left) {
#pragma unroll 1
    for (; !kVariant.skinny() && left >= 8; left -= 8) promote_series<8>(total);
#pragma unroll 1
    for (; left >= 4; left -= 4) promote_series<4>(total);
#pragma unroll 1
    for (; left > 0; --left) promote_series<1>(total);
  }

  /// Half a stage of this thread's weights, widened into the registers that wgmma reads. It wants two neighbours along
  /// K in each register, and the next two from another lane, so the loads are of two bytes.
  __device__ __forceinline__ void widen(std::uint32_t (&pairs)[16], int slot, int half) const {
    const int row = threadIdx.x / 32 * kWarpRows + lane_index() / 4;
    const SharedAddress start =
        block_.base + slot * block_.params.shared.stage_bytes + row * kRowBytes + row % 8 * 16 + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const SharedAddress address =
          (start ^ (4 * half + i / 4) * 16) + i % 2 * 8 * kRowBytes + i / 2 % 2 * 8;  // swizzled
      pairs[i] = widen_pair<kRowType, kColumnType>(*ptx::shared_pointer<std::uint16_t>(address));
    }
  }

  __device__ __forceinline__ void multiply_widened(Partial& partial, std::uint32_t (&pairs)[16], const Stage& stage,
                                                   int half, bool accumulate) const {
    const auto columns = stage.columns + half * kColumns * kRowBytes;
    ptx::pin(pairs);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::wgmma<kColumnType>(partial, pairs + 4 * i, columns + 32 * i, accumulate || i > 0);
    ptx::wgmma_commit();
  }

  /// Each half of a step is widened while the half before it is multiplied.
  __device__ __forceinline__ void widen_and_chain(Accumulators& total, int left) {
    std::uint32_t halves[2][16];
    ptx::pin(total);
    int previous = -1;
#pragma unroll 1
    do {
      const Stage stage = next_stage();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        widen(halves[half], stage.slot, half);
        multiply_widened(total, halves[half], stage, half, true);
        ptx::wgmma_wait<1>();
        if (half == 0 && previous >= 0) release(previous);
      }
      previous = stage.slot;
    } while (--left > 0);
    ptx::wgmma_wait<0>();
    ptx::pin(total);
    release(previous);
  }

  /// The same, but each step's sum is scaled and added to fp32.
  __device__ __forceinline__ void widen_and_promote(Accumulators& total, int left) {
    std::uint32_t first_half[16], second_half[16];
    Stage stage = next_stage();
    widen(first_half, stage.slot, 0);
#pragma unroll 1
    do {
      const int slot = stage.slot;
      Partial partial;
      ptx::pin(partial);
      multiply_widened(partial, first_half, stage, 0, false);
      widen(second_half, slot, 1);
      multiply_widened(partial, second_half, stage, 1, true);
      const Scales scales = scales_in(slot);
      if (left > 1) stage = next_stage();
      ptx::wgmma_wait<1>();
      widen(first_half, stage.slot, 0);  // unused after the last step, which is cheaper than a branch among the wgmmas
      promote<0>(total, partial, scales, slot);
    } while (--left > 0);
  }

  const Block& block_;
  Ring ring_;
  ptx::TileDescriptor rows_, columns_;
  SharedAddress release_;
  bool releases_;
  int row_[1]{static_cast<int>(threadIdx.x) / 32 * kWarpRows + lane_index() / 4};  // the first of this thread's two
  Stage stage_{0, rows_, columns_};                                                // the next turn's
  Scales scales_{};
};

}  // namespace gemm8::detail::hopper
