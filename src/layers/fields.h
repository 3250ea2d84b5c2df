// Every field of a layer, in one fixed order. The structured bindings stop the compiler if a struct gains a field that
// is not listed here, since two calls that differed only in that field would pass for the same.
#pragma once

#include <type_traits>
#include <variant>

#include "core/norm.h"
#include "gemm8/layers.h"
#include "layers/names.h"

namespace gemm8::detail::layers {

/// Calls `on_tensor(name, view)` for each tensor that is set, and `on_option(value)` for each number, flag or enum.
/// Whether an optional field is set counts as a flag. The layer may be const.
template <class OnTensor, class OnOption>
struct Fields {
  template <class Layer>
  void visit(Layer& layer) const {
    using Kind = std::remove_const_t<Layer>;
    if constexpr (std::is_same_v<Kind, Linear>) {
      auto& [x, weight, second, out, activation, scaling, input_scale, residual, out_scale, constant, invariant,
             max_sms, clamp, norm] = layer;
      common(x, out, residual, input_scale, clamp), options(activation, scaling, constant, invariant, max_sms);
      projection(kWeightNames, weight, second), scale("out_scale", out_scale), any_norm(norm);
    } else if constexpr (std::is_same_v<Kind, Mlp>) {
      auto& [x, up, second, down, out, activation, scaling, input_scale, hidden_scale, residual, constant, invariant,
             max_sms, clamp, norm] = layer;
      common(x, out, residual, input_scale, clamp), options(activation, scaling, constant, invariant, max_sms);
      perceptron(up, second, down, hidden_scale), any_norm(norm);
    } else {
      auto& [x, up, second, down, expert_ids, expert_weights, out, activation, scaling, input_scale, hidden_scale,
             residual, invariant, max_sms, clamp] = layer;
      common(x, out, residual, input_scale, clamp), options(activation, scaling, invariant, max_sms);
      perceptron(up, second, down, hidden_scale);
      on_tensor("expert_ids", expert_ids), on_tensor("expert_weights", expert_weights);
    }
  }

  OnTensor on_tensor;
  OnOption on_option;

 private:
  void options(auto... values) const { (on_option(values), ...); }
  bool is_set(const auto& optional) const {
    on_option(optional.has_value());
    return optional.has_value();
  }
  void optional_tensor(const char* name, auto& view) const {
    if (is_set(view)) on_tensor(name, *view);
  }
  void scale(const char* name, auto& whole) const {
    auto& [grid, value] = whole;
    optional_tensor(name, grid), on_option(value);
  }
  void common(auto& x, auto& out, auto& residual, auto& input_scale, const GateClamp& clamp) const {
    on_tensor("x", x), on_tensor("out", out), optional_tensor("residual", residual);
    if (is_set(input_scale)) scale("input_scale", *input_scale);
    const auto& [limit, alpha, up_offset] = clamp;
    options(limit, alpha, up_offset);
  }
  void one_weight(const WeightNames& names, auto& whole) const {
    auto& [data, data_scale, bias, groups] = whole;
    on_tensor(names.data, data), scale(names.scale, data_scale), optional_tensor(names.bias, bias);
    if (!is_set(groups)) return;
    auto& [scales, size, zeros] = *groups;
    on_tensor(names.scale, scales), on_option(size), optional_tensor(names.scale, zeros);
  }
  void projection(const ProjectionNames& names, auto& first, auto& second) const {
    one_weight(names.first(second.has_value()), first);
    if (is_set(second)) one_weight(names.second, *second);
  }
  void perceptron(auto& up, auto& second, auto& down, auto& hidden_scale) const {
    projection(kUpNames, up, second), one_weight(kDownNames.single, down);
    if (is_set(hidden_scale)) scale("hidden_scale", *hidden_scale);
  }
  void norm_terms(auto& weight, float eps, auto& residual, bool invariant) const {
    options(is_given(weight), eps, invariant), optional_tensor("norm.residual", residual);
    if (is_given(weight)) on_tensor(kNormNames.weight, weight);
  }
  void any_norm(auto& norm) const {
    static_assert(std::variant_size_v<Norm> == 3);
    on_option(norm.index());
    if (auto* rms_norm = std::get_if<RmsNorm>(&norm)) {
      auto& [weight, eps, residual, invariant] = *rms_norm;
      norm_terms(weight, eps, residual, invariant);
    } else if (auto* layer_norm = std::get_if<LayerNorm>(&norm)) {
      auto& [weight, bias, eps, residual, invariant] = *layer_norm;
      norm_terms(weight, eps, residual, invariant), optional_tensor(kNormNames.bias, bias);
    }
  }
};

/// More than any layer has.
constexpr int kMostTensors = 32, kMostOptions = 64;

template <class Layer, class OnTensor, class OnOption>
void visit_fields(Layer& layer, OnTensor on_tensor, OnOption on_option) {
  Fields<OnTensor, OnOption>{on_tensor, on_option}.visit(layer);
}

template <class Layer, class OnTensor>
void visit_tensors(Layer& layer, OnTensor on_tensor) {
  visit_fields(layer, on_tensor, [](auto) {});
}

}  // namespace gemm8::detail::layers
