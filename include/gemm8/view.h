// How gemm8 sees the caller's memory, and how it refuses a call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#define GEMM8_API __attribute__((visibility("default")))

namespace gemm8 {

/// A call that gemm8 refuses, thrown before anything is launched or written; or a failure that CUDA reports.
class GEMM8_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& reason);
  /// `what()` without the library's name in front.
  const char* reason() const noexcept;
};

/// The last two are for offsets and expert ids.
enum class DType : std::uint8_t { e4m3, e5m2, int8, bf16, fp16, fp32, int32, int64 };

class Device {
 public:
  static constexpr Device cpu() { return Device(-1); }
  static constexpr Device cuda(int index = 0) { return Device(index); }
  constexpr bool is_cuda() const { return index_ >= 0; }
  constexpr int index() const { return index_; }
  constexpr bool operator==(const Device&) const = default;

 private:
  constexpr explicit Device(int index) : index_(index) {}
  int index_;
};

/// A shape, or strides in elements.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), values.size()) {}
  Dims(const std::int64_t* values, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) push_back(values[i]);
  }

  void push_back(std::int64_t value) {
    if (rank_ == kMaxRank) throw Error("a tensor has more than 8 axes. Merge some of its batch axes.");
    values_[rank_++] = value;
  }
  int size() const { return rank_; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A tensor that gemm8 reads. It owns nothing.
struct GEMM8_API View {
  View() = default;
  /// A contiguous, row-major tensor.
  View(const void* data, DType dtype, Device device, const Dims& shape);
  View(const void* data, DType dtype, Device device, const Dims& shape, const Dims& strides)
      : data(data), dtype(dtype), device(device), shape(shape), strides(strides) {}

  /// The same memory with the last two axes swapped.
  View transposed() const;

  const void* data = nullptr;
  DType dtype = DType::fp32;
  Device device = Device::cpu();
  Dims shape, strides;
};

/// A tensor that gemm8 writes.
struct MutableView : View {
  MutableView() = default;
  MutableView(void* data, DType dtype, Device device, const Dims& shape) : View(data, dtype, device, shape) {}
  MutableView(void* data, DType dtype, Device device, const Dims& shape, const Dims& strides)
      : View(data, dtype, device, shape, strides) {}
};

/// real value = stored value * scale. A number, or a grid over the operand: along each matrix axis it has one entry,
/// one for every 128 elements or, except along K, one for every element.
struct Scale {
  Scale(float value = 1) : value(value) {}
  Scale(const View& grid) : grid(grid) {}

  std::optional<View> grid;
  float value = 1;  ///< Used when there is no grid.
};

}  // namespace gemm8
