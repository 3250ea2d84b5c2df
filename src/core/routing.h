// The validated operations at the two ends of a mixture of experts, with the steps that the CPU and the GPU share.
#pragma once

#include "core/problem.h"

namespace gemm8::detail {

constexpr int kMaxExperts = 1024;  // a thread of the sorting kernel for each

GEMM8_INLINE int& int32_at(const Matrix& matrix, std::int64_t row, std::int64_t col) {
  return reinterpret_cast<int*>(matrix.data)[row * matrix.row_stride + col * matrix.col_stride];
}

/// A `SortByExpert` of m tokens of k elements. Choices are numbered token by token.
struct Sorting {
  Device device = Device::cpu();
  int m = 0, k = 0, top_k = 0, experts = 0, scale_groups = 0;
  Matrix expert_ids, x, scale, offsets, slots, sorted, sorted_scale;
  Matrix tokens;  // if present, nothing is copied

  /// -1 for an id that names no expert.
  GEMM8_INLINE int checked(std::int64_t id) const { return id >= 0 && id < experts ? static_cast<int>(id) : -1; }
  GEMM8_INLINE int expert_of(int choice) const { return checked(index_at(expert_ids, choice / top_k, choice % top_k)); }
  GEMM8_INLINE int& slot_of(int choice) const { return int32_at(slots, choice / top_k, choice % top_k); }
  GEMM8_INLINE void place(int choice, int slot) const {
    slot_of(choice) = slot;
    if (tokens.present && slot >= 0) int32_at(tokens, 0, slot) = choice / top_k;
  }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(expert_ids), visit(x), visit(scale), visit(slots);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(offsets), visit(sorted), visit(sorted_scale), visit(tokens);
  }
  bool operator==(const Sorting&) const = default;
};

/// A `SumExperts` into m tokens of k elements.
struct Mixing {
  Device device = Device::cpu();
  int m = 0, k = 0, top_k = 0, sorted_rows = 0;
  Matrix sorted, slots, weights, addend, out;

  /// One that adds nothing has row -1 and weight 0.
  struct Choice {
    int row;
    float weight;
  };
  GEMM8_INLINE Choice choice(std::int64_t token, std::int64_t index) const {
    if (index >= top_k) return {-1, 0};
    Choice found{int32_at(slots, token, index), 0};
    with_unquantized_type(weights.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      found.weight = decode<kType>(*reinterpret_cast<const Bits<kType>*>(weights.address({}, 0, token, index)));
    });
    return found.row >= 0 && found.row < sorted_rows ? found : Choice{-1, 0};
  }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(slots), visit(weights), visit(addend), visit(out);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(sorted);
  }
  bool operator==(const Mixing&) const = default;
};

/// The operations of a `Moe` whose up product gathers its tokens. A cast that the layer does not need is null.
struct Mixture {
  const Cast *input_cast = nullptr, *hidden_cast = nullptr;
  const Sorting* sorting = nullptr;
  const Problem *up = nullptr, *down = nullptr;
  const Mixing* mixing = nullptr;
};

}  // namespace gemm8::detail
