// The validated operations at the two ends of a mixture of experts, with the steps that the CPU and the GPU share.
#pragma once

#include "core/packet.h"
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

  /// -1 for an id that names no expert.
  GEMM8_INLINE int expert_of(int choice) const {
    const bool flat = expert_ids.row_stride == top_k * expert_ids.col_stride;  // which spares a division
    const std::int64_t id =
        flat ? index_at(expert_ids, 0, choice) : index_at(expert_ids, choice / top_k, choice % top_k);
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
  GEMM8_INLINE int& slot_of(int choice) const { return int32_at(slots, choice / top_k, choice % top_k); }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(expert_ids), visit(x), visit(scale), visit(slots);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(offsets), visit(sorted), visit(sorted_scale);
  }
  bool operator==(const Sorting&) const = default;
};

/// A `SumExperts` into m tokens of k elements.
struct Mixing {
  Device device = Device::cpu();
  int m = 0, k = 0, top_k = 0, sorted_rows = 0;
  Matrix sorted, slots, weights, addend, out;

  /// Computes up to N neighbouring elements. `Type` is that of `sorted`.
  template <DType Type, int N>
  GEMM8_INLINE void write_run(std::int64_t token, std::int64_t col) const {
    constexpr int kAtOnce = 8;  // choices whose loads are in flight together
    const int count = static_cast<int>(k - col);
    float sums[N]{};
    if (addend.present)
      with_wide_type(addend.dtype, [&](auto type) {
        Packet<decltype(type)::value, N>::load(addend.address({}, 0, token, col), addend.col_stride, count).widen(sums);
      });
    for (std::int64_t first = 0; first < top_k; first += kAtOnce) {
      int rows[kAtOnce];
      float factors[kAtOnce];
      Packet<Type, N> packets[kAtOnce];
      GEMM8_UNROLL
      for (int i = 0; i < kAtOnce; ++i) rows[i] = first + i < top_k ? int32_at(slots, token, first + i) : -1;
      with_wide_type(weights.dtype, [&](auto type) {
        constexpr DType kType = decltype(type)::value;
        const auto* row = reinterpret_cast<const Bits<kType>*>(weights.data) + token * weights.row_stride;
        GEMM8_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          factors[i] = first + i < top_k ? decode<kType>(row[(first + i) * weights.col_stride]) : 0;
      });
      const auto live = [&](int i) { return rows[i] >= 0 && rows[i] < sorted_rows; };
      const auto* column = reinterpret_cast<const Bits<Type>*>(sorted.data) + col * sorted.col_stride;
      GEMM8_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        packets[i] = live(i) ? packets->load(reinterpret_cast<const char*>(column + rows[i] * sorted.row_stride),
                                             sorted.col_stride, count)
                             : Packet<Type, N>{};
      GEMM8_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        float values[N];
        packets[i].widen(values);
        GEMM8_UNROLL
        for (int j = 0; j < N; ++j) sums[j] += (live(i) ? factors[i] : 0) * values[j];
      }
    }
    with_wide_type(out.dtype, [&](auto type) {
      Packet<decltype(type)::value, N>::of(sums).store(out.address({}, 0, token, col), out.col_stride, count);
    });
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

}  // namespace gemm8::detail
