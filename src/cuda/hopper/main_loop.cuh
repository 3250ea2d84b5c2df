// The sum over K: a consumer warpgroup turns stages into one tile's accumulators.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/widen.cuh"

namespace gemm8::detail::hopper {

template <class V>
class MainLoop {
  static constexpr Variant kVariant = V::variant();
  static constexpr bool kSkinny = kVariant.skinny(), kScaled = kVariant.scales_steps();
  static constexpr DType kRowType = kSkinny ? kVariant.b : kVariant.a, kColumnType = kSkinny ? kVariant.a : kVariant.b;
  static constexpr int kRows = kVariant.rows(), kColumns = kVariant.columns();
  static constexpr int kPartColumns = kVariant.part_columns();
  static constexpr int kGranule = kVariant.scale_granule();
  static constexpr bool kChained = kVariant.sum == Sum::chained, kWidens = kVariant.widens();

  static constexpr ptx::Turned kTurned = !kVariant.row_major ? ptx::Turned::neither
                                         : kSkinny           ? ptx::Turned::rows
                                                             : ptx::Turned::columns;
  // In a turned tile, each element of K is a whole row further on.
  static constexpr int kRowsAlongK = kTurned == ptx::Turned::rows ? kStrip : 1,
                       kColumnsAlongK = kTurned == ptx::Turned::columns ? kStrip : 1;

  using Product = std::conditional_t<kVariant.a == DType::int8, int, float>;
  using Partial = Product[kPartColumns / 2];

 public:
  using Accumulator = std::conditional_t<kChained, Product, float>;
  using Accumulators = Accumulator[kColumns / 2];

  __device__ explicit MainLoop(const Block& block)
      : block_(block),
        ring_(block.stage_ring()),
        rows_(block.base + (kSkinny ? 0 : block.params.shared.tokens_in_stage) +
              warp_index() / 4 * kWgmmaRows * kRowBytes),
        columns_(block.base + (kSkinny ? block.params.shared.tokens_in_stage : 0),
                 kColumnsAlongK > 1 ? kStrip * kRowBytes : 16),
        // In a pair a stage is refilled by both blocks, so lanes 0 and 1 each tell one of them.
        release_(ptx::in_block(ring_.empty(), block.paired() ? lane_index() % 2 : block.rank)),
        releases_(lane_index() < (block.paired() ? 2 : 1)) {}

  /// Whether a tile's first step stands apart, so that the tile before can leave the registers meanwhile.
  static constexpr bool kOpens = kVariant.takes_turns() && !kChained;

  /// A tile's first step. Before a range of `total`'s columns is overwritten, it calls `vacate<First, End>()`.
  template <class Vacate>
  __device__ __forceinline__ void open(Accumulators& total, Vacate&& vacate) {
    stage_ = next_stage();
    scales_ = scales_in(stage_.slot);
    take_turn<true>(total, block_.steps == 1, vacate);
  }
  __device__ __forceinline__ void open(Accumulators& total) { open(total, Idle{}); }

  /// All the steps, or those after `open`.
  __device__ __forceinline__ void run(Accumulators& total) {
    if constexpr (kOpens) {
#pragma unroll 1
      for (int left = block_.steps - 1; left > 0; --left) take_turn<false>(total, left == 1, Idle{});
    } else {
#pragma unroll
      for (Accumulator& sum : total) sum = 0;
      if constexpr (kChained && kWidens)
        widen_and_chain(total);
      else if constexpr (kChained)
        chain(total);
      else if constexpr (kWidens)
        widen_and_promote(total);
      else
        promote_in_runs(total);
    }
  }

 private:
  struct Idle {
    template <int First, int End>
    __device__ void operator()() const {}
  };

  /// A step's scales for this thread's two rows, and for the columns. Those of single columns stay in the stage.
  struct Scales {
    float top, bottom;
    float granules[kGranule > 1 ? kColumns / kGranule : 1];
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
    const ptx::TileDescriptor columns = stage.columns + First * kRowBytes;
    ptx::wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32)
      ptx::wgmma<kRowType, kColumnType, kTurned>(sums, stage.rows + byte * kRowsAlongK, columns + byte * kColumnsAlongK,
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
      const int row = threadIdx.x / 32 * kWarpRows + lane_index() / 4;
      scales.top = all[row], scales.bottom = all[row + 8];
      if constexpr (kGranule > 1) {
#pragma unroll
        for (int i = 0; i < kColumns / kGranule; ++i) scales.granules[i] = all[kRows + i];
      }
      scales.columns = block_.step_scales(slot) + 4 * kRows + lane_index() % 4 * 8;
    }
    return scales;
  }

  /// Waits for `partial`, which `Later` other groups of wgmmas follow, and adds it to the columns from `First` on, or
  /// to zero if it `Opens` the sum. The last columns free the stage.
  template <int Later, int First = 0, bool Opens = false>
  __device__ __forceinline__ void finish(Accumulators& total, Partial& partial, const Scales& scales, int slot) const {
    constexpr bool kReadsStage = kScaled && kGranule == 1, kFrees = First + kPartColumns == kColumns;
    ptx::wgmma_wait<Later>();
    ptx::pin(partial);
    if (kFrees && !kReadsStage) release(slot);
#pragma unroll
    for (int i = 0; i < kPartColumns / 2; i += 4) {
      const int column = First + 2 * i;
      const float granule = kGranule > 1 ? scales.granules[column / kGranule] : 1;
      const float2 pair = kReadsStage ? ptx::load_pair(scales.columns + 4 * column) : float2{granule, granule};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float factor = kScaled ? (j & 2 ? scales.bottom : scales.top) * (j & 1 ? pair.y : pair.x) : 1;
        float& sum = total[column / 2 + j];
        sum = partial[i + j] * factor + (Opens ? 0 : sum);
      }
    }
    if (Opens) ptx::pin(total);  // or the compiler puts off the copy, and spills
    if (kFrees && kReadsStage) {
      __syncwarp();
      release(slot);
    }
  }

  __device__ __forceinline__ void chain(Accumulators& total) {
    ptx::pin(total);
    int previous = -1, left = block_.steps;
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
    Partial partial;  // for both parts, or the compiler overlaps them and spills
    if constexpr (kLastPart > 0) {
      start(partial, stage_);
      vacate.template operator()<0, kLastPart>();
      finish<0, 0, Opens>(total, partial, scales, slot);
    }
    start<kLastPart>(partial, stage_);
    vacate.template operator()<kLastPart, kColumns>();
    if (!last) {
      stage_ = next_stage();
      scales_ = scales_in(stage_.slot);
    }
    finish<0, kLastPart, Opens>(total, partial, scales, slot);
  }

  /// A narrow product is too short to hide the additions, so the next step's runs while this step's sum is added.
  /// The compiler serialises wgmmas that stay in flight around a loop, hence a run of `Steps` in straight code.
  template <int Steps>
  __device__ __forceinline__ void promote_run(Accumulators& total) {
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
    for (int step = 0; step < Steps - 1; ++step) {
      const int now = step % 2;
      start_next(1 - now);
      finish<1>(total, partial[now], scales[now], slot[now]);
    }
    constexpr int kLast = (Steps - 1) % 2;
    finish<0>(total, partial[kLast], scales[kLast], slot[kLast]);
  }

  __device__ __forceinline__ void promote_in_runs(Accumulators& total) {
    int left = block_.steps;
#pragma unroll 1
    for (; !kSkinny && left >= 8; left -= 8) promote_run<8>(total);
#pragma unroll 1
    for (; left >= 4; left -= 4) promote_run<4>(total);
#pragma unroll 1
    for (; left > 0; --left) promote_run<1>(total);
  }

  /// Half a stage of this thread's weights as wgmma takes them. Two-byte loads put K in the order that it expects.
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
  __device__ __forceinline__ void widen_and_chain(Accumulators& total) {
    std::uint32_t halves[2][16];
    ptx::pin(total);
    int previous = -1, left = block_.steps;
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
  __device__ __forceinline__ void widen_and_promote(Accumulators& total) {
    std::uint32_t first_half[16], second_half[16];
    Stage stage = next_stage();
    int left = block_.steps;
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
      finish<0>(total, partial, scales, slot);
    } while (--left > 0);
  }

  const Block& block_;
  Ring ring_;
  ptx::TileDescriptor rows_, columns_;
  SharedAddress release_;
  bool releases_;
  Stage stage_{0, rows_, columns_};  // the next turn's
  Scales scales_{};
};

}  // namespace gemm8::detail::hopper
