#include "cuda/hopper/table.h"

#include <algorithm>

#include "core/text.h"
#include "cuda/common/runtime.h"
#include "cuda/hopper/candidates.h"
#include "cuda/hopper/geometry.h"
#include "cuda/hopper/launch.h"

namespace gemm8::detail::hopper {
namespace {

constexpr int kLargestSize = INT32_MAX - 1024;  // so that a tile past the edge still has 32-bit coordinates

constexpr const char* kSumNames[]{"_chained", "", "_block", "_group"};

constexpr const char* kFamilyNames[]{"wide", "skinny", "turned"};

std::string name_of(const Variant& variant) {
  return text(kFamilyNames[static_cast<int>(variant.family)], '_', variant.a,
              variant.a == variant.b ? ""
              : variant.four_bits()  ? "_4bit"
                                     : text('_', variant.b),
              '_', variant.tile_m, 'x', variant.tile_n, kSumNames[static_cast<int>(variant.sum)],
              variant.row_major ? "_row_major" : "");
}

class HopperKernel final : public Kernel {
 public:
  explicit HopperKernel(const Entry& entry) : Kernel(name_of(entry.variant)), entry_(entry) {}

  bool runs_on(const DeviceInfo& device) const override { return device.is_hopper(); }

  Layouts reads(const Problem& problem) const override {
    const Variant& variant = entry_.variant;
    const bool transposes = variant.row_major && variant.b == problem.weights[0].b.dtype && !problem.gated() &&
                            !problem.scales_vary_along_k();
    return {.row_major_strip = transposes ? kStrip : 0,
            .strided_addend = variant.skinny(),
            .needs_widened_tokens = true,
            // With shorter groups, adding each one's sum to fp32 takes longer than 16-bit products do.
            .lacks_fp8_product = problem.has_four_bits() && codes_of(problem) != Codes::integers,
            .aligned_groups = true};
  }

  const char* why_not(const Problem& problem) const override {
    const Variant& variant = entry_.variant;
    if (problem.a.dtype != variant.a ||
        (problem.has_four_bits() ? DType::int4 : problem.weights[0].b.dtype) != variant.b)
      return "is for other types";
    if (variant.four_bits() && is_fp8(variant.a) && codes_of(problem) != Codes::integers)
      return "needs one scale for each step";
    if (problem.k == 0) return "needs a K above 0";
    if (variant.row_major != problem.weights_are_row_major()) return "is for the other layout of b";
    if (std::max({problem.m, problem.n, problem.k}) > kLargestSize || !within_tma_limits(problem.a, problem.batch) ||
        !within_tma_limits(problem.weights[0].b, problem.batch) ||
        !within_tma_limits(problem.weights[1].b, problem.batch))
      return "cannot address tensors this large";
    if (problem.cuts_k() && !variant.cuts_k()) return "has no k_offsets";
    if (problem.gathered.present && !variant.gathers()) return "does not gather its tokens";
    if (problem.gathered.present &&
        problem.a.row_stride * size_of(variant.a) > (std::int64_t{1} << 36) / problem.a_rows)
      return "gathers only from 64 GB";
    if (const char* reason = why_not_sum(problem)) return reason;
    if (variant.skinny()) return nullptr;
    if (problem.accumulate == Accumulate::exact && problem.activation.smooth())
      return "has only the approximate activations";
    if (problem.addend.present && problem.addend.col_stride != 1) return "needs an addend with contiguous rows";
    return variant.turned() ? why_not_turned(problem) : nullptr;
  }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    // With the full menu, a kernel that scales each step is never the best for scales that do not need it.
    const Variant& variant = entry_.variant;
    if (variant.a == DType::e4m3 && variant.b == DType::e4m3 && variant.scales_steps() != problem.scales_vary_along_k())
      return;
    hopper::propose(name(), variant, problem, device, found);
  }

  bool accepts(const Problem& problem, const DeviceInfo&, const Config& config) const override {
    return is_legal(entry_.variant, problem, config);
  }

  bool writes_group_scales(const Problem& problem, const Config& config) const override {
    return holds_whole_groups(entry_.variant, problem, config);
  }

  int listed_rows() const override { return entry_.variant.tile_m; }

  std::string arithmetic() const override {
    const Variant& variant = entry_.variant;
    return text(kFamilyNames[static_cast<int>(variant.family)],
                kSumNames[static_cast<int>(std::min(variant.sum, Sum::block_scaled))]);
  }

  std::size_t scratch_bytes(const Problem& problem) const override {
    return cuda::list_bytes(problem, entry_.variant.tile_m);
  }

  void launch(const Problem& problem, const Config& config, const Context& context) const override {
    shared_memory_.allow(entry_.function, problem.device);
    hopper::launch(entry_, problem, config, context);
  }

 private:
  const char* why_not_turned(const Problem& problem) const {
    if (format_of(problem.out.dtype).bits != 16 ||
        (problem.addend.present && problem.addend.dtype != problem.out.dtype))
      return "needs a 16-bit output, and an addend of the same type";
    if (problem.segmented() || problem.amax.present || problem.out_before_bias.present)
      return "has no offsets, amax or out_before_bias";
    if (problem.gated() && entry_.variant.row_parts() == 1 && !entry_.variant.pairs_halves())
      return "has no second part for an up projection";
    if (problem.gated() && entry_.variant.pairs_halves() && problem.addend.present)
      return "has no addend beside a gate";
    return nullptr;
  }

  const char* why_not_sum(const Problem& problem) const {
    const Variant& variant = entry_.variant;
    const bool varies = problem.scales_vary_along_k();
    if (varies && !variant.scales_steps()) return "takes no scales that vary along K";
    if (is_fp8(variant.a) && problem.accumulate == Accumulate::exact) return "is less accurate than asked";
    if (variant.a == DType::int8) return !varies && variant.scales_steps() ? "does not sum all of K in int32" : nullptr;
    const Accumulate enough = is_fp8(variant.a) ? Accumulate::fast : Accumulate::precise;
    if (variant.sum == Sum::chained && problem.accumulate != Accumulate::fast && problem.accumulate != enough)
      return "is less accurate than asked";
    if (variant.sum == Sum::block_scaled) {
      const int granule = variant.scale_granule();
      for (const Projection& weight : problem.weights)
        if (weight.scale.varies_by_row() || weight.scale.first_row % granule != 0 ||
            variant.tile_n / problem.projections() % granule != 0)
          return "needs weight scales in blocks that line up with its tiles";
    }
    return nullptr;
  }

  Entry entry_;
  mutable cuda::SharedMemoryLimit shared_memory_;
};

}  // namespace

void add_kernels(KernelTable& table) {
  Entries entries;
  // Batch-invariant products get the first kind of kernel that serves them, so those for any number of tokens lead.
  for (const auto add :
       {add_wide_e4m3, add_wide_e4m3_scaled, add_wide_e5m2, add_wide_chained, add_skinny_e4m3, add_skinny_other_types,
        add_skinny_weight_only, add_row_major, add_turned_64, add_turned_128, add_turned_256, add_turned_weight_only,
        add_four_bits_bf16, add_four_bits_fp16, add_four_bits_e4m3})
    add(entries);
  for (const Entry& entry : entries) table.push_back(std::make_unique<HopperKernel>(entry));
}

}  // namespace gemm8::detail::hopper
