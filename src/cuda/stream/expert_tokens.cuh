// The tokens of a block of `stream_experts`: one for the up product, and for the down product a row of the hidden layer
// for each choice. They end up in shared memory in 16 bits, with a scale for each step. A half warp takes a step at a
// time, and each thread rewrites only the runs that it copied.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/quantize/run.cuh"
#include "cuda/stream/experts_job.h"
#include "cuda/stream/step.cuh"

namespace gemm8::detail::stream {

class ExpertTokens {
 public:
  /// The block's rows are those of the source from `first_row` on whose bit is set in `live`.
  __device__ ExpertTokens(const ExpertsJob& job, ptx::SharedAddress base, int first_row, unsigned live)
      : job_(job), work_(job.tokens), base_(base), first_row_(first_row), live_(live) {}

  __device__ __forceinline__ void fetch() const {
    const int bytes = cuda::kRun * size_of(work_.source.dtype);
    for_each_run([&](const Place& at) {
      if (!at.live) return;
      const char* from = work_.source.at(first_row_ + at.row, at.col());
      if (reinterpret_cast<std::uintptr_t>(from) % min(bytes, 16) != 0) [[unlikely]] {
#pragma unroll 1
        for (int i = 0; i < bytes; ++i) ptx::shared_pointer<char>(run_at(at))[i] = from[i];
      } else if (bytes == 8) {
        ptx::copy_async<8>(run_at(at), from);
      } else {
        ptx::copy_async<16>(run_at(at), from);
        if (bytes > 16) ptx::copy_async<16>(run_at(at) + 16, from + 16);
      }
      if (work_.scaling != TokenScaling::given || threadIdx.x % cuda::kRunsInGroup != 0) return;
      const Scales& scales = work_.scales;
      if (scales.data)
        ptx::copy_word_async(scale_at(at), scales.of_row(first_row_ + at.row) + at.step * scales.group_stride);
      else
        *ptx::shared_pointer<float>(scale_at(at)) = scales.value;
    });
    ptx::commit_copies();
  }

  /// Once the copies have landed. It returns when every thread may read the tokens.
  template <DType Held, DType Narrow>
  __device__ __forceinline__ void prepare() const {
    float* maxima = ptx::shared_pointer<ExpertsHeader>(base_)->maxima;
    if (Held == DType::fp16 && work_.scaling == TokenScaling::row) {
      for_each_run([&](const Place& at) {
        cuda::Run values;
        read(at, values);
        const float amax = cuda::group_max(cuda::amax_of(values));
        if (at.live && threadIdx.x % cuda::kRunsInGroup == 0) raise_atomically(maxima + at.row, amax);
      });
      __syncthreads();
    }
    __syncwarp();  // for the scales that another lane copied
    for_each_run([&](const Place& at) {
      uint4& run = *ptx::shared_pointer<uint4>(run_at(at));
      if (Held == DType::fp16 && work_.quantizes) {
        cuda::Run values;
        read(at, values);
        float& scale = *ptx::shared_pointer<float>(scale_at(at));
        const float amax = work_.scaling == TokenScaling::group ? cuda::group_max(cuda::amax_of(values))
                           : at.present                         ? maxima[at.row]
                                                                : 0;
        if (!at.present) return;
        const bool given = work_.scaling == TokenScaling::given;
        const float divisor = given ? scale : dynamic_scale(amax, Narrow);
        if (!given && threadIdx.x % cuda::kRunsInGroup == 0) scale = divisor;
        const auto narrow = cuda::Divider(divisor).quantize<Narrow>(values);
        run = widen_run<Narrow>(narrow.words[0], narrow.words[1]);
      } else if (Held == DType::fp16 && at.live && work_.source.dtype == Narrow) {
        run = widen_run<Narrow>(run.x, run.y);
      }
      if (at.present && !at.live) run = {};
    });
    __syncthreads();
  }

 private:
  static constexpr int kHalfWarps = kConsumers / cuda::kRunsInGroup;

  struct Place {
    __device__ int col() const { return step * kGroup + threadIdx.x % cuda::kRunsInGroup * cuda::kRun; }

    int row, step;
    bool present, live;  // whether the step is one of the block's, and whether the run also lies within K
  };

  /// Whole warps call `use`, so that it may shuffle.
  template <class Use>
  __device__ __forceinline__ void for_each_run(Use use) const {
    const int all = (32 - __clz(live_)) * job_.steps;
#pragma unroll 1
    for (int index = threadIdx.x / cuda::kRunsInGroup; (index & ~1) < all; index += kHalfWarps) {
      Place at{static_cast<int>(__fdividef(index + 0.5F, job_.steps))};
      at.step = index - at.row * job_.steps;
      at.present = index < all && (live_ >> at.row & 1);
      at.live = at.present && at.col() < job_.k;
      use(at);
    }
  }

  __device__ ptx::SharedAddress run_at(const Place& at) const {
    const int run = (at.row * job_.steps + at.step) * cuda::kRunsInGroup + threadIdx.x % cuda::kRunsInGroup;
    return base_ + sizeof(ExpertsHeader) + run * job_.run_bytes;
  }
  __device__ ptx::SharedAddress scale_at(const Place& at) const {
    return base_ + job_.token_scales + 4 * (at.row * job_.steps + at.step);
  }

  __device__ __forceinline__ void read(const Place& at, cuda::Run& values) const {
    with_unquantized_type(work_.source.dtype, [&](auto type) {
      using Stored = Packet<decltype(type)::value, cuda::kRun>;
      (at.live ? *ptx::shared_pointer<Stored>(run_at(at)) : Stored{}).widen(values);
    });
  }

  const ExpertsJob& job_;
  const TokenJob& work_;
  ptx::SharedAddress base_;
  int first_row_;
  unsigned live_;
};

}  // namespace gemm8::detail::stream
