// Dependent launch: a kernel may start while the one before it in the stream still runs. Before sm_90 these do nothing.
#pragma once

namespace gemm8::detail::ptx {

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Every block calls this, before its first global write and before it reads anything that is not promised constant.
/// Such reads must not go through `__restrict__` or `__ldg`, which let the compiler move them above the wait.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Makes the compiler work out addresses here, before the wait, and not where they are used.
template <class... Types>
__device__ __forceinline__ void settle(Types*... addresses) {
  ([&] { asm volatile("" ::"l"(addresses)); }(), ...);
}

/// The same for offsets and shared addresses.
template <class... Words>
__device__ __forceinline__ void settle_words(Words&... words) {
  ([&] { asm volatile("" : "+r"(words)); }(), ...);
}

/// Safe before the wait, since L2 is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gemm8::detail::ptx
