// The part of cuBLASLt's binary interface that gemm8 calls. It is opened on first use, and not needed to build.
#pragma once

#include <library_types.h>

#include "plan/kernel.h"

namespace gemm8::detail::cublaslt {

using Handle = void*;  // the library's handle, and each of its descriptors
using Status = int;

struct Algorithm {
  std::uint64_t opaque[8];
};
struct Heuristic {
  Algorithm algorithm;
  std::size_t workspace_bytes;
  Status status;
  float waves;
  int reserved[4];
};

constexpr int kComputeFp32 = 68, kComputeInt32 = 72, kTransposed = 1, kBiasEpilogue = 4;
// Attributes of a product, a matrix layout and a preference.
constexpr int kTransposeA = 3, kEpilogue = 7, kBias = 8, kScaleA = 17, kScaleB = 18, kFastAccumulation = 25,
              kBiasType = 26, kScaleModeA = 31, kScaleModeB = 32;
constexpr int kBatchCount = 5, kBatchStride = 6;
constexpr int kWorkspaceLimit = 1, kReductions = 3, kFirstAlignment = 5, kLastAlignment = 8;
constexpr std::uint32_t kReduceInComputeType = 2;
// Scale modes.
constexpr int kOneScale = 0, kRowScales = 3, kGroupScales = 4, kBlockScales = 5;

struct Library {
  using Setter = Status (*)(Handle, int attribute, const void* value, std::size_t bytes);
  using Destroyer = Status (*)(Handle);

  std::size_t (*version)();
  const char* (*status_text)(Status);
  Status (*create)(Handle*);
  Status (*create_product)(Handle*, int compute_type, cudaDataType scale_type);
  Status (*create_layout)(Handle*, cudaDataType, std::uint64_t rows, std::uint64_t cols, std::int64_t pitch);
  Status (*create_preference)(Handle*);
  Setter set_product, set_layout, set_preference;
  Destroyer destroy_product, destroy_layout, destroy_preference;
  Status (*heuristics)(Handle, Handle product, Handle a, Handle b, Handle c, Handle d, Handle preference, int wanted,
                       Heuristic* results, int* count);
  Status (*multiply)(Handle, Handle product, const void* alpha, const void* a, Handle a_layout, const void* b,
                     Handle b_layout, const void* beta, const void* c, Handle c_layout, void* d, Handle d_layout,
                     const Algorithm*, void* workspace, std::size_t workspace_bytes, CUstream_st*);

  void check(Status status) const;
};

/// Refuses if the library cannot be opened.
const Library& library();
/// For the current device, whose index this is.
Handle handle(int device_index);

BackendStatus status();
/// See `DeviceInfo::cublaslt_offers`.
bool offers(const Problem& problem);
void add_peer(KernelTable& table);
void add_routes(KernelTable& table);

}  // namespace gemm8::detail::cublaslt
