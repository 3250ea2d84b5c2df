// Brings all the tokens into shared memory, and norms and quantises them there. Every block does this for itself, which
// for a few tokens is quicker than a launch that does it once.
//
// Tokens end up in 16 bits even when they are quantised: an 8-bit value is exact in fp16, and the tensor cores'
// warp-wide product widens it anyway. So each run of eight is rewritten in place, by the thread that copied it.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/run.cuh"
#include "cuda/stream/job.h"
#include "cuda/stream/step.cuh"

namespace gemm8::detail::stream {

using cuda::kRun, cuda::Run, cuda::warp_sum;
using ptx::SharedAddress;

constexpr int kRunBytes = kRun * kTokenBytes, kGroupBytes = kGroup * kTokenBytes;

__device__ __forceinline__ void sync_consumers() { ptx::sync_first<kConsumers>(); }

/// For a run with fewer `bytes` than it has room for, or none, or that does not start on 16 bytes.
__device__ __noinline__ inline void copy_odd_run(SharedAddress to, const char* from, int bytes) {
  *ptx::shared_pointer<Packet<DType::bf16, kRun>>(to) = Packet<DType::bf16, kRun>::load(from, 1, bytes / kTokenBytes);
}

/// A consumer's share of the tokens. Whole warps share a token, and their threads take its runs in turn.
struct TokenShare {
  __device__ TokenShare(const Job& job, SharedAddress base)
      : job(job),
        base(base),
        token(threadIdx.x / 32 << job.token_shift >> 3),
        stride(kConsumers * kRunBytes >> job.token_shift),
        first(threadIdx.x * kRunBytes & (stride - 1)),
        row(base + job.shared.tokens + token * job.shared.token_pitch) {
    static_assert(kWarps == 1 << 3);
  }

  __device__ bool live() const { return token < job.m; }
  __device__ Header& header() const { return *ptx::shared_pointer<Header>(base); }
  __device__ SharedAddress group_scale(int step) const {
    return base + job.shared.group_scales + 4 * (token * job.steps + step);
  }

  const Job& job;
  SharedAddress base;
  int token, stride, first;  // the last two count bytes of the row
  SharedAddress row;
};

/// Starts every copy at once, so that the block waits for memory only once.
class TokenFetcher {
 public:
  __device__ explicit TokenFetcher(const TokenShare& share)
      : share_(share), job_(share.job), source_(job_.tokens.source.at(share.token, 0)) {
    ptx::settle(source_);
    // A norm's terms are not promised to be constant, but they can come as far as L2 before the wait.
    const int byte = threadIdx.x * 128;
    if (blockIdx.x > 0 || byte >= job_.k * kTokenBytes) return;
    if (job_.tokens.norm_weight) ptx::prefetch_to_l2(job_.tokens.norm_weight + byte);
    if (job_.tokens.norm_bias) ptx::prefetch_to_l2(job_.tokens.norm_bias + byte);
  }

  __device__ __forceinline__ void fetch(bool narrow) const {
    const int padded = share_.live() ? job_.steps * kGroupBytes : 0, bytes = job_.k * kTokenBytes;
    if (!narrow) {
      copy_row(share_.row, source_, share_.first, share_.stride, padded);
    } else {
#pragma unroll 1
      for (int byte = share_.first; byte < padded; byte += share_.stride) {
        const char* from = source_ + byte / kTokenBytes;
        const int left = job_.k - byte / kTokenBytes;
        if (left >= kRun)
          ptx::copy_async<kRun>(share_.row + byte, from);
        else  // K is a multiple of 4
          *ptx::shared_pointer<uint2>(share_.row + byte) = {left > 0 ? *reinterpret_cast<const unsigned*>(from) : 0, 0};
      }
    }
    const auto copy_terms = [&](int offset, const char* terms) {
      if (terms) copy_row(share_.base + offset, terms, threadIdx.x * kRunBytes, kConsumers * kRunBytes, bytes);
    };
    copy_terms(job_.shared.norm_weight, job_.tokens.norm_weight);
    copy_terms(job_.shared.norm_bias, job_.tokens.norm_bias);
    if (job_.tokens.scaling == TokenScaling::given && share_.live()) fetch_scales();
  }

 private:
  /// Zeros follow the row, up to `end`.
  __device__ __forceinline__ void copy_row(SharedAddress to, const char* from, int byte, int stride, int end) const {
    const bool aligned = reinterpret_cast<std::uintptr_t>(from) % kRunBytes == 0;
    const int bytes = job_.k * kTokenBytes, whole = aligned ? min(bytes & -kRunBytes, end) : 0;
#pragma unroll 1
    for (; byte < whole; byte += stride) ptx::copy_async<kRunBytes>(to + byte, from + byte);
#pragma unroll 1
    for (; byte < end; byte += stride) [[unlikely]]
      copy_odd_run(to + byte, from + byte, bytes - byte);
  }

  __device__ __forceinline__ void fetch_scales() const {
    const Scales& scales = job_.tokens.scales;
    if (job_.token_scales_vary) {
#pragma unroll 1
      for (int step = share_.first / kRunBytes; step < job_.steps; step += share_.stride / kRunBytes)
        ptx::copy_word_async(share_.group_scale(step), scales.of_row(share_.token) + step * scales.group_stride);
    } else if (share_.first == 0) {
      float& scale = share_.header().token_scales[share_.token];
      if (scales.data)
        ptx::copy_word_async(ptx::shared_address(&scale), scales.of_row(share_.token));
      else
        scale = scales.value;
    }
  }

  const TokenShare& share_;
  const Job& job_;
  const char* source_;
};

/// For tokens that arrive in 8 bits.
template <DType Type>
__device__ __forceinline__ void widen_tokens(const TokenShare& share) {
  ptx::wait_for_copies();
  const int end = share.live() ? share.job.steps * kGroupBytes : 0;
#pragma unroll 2
  for (int byte = share.first; byte < end; byte += share.stride) {
    const uint2 narrow = *ptx::shared_pointer<uint2>(share.row + byte);
    *ptx::shared_pointer<uint4>(share.row + byte) = widen_run<Type>(narrow.x, narrow.y);
  }
}

/// Does an absorbed cast from `Source` to `Target`. Only two warps share a scheduler, so each branch in a loop would
/// show in the kernel's time. That is why so much is known at compile time.
template <DType Source, DType Target, NormKind Kind, bool ByGroups>
class TokenCaster {
 public:
  __device__ explicit TokenCaster(const TokenShare& share) : share_(share), job_(share.job), work_(job_.tokens) {}

  __device__ __forceinline__ void run() {
    ptx::wait_for_copies();
    if (kNorms || work_.scaling == TokenScaling::given) sync_consumers();  // for what other threads copied
    if constexpr (Kind == NormKind::layer) find_centring();
    rewrite(find_scale());
  }

 private:
  static constexpr bool kNorms = Kind != NormKind::none, kQuantizes = format_of(Target).quantized();
  using Stored = Packet<Source, kRun>;

  struct Loaded {
    Stored x, weight, bias;
  };

  /// Calls `use(byte, loaded)` for this thread's runs, each while the next is on its way. A cast has only whole ones.
  /// With `WholeWarps`, the lanes past the row's end come along with their warp.
  template <bool WholeWarps = false, class Use>
  __device__ __forceinline__ void for_each_run(Use use) const {
    const int end = share_.live() ? job_.k * kTokenBytes : 0;
    constexpr std::uint32_t kOnes = Source == DType::bf16 ? 0x3F803F80 : 0x3C003C00;
    Loaded next{{}, {{kOnes, kOnes, kOnes, kOnes}}, {}};
    const auto load = [&](int byte) {
      const auto at = [&](SharedAddress row) { return *ptx::shared_pointer<Stored>(row + byte); };
      if (byte < end) next.x = at(share_.row);
      if (kNorms && byte < end && work_.norm_weight) next.weight = at(share_.base + job_.shared.norm_weight);
      if (Kind == NormKind::layer && byte < end && work_.norm_bias) next.bias = at(share_.base + job_.shared.norm_bias);
    };
    load(share_.first);
#pragma unroll 1
    for (int byte = share_.first; (WholeWarps ? byte & -(32 * kRunBytes) : byte) < end; byte += share_.stride) {
      const Loaded loaded = next;
      load(byte + share_.stride);
      use(byte, loaded);
    }
  }

  /// All of a norm but an RMS norm's division, which comes last so that one pass finds the RMS and the amax.
  __device__ __forceinline__ void apply_norm(const Loaded& loaded, Run& values) const {
    if constexpr (!kNorms) return;
    Run weights, biases;
    loaded.weight.widen(weights), loaded.bias.widen(biases);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[i] = Kind == NormKind::layer ? fmaf(centring_(values[i]), weights[i], biases[i]) : values[i] * weights[i];
  }

  /// Each warp's value, for the warps of this thread's token or for all, one in each lane of every eight.
  /// Each call has its own `Turn`, since a fast warp may reach the next before a slow one has read this.
  template <int Turn>
  __device__ __forceinline__ float2 exchange(float2 of_warp, bool with_all = false) const {
    float2* parts = reinterpret_cast<float2*>(share_.header().parts[Turn]);
    const int warp = threadIdx.x % kWarps;
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = of_warp;
    sync_consumers();
    return with_all || warp << job_.token_shift >> 3 == share_.token ? parts[warp] : float2{};
  }

  __device__ __forceinline__ void find_centring() {
    float sum = 0;
    for_each_run([&](int, const Loaded& loaded) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += decode<Source>(loaded.x.bits(i));
    });
    const float mean = __fdividef(warp_sum<kWarps>(exchange<0>({warp_sum(sum), 0}).x), job_.k);
    float2 moments{};
    for_each_run([&](int, const Loaded& loaded) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) cuda::Centring::add_to(moments, decode<Source>(loaded.x.bits(i)), mean);
    });
    moments = exchange<1>({warp_sum(moments.x), warp_sum(moments.y)});
    centring_ = cuda::Centring::of(mean, {warp_sum<kWarps>(moments.x), warp_sum<kWarps>(moments.y)}, job_.k, work_.eps);
  }

  /// The token's scale, unless each group has its own. It finds an RMS norm's factor too.
  __device__ __forceinline__ float find_scale() {
    constexpr bool kRms = Kind == NormKind::rms, kByToken = kQuantizes && !ByGroups;
    const bool given = work_.scaling == TokenScaling::given;
    float amax = 0, squares[2]{};
    if (kRms || (kByToken && !given)) {
      for_each_run([&](int, const Loaded& loaded) {
        Run values;
        loaded.x.widen(values);
#pragma unroll
        for (int i = 0; i < kRun; ++i) squares[i % 2] += values[i] * values[i];
        apply_norm(loaded, values);
        if (kByToken) amax = fmaxf(amax, cuda::amax_of(values));
      });
      const float2 parts = exchange<2>({kByToken ? warp_max(amax) : 0, kRms ? warp_sum(squares[0] + squares[1]) : 0});
      if (kByToken) amax = warp_max(parts.x);
      if (kRms) inverse_rms_ = rsqrtf(__fdividef(warp_sum<kWarps>(parts.y), job_.k) + work_.eps);
    }
    if (!kByToken) return 1;
    if (given) return share_.header().token_scales[share_.token];
    if (kRms) amax = finite_magnitude(amax * inverse_rms_);
    if (work_.scaling == TokenScaling::tensor) amax = warp_max(exchange<3>({amax, 0}, true).x);
    const float scale = dynamic_scale(amax, Target);
    if (share_.first == 0) share_.header().token_scales[share_.token] = scale;
    return scale;
  }

  __device__ __forceinline__ void rewrite(float scale) const {
    cuda::Divider divider(scale);
    for_each_run<ByGroups>([&](int byte, const Loaded& loaded) {
      const bool live = !ByGroups || byte < job_.k * kTokenBytes;
      Run values;
      loaded.x.widen(values);
      apply_norm(loaded, values);
      if constexpr (Kind == NormKind::rms) {
#pragma unroll
        for (float& value : values) value *= inverse_rms_;
      }
      if constexpr (!kQuantizes) {
        *ptx::shared_pointer<Stored>(share_.row + byte) = Stored::of(values);
      } else {
        if constexpr (ByGroups) divider = cuda::Divider(group_scale_for(byte, live ? cuda::amax_of(values) : 0));
        const auto narrow = divider.quantize<Target>(values);
        if (live) *ptx::shared_pointer<uint4>(share_.row + byte) = widen_run<Target>(narrow.words[0], narrow.words[1]);
      }
    });
  }

  /// A half warp holds a group.
  __device__ __forceinline__ float group_scale_for(int byte, float amax) const {
    const float scale = dynamic_scale(cuda::group_max(amax), Target);
    if (byte % kGroupBytes == 0 && byte < job_.k * kTokenBytes)
      *ptx::shared_pointer<float>(share_.group_scale(byte / kGroupBytes)) = scale;
    return scale;
  }

  const TokenShare& share_;
  const Job& job_;
  const TokenJob& work_;
  cuda::Centring centring_{};
  float inverse_rms_ = 1;
};

template <DType Source, DType Target, bool ByGroups = false>
__device__ __forceinline__ void cast_tokens(const TokenShare& share) {
  using enum NormKind;
  const NormKind norm = share.job.tokens.norm;
  if (norm == rms) return TokenCaster<Source, Target, rms, ByGroups>(share).run();
  if (norm == layer) return TokenCaster<Source, Target, layer, ByGroups>(share).run();
  if constexpr (Source == Target)
    ptx::wait_for_copies();
  else
    TokenCaster<Source, Target, none, ByGroups>(share).run();
}

/// Returns once every consumer may read the tokens, as `Held`, and their scales. `Narrow` is the 8-bit type that goes
/// with the weights.
template <DType Held, DType Narrow, bool ScalesVary>
__device__ __forceinline__ void prepare_tokens(const TokenShare& share) {
  const TokenJob& work = share.job.tokens;
  if (Held == DType::bf16 || (!work.quantizes && work.source.dtype == Held))
    cast_tokens<Held, Held>(share);
  else if (!work.quantizes)
    widen_tokens<Narrow>(share);
  else
    with_type_among<DType::bf16, DType::fp16>(work.source.dtype, [&](auto source) {
      if (ScalesVary && work.scaling == TokenScaling::group)
        cast_tokens<decltype(source)::value, Narrow, true>(share);
      else
        cast_tokens<decltype(source)::value, Narrow>(share);
    });
  sync_consumers();
}

}  // namespace gemm8::detail::stream
