// The checks and conversions that the arguments of every operation share.
#pragma once

#include <initializer_list>

#include "core/problem.h"

namespace gemm8::detail {

constexpr std::int64_t kSizeLimit = std::int64_t{1} << 31;

bool broadcasts_to(const Dims& shape, const Dims& target);
std::int64_t element_count(const Dims& shape);
/// `shape` without its last two axes.
Dims batch_axes(const Dims& shape);

/// Which of an operand's last two axes is K.
enum class KAxis { last, second_last };

/// Turns the views of one call into matrices over the call's batch axes.
class Arguments {
 public:
  /// `first` decides the device.
  Arguments(const char* first_name, const View& first, const Dims& batch_shape,
            std::initializer_list<DType> types = kNumberTypes);

  Batch batch() const { return batch_; }

  /// Checks a view's sizes, strides, device and type.
  void check(const char* name, const View& view, std::initializer_list<DType> types = kNumberTypes) const;
  /// The same, and that it has this shape and no two of its elements share memory.
  void check_output(const char* name, const View& view, const Dims& shape, std::initializer_list<DType> types) const;
  void check_one_element(const char* name, const View& view, std::initializer_list<DType> types) const;
  void check_addend(const View& addend, const Dims& output_shape) const;

  /// The matrix with K along its columns. A vector is one row.
  Matrix matrix(const View& view, KAxis k_axis = KAxis::last) const;
  /// Checks that the scale is a grid over the operand.
  ScaleGrid scale(const char* name, const Scale& scale, const char* operand_name, const View& operand,
                  KAxis k_axis = KAxis::last) const;
  /// Checks a 4-bit weight's layout, its groups and its outer scale; or that any other weight has no groups.
  GroupScales groups(const char* name, const View& weight, const std::optional<Groups>& groups, const ScaleGrid& scale,
                     KAxis k_axis = KAxis::last) const;

 private:
  const char* first_name_;
  Device device_;
  Batch batch_;
};

/// Checks that a grid has a row for each token of `x`, as routing needs.
void check_token_scales(const Arguments& arguments, const View& scale, const View& x);

}  // namespace gemm8::detail
