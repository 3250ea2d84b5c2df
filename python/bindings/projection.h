// A layer's input and weights as the caller has them, with K as the last axis, checked in the caller's own words.
#pragma once

#include "arguments.h"
#include "call.h"

namespace gemm8::python {

struct Operand {
  std::string name;
  View data;
  Scale scale;

  std::string shape_text() const { return name + " has shape " + text(data.shape); }
  std::int64_t depth() const { return data.shape[data.shape.size() - 1]; }
  /// These two are for weights.
  std::int64_t rows() const { return data.shape[data.shape.size() - 2]; }
  bool has_scales_along_k() const;
};

Operand read_input(Call& call, nb::handle x, nb::handle input_scale);

/// One weight or a gated pair, with its bias and activation.
class Projection {
 public:
  /// The `second_` tensors are the up projection's, where the caller passed a pair.
  struct Arguments {
    nb::handle data, scale, second_data, second_scale, bias, second_bias;
    bool for_each_expert = false;  // the weights are [E, N, K]
  };

  Projection(Call& call, const std::string& name, const std::string& bias_name, const Arguments& arguments,
             Activation activation);

  const Operand& weight() const { return weight_; }
  bool has_scales_along_k() const { return weight_.has_scales_along_k() || (second_ && second_->has_scales_along_k()); }
  std::int64_t width() const;

  void check_takes(const Operand& input) const;
  void check_follows(const Projection& up) const;
  /// The product with `input`, but for its output.
  Matmul times(const Operand& input) const;

 private:
  void check_gating(const std::string& name) const;
  void read_bias(Call& call, const std::string& name, const Arguments& arguments);

  Operand weight_;
  std::optional<Operand> second_;
  std::optional<View> bias_, second_bias_;
  Activation activation_;
};

}  // namespace gemm8::python
