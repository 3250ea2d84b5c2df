// Loads from global memory that a thread does not wait for, and a barrier at which only some threads wait.
#pragma once

#include "cuda/ptx/eviction.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace gemm8::detail::ptx {

/// Both addresses are aligned to `Bytes`. Only a copy of 16 can pass L1 by.
template <int Bytes>
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from) {
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes) : "memory");
}

/// Fills 16 bytes from `from`, or else with zeros.
__device__ __forceinline__ void copy_or_clear(SharedAddress to, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(copies ? 16 : 0) : "memory");
}

/// The same for bytes that L2 may drop first.
__device__ __forceinline__ void stream_or_clear(SharedAddress to, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(copies ? 16 : 0), "l"(kEvictFirst)
               : "memory");
}

/// Fills 16 bytes with the last few of a row and then zeros, and waits for them. cp.async could do that too, but it
/// would name all 16 bytes, which may pass the end of the tensor.
__device__ __forceinline__ void copy_row_end(SharedAddress to, const void* from, int bytes) {
  *shared_pointer<uint4>(to) = {};
#pragma unroll 1
  for (int byte = 0; byte < bytes; ++byte)
    shared_pointer<char>(to)[byte] = __ldca(static_cast<const char*>(from) + byte);
  __threadfence_block();
}

/// Either of those, for a piece of which `bytes` exist. They may be more than 16, or none.
__device__ __forceinline__ void copy_piece(SharedAddress to, const void* from, int bytes) {
  if (bytes >= 16) [[likely]]
    copy_async<16>(to, from);
  else
    copy_row_end(to, from, bytes);
}

/// Keeps the barrier's phase open until this thread's copies have landed. It counts as no arrival.
__device__ __forceinline__ void hold_for_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Makes one batch of this thread's copies since the last call. It may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all of this thread's batches but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Waits for this thread's own copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Four bytes, or two. Given a branch, the compiler takes two registers, or selects and so waits for the load.
__device__ __forceinline__ std::uint32_t load_word_or_half(const void* from, bool word) {
  std::uint32_t bits;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; @!p ld.global.u16 %0, [%1];}"
               : "=r"(bits)
               : "l"(from), "r"(static_cast<unsigned>(word))
               : "memory");
  return bits;
}

/// Some of `Threads` threads signal, without waiting, and the others wait for all of them.
template <int Threads>
__device__ __forceinline__ void signal() {
  asm volatile("bar.arrive 2, %0;" ::"n"(Threads) : "memory");
}
template <int Threads>
__device__ __forceinline__ void wait_for_signal() {
  asm volatile("bar.sync 2, %0;" ::"n"(Threads) : "memory");
}

}  // namespace gemm8::detail::ptx
