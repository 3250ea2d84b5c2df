// Grouped products, and the routing around them, on the CPU.
#include "cpu/experts.h"

#include <numeric>

#include "core/destination.h"
#include "core/text.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

constexpr int kRun = 64;

/// The dense product of one segment's rows.
Problem segment_of(Problem problem, int entry, int begin, int end) {
  problem.visit_others([&](Matrix& matrix) {
    if (matrix.present) matrix.data = matrix.address(problem.batch, entry);
  });
  problem.visit_rows([&]<class Part>(Part& part) {
    if constexpr (std::is_same_v<Part, ScaleGrid>)
      part.first_row += begin;
    else if (part.present)
      part.data = part.address({}, 0, begin);
  });
  problem.m = end - begin;
  problem.batch = {};
  problem.offsets = {};
  return problem;
}

}  // namespace

void for_each_segment(const Problem& problem, const std::function<void(const Problem&)>& multiply) {
  std::vector<int> ends{0};
  for (int entry = 0; entry < problem.batch.count; ++entry) {
    const std::int64_t end = index_at(problem.offsets, 0, entry);
    if (end < ends.back() || end > problem.m)
      refuse("offsets[", entry, "] is ", end, ", but must be from ", ends.back(), " to ", problem.m,
             ". Offsets are the rows where groups end: they never decrease, or pass the rows of a.");
    ends.push_back(static_cast<int>(end));
  }
  for (int entry = 0; entry < problem.batch.count; ++entry)
    if (ends[entry] < ends[entry + 1]) multiply(segment_of(problem, entry, ends[entry], ends[entry + 1]));
  for (int row = ends.back(); row < problem.m; ++row)
    for (std::int64_t col = 0; col < problem.n; col += kRun) clear_run<kRun>(problem, row, static_cast<int>(col));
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
    sorting.slot_of(choice) = expert < 0 ? -1 : free_slots[expert]++;
  }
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
