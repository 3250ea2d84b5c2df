// The tensor memory accelerator, on maps with three axes: columns, rows and batch.
#pragma once

#include <cuda.h>

#include "cuda/ptx/eviction.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace gemm8::detail::ptx {

struct Coordinates {
  int col, row, batch;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void load_box(SharedAddress to, const CUtensorMap& map, Coordinates at,
                                         SharedAddress barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(barrier), "l"(policy)
      : "memory");
}

/// Writes the box, and counts its bytes, at the same addresses in each block whose rank has a bit in `receivers`.
__device__ __forceinline__ void multicast_box(SharedAddress to, const CUtensorMap& map, Coordinates at,
                                              SharedAddress barrier, std::uint16_t receivers, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(barrier), "h"(receivers), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.col), "r"(at.row),
               "r"(at.batch)
               : "memory");
}

/// Each thread that wrote shared memory calls this before TMA reads it. It also keeps reads ahead of TMA's writes.
__device__ __forceinline__ void order_before_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Copies into another block and counts the bytes on its barrier. `to` and `barrier` come from `in_block`.
__device__ __forceinline__ void send_bytes(SharedAddress to, SharedAddress from, int bytes, SharedAddress barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "r"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, Coordinates at, SharedAddress from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.col), "r"(at.row), "r"(at.batch), "r"(from)
               : "memory");
}
__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's last `Pending` committed groups have left shared memory.
template <int Pending>
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace gemm8::detail::ptx
