#include "layers/prepared.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/addresses.h"
#include "layers/fields.h"
#include "plan/choose.h"
#include "plan/state.h"

namespace gemm8::detail::layers {
namespace {

/// All that a layer's checks, steps and plan can depend on, as a list of numbers.
class Layout {
 public:
  template <class Layer>
  explicit Layout(const Layer& layer) {
    std::uint64_t* next = words_.data();
    const auto add_tensor = [&](const char*, const View& view) {
      const auto& [data, dtype, device, shape, strides] = view;
      const auto misalignment = reinterpret_cast<std::uintptr_t>(data) % kAlignment;
      *next++ = std::uint64_t{static_cast<std::uint32_t>(device.index())} << 32 | misalignment << 24 |
                static_cast<unsigned>(dtype) << 16 | shape.size() << 8 | strides.size();
      for (const std::int64_t size : shape) *next++ = size;
      for (const std::int64_t stride : strides) *next++ = stride;
    };
    const auto add_option = [&]<class Option>(Option value) {
      if constexpr (std::is_floating_point_v<Option>)
        *next++ = std::bit_cast<std::uint32_t>(value);
      else
        *next++ = static_cast<std::uint64_t>(value);
    };
    visit_fields(layer, add_tensor, add_option);
    count_ = next - words_.data();
  }

  std::span<const std::uint64_t> words() const { return {words_.data(), count_}; }
  /// Its high bits are the best mixed.
  std::uint64_t hash() const {
    std::uint64_t sum = 0;
    for (const std::uint64_t word : words()) sum = std::rotl(sum, 7) + word;
    return (sum ^ sum >> 32) * 0x9E3779B97F4A7C15;
  }

 private:
  std::array<std::uint64_t, kMostTensors * (1 + 2 * Dims::kMaxRank) + kMostOptions> words_;
  std::size_t count_;
};

template <class Layer>
struct Entry {
  std::vector<std::uint64_t> layout;
  unsigned generation = 0;
  std::shared_ptr<const Prepared<Layer>> prepared;
};

/// The entries among which a layout may be, the newest first.
template <class Layer>
std::span<Entry<Layer>> set_for(const Layout& layout) {
  constexpr unsigned kSetBits = 5;
  thread_local std::array<std::array<Entry<Layer>, 8>, 1U << kSetBits> sets;
  return sets[layout.hash() >> (64 - kSetBits)];
}

template <class Layer>
Sequence describe_steps(Layer layer, const Plan& plan) {
  int region = kWorkspaceRegion;
  visit_tensors(layer, [&](const char*, View& view) { view.data = stand_in(++region, view.data); });
  const Chain chain = chain_of(layer, stand_in(kWorkspaceRegion, nullptr));
  return {plan, chain.steps(), chain.temporaries_bytes()};
}

}  // namespace

template <class Layer>
std::shared_ptr<const Prepared<Layer>> Prepared<Layer>::remembered(const Layer& layer) {
  const Layout layout(layer);
  const unsigned generation = choice_generation();
  for (const Entry<Layer>& entry : set_for<Layer>(layout))
    if (entry.generation == generation && std::ranges::equal(entry.layout, layout.words())) return entry.prepared;
  return nullptr;
}

template <class Layer>
std::shared_ptr<const Prepared<Layer>> Prepared<Layer>::of(const Layer& layer) {
  if (auto prepared = remembered(layer)) return prepared;
  const unsigned generation = choice_generation();  // before the plan, in case another thread changes the table
  auto prepared = std::make_shared<const Prepared>(layer, plan_chain(chain_of(layer)));
  const Layout layout(layer);
  const auto set = set_for<Layer>(layout);
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = {{layout.words().begin(), layout.words().end()}, generation, prepared};
  return prepared;
}

template <class Layer>
Prepared<Layer>::Prepared(const Layer& layer, const Plan& plan) : sequence_(describe_steps(layer, plan)) {}

template <class Layer>
void Prepared<Layer>::run(const Layer& layer, Workspace workspace, Stream stream) const {
  workspace = checked_workspace(PlanState::of(plan()), workspace);
  std::array<const void*, 1 + kMostTensors> regions;
  std::array<NamedView, kMostTensors> inputs;
  std::size_t region = kWorkspaceRegion, input_count = 0;
  regions[region] = workspace.data;
  visit_tensors(layer, [&](const char* name, const View& view) {
    regions[++region] = view.data;
    if (&view != &layer.out && !(layer.residual && &view == &*layer.residual)) inputs[input_count++] = {name, &view};
  });
  // The temporaries lie apart by construction, so only the caller's own tensors can overlap.
  check_addresses(layer.out, {inputs.data(), input_count}, layer.residual, workspace);
  sequence_.launch({regions.data(), region + 1}, stream);
}

template class Prepared<Linear>;
template class Prepared<Mlp>;
template class Prepared<Moe>;

}  // namespace gemm8::detail::layers
