// Finishes the outputs of the `stream` kernel, one for each consumer at a time.
#pragma once

#include "cuda/stream/lone_value.cuh"

namespace gemm8::detail::stream {

/// One consumer's value among those of some neighbouring tiles.
class Output {
 public:
  /// How many tiles' values make one for each consumer.
  __device__ static int tiles_at_a_time(const Job& job) { return kConsumers / kTileRows >> job.token_shift; }
  /// The consumer that finishes a row of one of those tiles.
  __device__ static int index_of(const Job& job, int tile, int token, int row) {
    return ((tile << job.token_shift) + token) * kTileRows + row;
  }

  __device__ Output(const Job& job, ptx::SharedAddress base)
      : job_(job),
        token_(threadIdx.x / kTileRows & ((1 << job.token_shift) - 1)),
        side_(job.activation.gated ? threadIdx.x / (kTileRows / 2) % 2 : 0),
        sums_(base + job.shared.sums + 4 * threadIdx.x),
        token_scale_(base + offsetof(Header, token_scales) + 4 * token_) {
    ptx::settle_words(sums_, token_scale_);
  }

  /// Reads no tensor, so that the first call can come before the wait.
  __device__ __forceinline__ void move_to(int first_tile, int end_tile) {
    const int tile = first_tile + (threadIdx.x / kTileRows >> job_.token_shift);
    const int row = threadIdx.x % kTileRows - side_ * (kTileRows / 2), col = tile * job_.tile_rows + row;
    const bool live = tile < end_tile && row < job_.tile_rows && col < job_.n && token_ < job_.m;
    const Scales& scales = job_.weight_scales[side_];
    scale_ = job_.weight_scales_vary ? 1 : scales.value;
    scale_at_ = live && scales.data && !job_.weight_scales_vary ? scales.of_row(col) : nullptr;
    bias_type_ = job_.biases[side_].dtype;
    bias_.aim(job_.biases[side_], live, 0, col);
    addend_.aim(job_.addend, live && side_ == 0, token_, col);
    out_ = live && side_ == 0 ? job_.out.at(token_, col) : nullptr;
    ptx::settle(scale_at_, out_);
  }

  /// A small product ends sooner than a miss to memory would.
  __device__ __forceinline__ void prefetch() const {
    if (scale_at_) ptx::prefetch_to_l2(scale_at_);
    bias_.prefetch();
  }

  __device__ __forceinline__ void load_terms() {
    if (scale_at_) scale_ = *scale_at_;
    bias_.load(bias_type_);
    addend_.load(job_.addend.dtype);
    out_scale_ = job_.out_scale.value;
    if (job_.out_scale.data) out_scale_ = *job_.out_scale.data;
  }

  /// Adds the warps' sums, in a fixed order. Whole warps call it.
  template <bool MayBeIntegers>
  __device__ __forceinline__ void store() const {
    if (!__any_sync(~0U, out_ != nullptr)) return;
    float halves[2]{};
    int integer = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float part = ptx::shared_pointer<float>(sums_)[warp * kConsumers];
      halves[warp % 2] += part, integer += __float_as_int(part);
    }
    const float sum = MayBeIntegers && job_.sums_integers ? static_cast<float>(integer) : halves[0] + halves[1];
    const LoneRun run{sum * (job_.token_scales_vary ? 1 : *ptx::shared_pointer<float>(token_scale_)), scale_,
                      bias_.get(bias_type_), addend_.get(job_.addend.dtype)};
    store_lone(out_, job_.out.dtype, finish_lone(run, job_.activation, job_.exact), out_scale_);
  }

 private:
  const Job& job_;
  int token_, side_;
  ptx::SharedAddress sums_, token_scale_;
  const float* scale_at_;
  char* out_;  // null if this thread stores nothing
  float scale_, out_scale_;
  DType bias_type_;
  Term bias_, addend_;
};

}  // namespace gemm8::detail::stream
