// Grouped products, and the routing around them, on the CPU.
#include "cpu/experts.h"

#include <numeric>

#include "core/destination.h"
#include "core/fold.h"
#include "core/text.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

constexpr int kRun = 64;

/// The dense product of one batch entry.
Problem entry_of(Problem problem, int entry) {
  problem.bounds = problem.entries = {};
  problem.bounded_by = Bounds::none;
  visit_matrices(problem, [&](Matrix& matrix) {
    if (matrix.present) matrix.data = matrix.address(problem.batch, entry);
  });
  problem.batch = {};
  return problem;
}

Problem with_rows(Problem problem, int begin, int end) {
  const Problem whole = problem;
  problem.visit_rows([&]<class Part>(Part& part) {
    if constexpr (std::is_same_v<Part, ScaleGrid>)
      part.first_row += begin;
    else if (part.present)
      part.data = part.address({}, 0, begin);
  });
  if (problem.gathered.present) {
    problem.a = whole.a, problem.scale_a = whole.scale_a;
    problem.gathered.data += begin * sizeof(std::int32_t);
  }
  problem.m = end - begin;
  return problem;
}

/// `begin` is a multiple of a group.
Problem with_k(Problem problem, int begin, int end) {
  const auto advance = [&](Matrix& operand, ScaleGrid& scale) {
    operand.data = operand.address({}, 0, 0, begin);
    if (scale.present) scale.data = scale.address({}, 0, 0, begin / kGroup);
    if (begin == end) scale = {};  // which may never have been written
  };
  advance(problem.a, problem.scale_a), advance(problem.weights[0].b, problem.weights[0].scale);
  problem.k = end - begin;
  return problem;
}

/// Where each entry's range ends, after a first 0.
std::vector<int> checked_bounds(const Problem& problem) {
  if (problem.bounded_by == Bounds::row_ends) return segment_ends(problem.bounds, problem.bound_count, problem.m);
  std::vector<int> ends{0};
  for (int entry = 0; entry < problem.bound_count; ++entry) {
    const std::int64_t end = index_at(problem.bounds, 0, entry);
    if (problem.bounded_by == Bounds::row_counts && (end < 0 || end > problem.m))
      refuse("counts[", entry, "] is ", end, ", but must be from 0 to ", problem.m, ", the rows of each entry of a.");
    if (problem.cuts_k() && (end < ends.back() || end > problem.k || (end % kGroup != 0 && end != problem.k)))
      refuse("k_offsets[", entry, "] is ", end, ", but must be from ", ends.back(), " to ", problem.k,
             ", and be K or a multiple of 128.");
    ends.push_back(static_cast<int>(end));
  }
  return ends;
}

}  // namespace

std::vector<int> segment_ends(const Matrix& offsets, int count, int rows) {
  std::vector<int> ends{0};
  for (int entry = 0; entry < count; ++entry) {
    const std::int64_t end = index_at(offsets, 0, entry);
    if (end < ends.back() || end > rows)
      refuse("offsets[", entry, "] is ", end, ", but must be from ", ends.back(), " to ", rows,
             ". Offsets are the rows where groups end: they never decrease, or pass the rows of a.");
    ends.push_back(static_cast<int>(end));
  }
  return ends;
}

void for_each_segment(const Problem& problem, const std::function<void(const Problem&)>& multiply) {
  const std::vector<int> ends = checked_bounds(problem);
  for (int bound = 0; bound < problem.bound_count; ++bound) {
    const int begin = problem.bounded_by == Bounds::row_counts ? 0 : ends[bound], end = ends[bound + 1];
    const int entry = problem.entry_of_bound(bound);
    if (problem.cuts_k())
      multiply(with_k(entry_of(problem, entry), begin, end));
    else if (begin < end && entry >= 0)
      multiply(with_rows(entry_of(problem, entry), begin, end));
  }
  if (!problem.clears_spare_rows()) return;
  for (int row = ends.back(); row < problem.m; ++row)
    for (std::int64_t col = 0; col < problem.n; col += kRun) clear_run<kRun>(problem, 0, row, static_cast<int>(col));
}

void launch(const Sorting& sorting, const Context& context) {
  const int choices = sorting.m * sorting.top_k;
  std::vector<int> free_slots(sorting.experts + 1);
  for (int choice = 0; choice < choices; ++choice)
    if (const int expert = sorting.expert_of(choice); expert >= 0) ++free_slots[expert + 1];
  std::partial_sum(free_slots.begin(), free_slots.end(), free_slots.begin());
  for (int expert = 0; expert < sorting.experts; ++expert)
    int32_at(sorting.offsets, 0, expert) = free_slots[expert + 1];
  for (int choice = 0; choice < choices; ++choice) {
    const int expert = sorting.expert_of(choice);
    sorting.place(choice, expert < 0 ? -1 : free_slots[expert]++);
  }
  if (sorting.tokens.present) return;
  for_each_task(choices, thread_count(context.stream, 0.25 * choices * sorting.k), [&](std::int64_t choice, int) {
    const int slot = sorting.slot_of(static_cast<int>(choice));
    const auto copy = [&](const Matrix& from, const Matrix& to, int count) {
      if (slot >= 0 && count > 0)
        copy_elements(from.address({}, 0, choice / sorting.top_k), from.col_stride, to.address({}, 0, slot),
                      to.col_stride, count, to.dtype);
    };
    copy(sorting.x, sorting.sorted, sorting.k);
    copy(sorting.scale, sorting.sorted_scale, sorting.scale_groups);
  });
}

void launch(const Mixing& mixing, const Context& context) {
  for_each_task(mixing.m, thread_count(context.stream, 1.0 * mixing.m * mixing.k * mixing.top_k),
                [&](std::int64_t token, int) {
                  const auto row_of = [&](const Matrix& matrix, std::int64_t row) {
                    return Row(matrix, {}, 0, static_cast<int>(row), mixing.k);
                  };
                  for (int group = 0; group < ceil_div(mixing.k, kGroup); ++group) {
                    float sums[kGroup]{}, values[kGroup];
                    if (mixing.addend.present) row_of(mixing.addend, token).read(group, sums);
                    for (int index = 0; index < mixing.top_k; ++index) {
                      const Mixing::Choice choice = mixing.choice(token, index);
                      if (choice.row < 0) continue;
                      row_of(mixing.sorted, choice.row).read(group, values, choice.weight);
                      for (int i = 0; i < kGroup; ++i) sums[i] += values[i];
                    }
                    row_of(mixing.out, token).write(group, sums);
                  }
                });
}

}  // namespace gemm8::detail::cpu
