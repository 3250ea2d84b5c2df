// Memory on either kind of device, for tests that run on both.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <vector>

#include "gemm8/view.h"

#ifdef GEMM8_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace gemm8::test {

constexpr std::uint8_t kPoison = 0xFF;  // NaN in every floating-point type

inline bool has_gpu() {
#ifdef GEMM8_TESTS_HAVE_CUDA
  if (int count = 0; cudaGetDeviceCount(&count) == cudaSuccess) return count > 0;
#endif
  return false;
}

/// Owns what it hands out.
class Memory {
 public:
  explicit Memory(Device device) : device_(device) {}

  template <class T>
  MutableView upload(const std::vector<T>& values, DType dtype, const Dims& shape) {
    const std::size_t bytes = values.size() * sizeof(T);
    void* data = allocate(bytes);
    copy(data, values.data(), bytes);
    return {data, dtype, device_, shape};
  }

  void* poisoned(std::size_t bytes) {
    return const_cast<void*>(upload(std::vector(bytes, kPoison), DType::int8, {}).data);
  }

  template <class T>
  std::vector<T> download(const void* data, std::size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), data, count * sizeof(T));
    return values;
  }

 private:
  void* allocate(std::size_t bytes) {
#ifdef GEMM8_TESTS_HAVE_CUDA
    if (void* data = nullptr; device_.is_cuda()) {
      EXPECT_EQ(cudaMalloc(&data, bytes), cudaSuccess);
      return owned_.emplace_back(data, cudaFree).get();
    }
#endif
    return owned_.emplace_back(std::malloc(bytes), [](void* data) { std::free(data); }).get();
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
    if (!device_.is_cuda()) std::memcpy(to, from, bytes);
#ifdef GEMM8_TESTS_HAVE_CUDA
    if (device_.is_cuda()) {
      EXPECT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
    }
#endif
  }

  Device device_;
  std::vector<std::shared_ptr<void>> owned_;
};

}  // namespace gemm8::test
