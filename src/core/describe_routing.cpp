#include "core/arguments.h"
#include "core/describe.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

void check_rank(const char* name, const View& view, int rank, const char* form) {
  if (view.shape.size() != rank) refuse(name, " has shape ", view.shape, ". Use ", form, ".");
}

void describe_copies(const Arguments& arguments, const SortByExpert& sort, Sorting& sorting) {
  check_rank("x", sort.x, 2, "[tokens, K]");
  if (sort.x.shape[0] != sorting.m)
    refuse("expert_ids has shape ", sort.expert_ids.shape, ", but x is ", sort.x.shape,
           ". Give it a row for each token.");
  const std::int64_t choices = element_count(sort.expert_ids.shape);
  arguments.check_output("sorted", sort.sorted, {choices, sort.x.shape[1]}, {sort.x.dtype});
  sorting.k = static_cast<int>(sort.x.shape[1]);
  sorting.x = arguments.matrix(sort.x);
  sorting.sorted = arguments.matrix(sort.sorted);
  if (sort.scale.has_value() != sort.sorted_scale.has_value()) refuse("set both scale and sorted_scale, or neither.");
  if (!sort.scale || !sort.sorted_scale) return;
  check_token_scales(arguments, *sort.scale, sort.x);
  arguments.check_output("sorted_scale", *sort.sorted_scale, {choices, sort.scale->shape[1]}, {DType::fp32});
  sorting.scale_groups = static_cast<int>(sort.scale->shape[1]);
  sorting.scale = arguments.matrix(*sort.scale);
  sorting.sorted_scale = arguments.matrix(*sort.sorted_scale);
}

}  // namespace

void check_token_scales(const Arguments& arguments, const View& scale, const View& x) {
  arguments.check("the scale of x", scale, {DType::fp32});
  if (scale.shape.size() != 2 || scale.shape[0] != x.shape[0])
    refuse("the scale of x has shape ", scale.shape, ", but x is ", x.shape,
           ". Tokens are moved one by one: use tensor, row or group scales.");
}

Sorting describe(const SortByExpert& sort) {
  const View beside_ids(nullptr, DType::fp32, sort.expert_ids.device, {0});  // the first argument must hold numbers
  const Arguments arguments(sort.tokens ? "expert_ids" : "x", sort.tokens ? beside_ids : sort.x, {});
  arguments.check("expert_ids", sort.expert_ids, kIndexTypes);
  check_rank("expert_ids", sort.expert_ids, 2, "[tokens, choices]");
  check_rank("offsets", sort.offsets, 1, "[experts]");
  const std::int64_t choices = element_count(sort.expert_ids.shape), experts = sort.offsets.shape[0];
  if (choices >= kSizeLimit)
    refuse("expert_ids has shape ", sort.expert_ids.shape, ", 2^31 choices or more. Split the call.");
  if (experts < 1 || experts > kMaxExperts) refuse("there are ", experts, " experts. Use from 1 to ", kMaxExperts, ".");
  arguments.check_output("offsets", sort.offsets, {experts}, {DType::int32});
  arguments.check_output("slots", sort.slots, sort.expert_ids.shape, {DType::int32});

  Sorting sorting;
  sorting.device = sort.expert_ids.device;
  sorting.m = static_cast<int>(sort.expert_ids.shape[0]);
  sorting.top_k = static_cast<int>(sort.expert_ids.shape[1]);
  sorting.experts = static_cast<int>(experts);
  sorting.expert_ids = arguments.matrix(sort.expert_ids);
  sorting.offsets = arguments.matrix(sort.offsets);
  sorting.slots = arguments.matrix(sort.slots);
  if (!sort.tokens) {
    describe_copies(arguments, sort, sorting);
    return sorting;
  }
  if (sort.x.shape.size() > 0 || sort.sorted.shape.size() > 0 || sort.scale || sort.sorted_scale)
    refuse("tokens is set, so nothing is copied. Leave x, sorted and the scales unset.");
  arguments.check_output("tokens", *sort.tokens, {choices}, {DType::int32});
  sorting.tokens = arguments.matrix(*sort.tokens);
  return sorting;
}

Mixing describe(const SumExperts& sum) {
  const Arguments arguments("sorted", sum.sorted, {});
  arguments.check("the experts' output", sum.sorted, kUnquantizedTypes);
  arguments.check("slots", sum.slots, {DType::int32});
  arguments.check("expert_weights", sum.expert_weights, kUnquantizedTypes);
  check_rank("sorted", sum.sorted, 2, "[rows, N]");
  check_rank("slots", sum.slots, 2, "[tokens, choices]");
  if (sum.expert_weights.shape != sum.slots.shape)
    refuse("expert_weights has shape ", sum.expert_weights.shape, ". Use ", sum.slots.shape,
           ", a weight for each choice.");
  const Dims shape{sum.slots.shape[0], sum.sorted.shape[1]};
  arguments.check_output("out", sum.out, shape, kUnquantizedTypes);

  Mixing mixing;
  mixing.device = sum.sorted.device;
  mixing.m = static_cast<int>(shape[0]);
  mixing.k = static_cast<int>(shape[1]);
  mixing.top_k = static_cast<int>(sum.slots.shape[1]);
  mixing.sorted_rows = static_cast<int>(sum.sorted.shape[0]);
  mixing.sorted = arguments.matrix(sum.sorted);
  mixing.slots = arguments.matrix(sum.slots);
  mixing.weights = arguments.matrix(sum.expert_weights);
  mixing.out = arguments.matrix(sum.out);
  if (sum.addend) {
    arguments.check_addend(*sum.addend, shape);
    mixing.addend = arguments.matrix(*sum.addend);
  }
  return mixing;
}

}  // namespace gemm8::detail
