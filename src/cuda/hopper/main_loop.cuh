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

#include <utility>

#include "cuda/hopper/widened_weights.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace gemm8::detail::hopper {

template <class V>
class MainLoop {
  static constexpr Variant kVariant = V::variant();
  static constexpr bool kWide = kVariant.wide(), kScaled = kVariant.scales_steps();
  static constexpr DType kRowType = kWide ? kVariant.a : kVariant.b, kColumnType = kWide ? kVariant.b : kVariant.a;
  static constexpr int kRows = kVariant.rows(), kColumns = kVariant.columns();
  static constexpr int kPartColumns = kVariant.part_columns(), kParts = kVariant.row_parts();
  static constexpr int kGranule = kVariant.scale_granule();
  static constexpr bool kChained = kVariant.sum == Sum::chained, kWidens = kVariant.widens();
  static constexpr bool kFourBits = kVariant.four_bits();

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
      if constexpr (kFourBits)
        widen_four_bits(total, steps.count);
      else if constexpr (kWidens)
        widen_and_multiply<EightBitWeights<V>>(total, steps.count);
      else if constexpr (kChained)
        chain(total, steps.count);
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
  /// columns of `total` from `First` on, or overwrites them if it `Opens` the tile. After the last columns of the last
  /// span, no wgmma reads the stage any more, so it `Frees` that.
  template <int Later, int First = 0, bool Opens = false, bool Frees = First + kPartColumns == kColumns>
  __device__ __forceinline__ void promote(Accumulators& total, Partial& partial, const Scales& scales, int slot) const {
    constexpr bool kReadsStage = kScaled && kGranule == 1;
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
    if (Frees && !kReadsStage) release(slot);
#pragma unroll
    for (int i = 0; i < kPartColumns / 2; i += 4) {
      const int column = First + 2 * i;
      const float granule = kWide && kGranule > 1 ? scales.granules[column / kGranule] : 1;
      const float2 pair = kReadsStage ? ptx::load_pair(scales.columns + 4 * column) : float2{granule, granule};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float factor = kPrepares              ? prepared[i / 2 + j % 2]
                             : kScaled || kFourBits ? (j & 2 ? scales.bottom : scales.top) * (j & 1 ? pair.y : pair.x)
                                                    : 1;
        float& sum = total[column / 2 + j];
        sum = partial[i + j] * factor + (Opens ? 0 : sum);
      }
    }
    if (Opens) ptx::pin(total);  // otherwise the compiler delays this copy, keeps both arrays alive, and spills
    if (Frees && kReadsStage) {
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

  /// Starts the wgmmas of a piece of K, whose weights are in `registers`.
  template <int Registers>
  __device__ __forceinline__ static void multiply_widened(Partial& sums, std::uint32_t (&registers)[Registers],
                                                          const Stage& stage, int piece, bool accumulate) {
    ptx::pin(registers);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Registers / 4; ++i) {
      const int byte = (piece * Registers / 4 + i) * 32, box = byte / kRowBytes;
      ptx::wgmma<kColumnType>(sums, registers + 4 * i,
                              stage.columns + (box * kVariant.tile_m * kRowBytes + byte % kRowBytes),
                              accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  /// While a piece of K is multiplied, the next is widened, and the one after that is read from shared memory. Unless
  /// the sum is chained, each span's is scaled and added to fp32, and meanwhile another warpgroup has the tensor cores.
  template <class Weights>
  __device__ __forceinline__ void widen_and_multiply(Accumulators& total, int left) {
    constexpr int kPieces = kVariant.step_k() / Weights::kPiece, kInSpan = Weights::kSpan / Weights::kPiece;
    constexpr int kAll = kParts * kPieces, kBuffers = 2;
    const Weights weights(block_);
    std::uint32_t pieces[kBuffers][Weights::kPiece * size_of(kColumnType) / 8];
    Stage next = next_stage();
    typename Weights::Stored stored[]{weights.read({next.slot, 0}, 0), weights.read({next.slot, 0}, 1)};
    weights.widen(pieces[0], stored[0]);
    if constexpr (kChained) ptx::pin(total);
    int previous = -1;
#pragma unroll 1
    do {
      const Stage stage = next;
      Partial partial;
      const auto run_piece = [&]<int Index>() __attribute__((always_inline)) {
        constexpr int kPart = Index / kPieces, kPiece = Index % kPieces, kLater = (Index + 2) % kAll;
        constexpr bool kStarts = !kChained && kPiece % kInSpan == 0, kEnds = !kChained && (kPiece + 1) % kInSpan == 0;
        if constexpr (kStarts) ptx::pin(partial);
        multiply_widened(kChained ? reinterpret_cast<Partial*>(total)[kPart] : partial, pieces[Index % kBuffers], stage,
                         kPiece, !kStarts);
        Scales scales{};
        if constexpr (kFourBits) {
          if (kEnds) scales.top = weights.scale({stage.slot, kPart}, kPiece / kInSpan, 0);
          if (kEnds) scales.bottom = weights.scale({stage.slot, kPart}, kPiece / kInSpan, 1);
        } else if constexpr (kEnds) {
          scales = scales_in(stage.slot);
        }
        if (kLater == 0 && left > 1) next = next_stage();
        // After the last step these go unused, which is cheaper than a branch among the wgmmas.
        stored[Index % 2] = weights.read({kLater < 2 ? next.slot : stage.slot, kLater / kPieces}, kLater % kPieces);
        if constexpr (kChained || kPiece % kInSpan >= kBuffers - 1) ptx::wgmma_wait<kBuffers - 1>();
        if (kChained && Index == 0 && previous >= 0) release(previous);
        weights.widen(pieces[(Index + 1) % kBuffers], stored[(Index + 1) % 2]);
        if constexpr (kEnds) {
          ptx::need_now(pieces[(Index + 1) % kBuffers], left);
          promote<0, kPart * kPartColumns, false, Index + 1 == kAll>(total, partial, scales, stage.slot);
        }
      };
      [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
        (run_piece.template operator()<Index>(), ...);
      }(std::make_integer_sequence<int, kAll>());
      previous = stage.slot;
    } while (--left > 0);
    if constexpr (kChained) {
      ptx::wgmma_wait<0>();
      ptx::pin(total);
      release(previous);
    }
  }

  __device__ __forceinline__ void widen_four_bits(Accumulators& total, int steps) {
    using enum Codes;
    const Codes codes = block_.params.groups.codes;
    if (kVariant.a == DType::e4m3 || codes == integers) [[likely]] {
      widen_and_multiply<FourBitWeights<V, integers>>(total, steps);
    } else if constexpr (kVariant.a != DType::e4m3) {
      if (codes == short_integers)
        widen_and_multiply<FourBitWeights<V, short_integers>>(total, steps);
      else if (codes == mxfp4)
        widen_and_multiply<FourBitWeights<V, mxfp4>>(total, steps);
      else
        widen_and_multiply<FourBitWeights<V, nvfp4>>(total, steps);
    }
  }

  const Block& block_;
  Ring ring_;
  ptx::TileDescriptor rows_, columns_;
  SharedAddress release_;
  bool releases_;
  int row_[1]{top_row<V>()};
  Stage stage_{0, rows_, columns_};  // the next turn's
  Scales scales_{};
};

}  // namespace gemm8::detail::hopper
