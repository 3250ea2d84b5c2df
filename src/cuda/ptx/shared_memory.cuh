// Barriers, Hopper's clusters, and shared-memory instructions. Addresses are 32-bit offsets into shared memory, which
// stay in uniform registers where generic pointers would not.
#pragma once

#include <cstdint>

namespace gemm8::detail::ptx {

using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}
template <class T>
__device__ __forceinline__ T* shared_pointer(SharedAddress address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}
/// The same place in another block of the cluster.
__device__ __forceinline__ SharedAddress in_block(SharedAddress address, int rank) {
  SharedAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ __forceinline__ void init_barrier(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
__device__ __forceinline__ void arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
/// `barrier` comes from `in_block`.
__device__ __forceinline__ void arrive_in_cluster(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ __forceinline__ void arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
/// Announces bytes without arriving.
__device__ __forceinline__ void expect_bytes(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
/// Arrives once this thread's earlier `copy_word_async` calls have landed.
__device__ __forceinline__ void arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void wait(SharedAddress barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define GEMM8_TEST "try_wait"  // which sleeps between its tests
#else
#define GEMM8_TEST "test_wait"
#endif
  asm volatile("{.reg .pred done; AGAIN: mbarrier." GEMM8_TEST
               ".parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(barrier),
               "r"(parity)
               : "memory");
#undef GEMM8_TEST
}

/// Whether `wait` would return at once. The whole warp calls it, and gets one answer.
__device__ __forceinline__ bool has_completed(SharedAddress barrier, int parity) {
  std::uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return __all_sync(~0U, done);
}

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// A barrier for the block's first `Threads` threads.
template <int Threads>
__device__ __forceinline__ void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

/// A barrier for one warpgroup.
__device__ __forceinline__ void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + warpgroup) : "memory");
}

__device__ __forceinline__ void copy_word_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Uses a value, so that its load is not dropped. `unused` is a word that nothing reads.
__device__ __forceinline__ void keep(int value, SharedAddress unused) {
  asm volatile("{.reg .pred p; setp.eq.s32 p, %0, 0x7A5C3E19; @p st.shared.b32 [%1], %0;}" ::"r"(value), "r"(unused));
}

/// Makes the assembler work out these words here. Left alone, it moves that work behind the next wait, and nothing
/// overlaps it. They go to a store that never happens, since `positive` is.
template <int Count>
__device__ __forceinline__ void need_now(const std::uint32_t (&words)[Count], int positive) {
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    asm volatile("{.reg .pred p; setp.lt.s32 p, %4, 0; @p st.shared.v4.b32 [%4], {%0, %1, %2, %3};}" ::"r"(words[i]),
                 "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]), "r"(positive)
                 : "memory");
}

/// Four 8 x 8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void store_matrices(SharedAddress row, const std::uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// Without `four`, a load or a store moves only the first two.
__device__ __forceinline__ void load_matrices(SharedAddress row, std::uint32_t* pairs, bool four = true) {
  if (four)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1])
                 : "r"(row)
                 : "memory");
}

/// The same two, but each matrix is transposed on its way.
__device__ __forceinline__ void store_transposed(SharedAddress row, const std::uint32_t* pairs, bool four) {
  if (four)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1])
                 : "memory");
}
__device__ __forceinline__ void load_transposed(SharedAddress row, std::uint32_t* pairs, bool four) {
  if (four)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1])
                 : "r"(row)
                 : "memory");
}

/// One instruction. Given a float2, the compiler may load its halves apart.
__device__ __forceinline__ float2 load_pair(SharedAddress from) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(from));
  return pair;
}

/// Writes four words into another block and counts their bytes on its barrier. Both addresses come from `in_block`.
template <class Word>
__device__ __forceinline__ void send_words(SharedAddress to, const Word* words, SharedAddress barrier) {
  const auto bits = [&](int i) { return reinterpret_cast<const std::uint32_t&>(words[i]); };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "r"(bits(0)), "r"(bits(1)), "r"(bits(2)), "r"(bits(3)), "r"(barrier)
      : "memory");
}

/// The lane's index, read where this is called. What follows from it cannot be moved out of a loop or a branch.
__device__ __forceinline__ int lane_index_here() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % 32);
}

/// True in one lane of a converged warp. Unlike `lane == 0`, it tells the compiler that only one thread follows.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace gemm8::detail::ptx
