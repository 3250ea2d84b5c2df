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

enum class DType : std::uint8_t {
  e4m3,
  e5m2,
  int8,
  bf16,
  fp16,
  fp32,
  int32,  ///< This and the next are for offsets and expert ids.
  int64,
  int4,   ///< Weights of code - 8. See `Groups` for this and the next two.
  uint4,  ///< Weights of code - the group's zero point.
  e2m1,   ///< Weights of 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with 8 as the sign.
  e8m0,   ///< Scales of 2^(byte - 127). 255 is NaN.
  uint8,  ///< Zero points.
};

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
  /// A contiguous, row-major tensor. Rows of a 4-bit type are padded to 32 elements.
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

/// What a 4-bit weight has beside its codes: real value = element * its group's scale * the weight's `Scale`, which
/// must not vary along K.
///
/// The weight's view counts elements. Its stride along K is 1, its others are multiples of 32, and on a GPU it starts
/// on 16 bytes. Each 16 bytes hold 32 elements as four little-endian words: nibble i of word t, counting from the
/// lowest bits, is element 8 * (i % 4) + 2 * t + i / 4. A row's last 16 bytes are all there, and spare nibbles hold
/// anything.
struct Groups {
  static constexpr int kWholeRow = 0;

  /// The weight's shape, with ceil(K / size) in place of K. fp32, bf16 or fp16 for integers. For e2m1, e8m0 (MXFP4) or
  /// e4m3 (NVFP4). Kernels are fastest where N is the contiguous axis and each group's run starts on 16 bytes.
  View scales{};
  int size = 128;               ///< 32, 64, 128 or `kWholeRow` for integers, 32 for MXFP4, and 16 for NVFP4.
  std::optional<View> zeros{};  ///< For uint4 alone: uint8 from 0 to 15, with the shape of `scales`.
};

}  // namespace gemm8
