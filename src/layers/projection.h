// A layer's input and weights as the caller has them, with K as the last axis, checked in the caller's own words.
#pragma once

#include "core/arguments.h"
#include "gemm8/layers.h"
#include "layers/names.h"

namespace gemm8::detail::layers {

/// What a product multiplies by a weight: `x` or the hidden layer, before or after it is quantised.
struct Input {
  const char* name;
  const char* scale_name;
  View data;
  Scale scale;
  bool has_static_scale;  // the caller gave `scale`
};

/// The layer's `x`, checked.
Input input_of(const Arguments& arguments, const View& x, const std::optional<Scale>& input_scale);

inline std::int64_t last_size(const View& view) { return view.shape[view.shape.size() - 1]; }

/// The shape of a result of `width` columns, for an input of this shape.
Dims with_last_size(Dims shape, std::int64_t width);
/// The N of a weight, which must have this rank.
std::int64_t rows_of(const char* name, const View& weight, int rank);
/// The last size of the result of a weight with these rows.
std::int64_t width_of(std::int64_t rows, Activation activation, bool is_pair);

/// One weight or a gated pair, with its bias and activation. It refers to the layer's weights.
class Projection {
 public:
  /// The weights' rank is 2, or 3 for experts. `second` may be null.
  Projection(const Arguments& arguments, const ProjectionNames& names, int rank, const Weight& first,
             const Weight* second, Activation activation);

  const char* name() const { return names_.first(second_ != nullptr).data; }
  const View& weight() const { return first_.data; }
  bool has_scales_along_k() const;
  std::int64_t width() const { return width_of(rows_, activation_, second_ != nullptr); }

  void check_takes(const View& x) const;
  void check_follows(const Projection& up) const;
  /// Comes after those two, so that a bias is not blamed for a weight of the wrong shape.
  void check_biases(const Arguments& arguments) const;
  /// The product with `input`, but for its output.
  Matmul times(const Input& input) const;

 private:
  bool bias_spans_pair() const { return second_ && !second_->bias; }
  void check_gating() const;
  void check_bias(const std::optional<View>& bias) const;

  const ProjectionNames& names_;
  const Weight& first_;
  const Weight* second_;
  Activation activation_;
  std::int64_t rows_;
};

}  // namespace gemm8::detail::layers
