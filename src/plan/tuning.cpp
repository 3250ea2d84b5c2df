#include "plan/tuning.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <mutex>

#include "core/text.h"
#include "plan/choose.h"
#include "plan/tuning_file.h"

namespace gemm8::detail::tuning {
namespace {

struct Table {
  File file;
  Entries entries{}, recorded{};
  bool loaded = false;
  std::string fault{};  // why the file is not used, if it is not
};

std::mutex mutex;
std::map<std::string, Table> tables;  // by the device's name

void print_warning(const std::string& message) { std::cerr << message << '\n'; }
std::atomic warn = &print_warning;

/// Calls `use(table)` under the lock. A table's first failure is reported after it, since a handler may throw.
template <class Use>
void with_table(const DeviceInfo& device, Use&& use) {
  std::string warning;
  {
    const std::lock_guard lock(mutex);
    auto found = tables.find(device.name);
    if (found == tables.end()) found = tables.emplace(device.name, Table{File(device.name)}).first;
    Table& table = found->second;
    const auto attempt = [&](const char* verb, auto&& action) {
      try {
        action();
      } catch (const std::runtime_error& error) {
        table.fault = error.what();
        warning = text("gemm8: the tuning table ", table.file.path().string(), " is not ", verb, ", because ",
                       error.what(), ". It is left as it is. Move it away, or set GEMM8_TUNING_DIR to another folder.");
      }
    };
    if (!std::exchange(table.loaded, true)) attempt("used", [&] { table.entries = table.file.read(); });
    attempt("saved", [&] { use(table); });
  }
  if (!warning.empty()) warn.load()(warning);
}

bool ignores_tables() {
  const char* value = std::getenv("GEMM8_IGNORE_TUNING");
  return value && *value && std::string_view(value) != "0";
}

std::string groups_word(const GroupScales& groups) {
  return groups.shift == GroupScales::kWholeRow ? "row" : text("group", 1 << groups.shift);
}

Case for_whole_range(Case key) {
  key.m = token_range(key.m).second;
  return key;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> token_range(std::int64_t m) {
  m = std::clamp<std::int64_t>(m, 1, INT32_MAX);
  const auto octave = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(m)));
  // Up to 1024, an entry covers the counts that take the same number of the same tiles.
  const std::int64_t width = m <= 8 ? 8 : m <= 256 ? octave / 2 : std::max<std::int64_t>(128, octave / 8);
  const std::int64_t last = round_up(m, width);
  return {last - width + 1, last};
}

std::optional<Case> case_of(const Problem& repacked) {
  if (repacked.k == 0 || repacked.backend == Backend::cublaslt || repacked.out_group_scales.present ||
      repacked.bounded() || repacked.batch_invariant || repacked.limits_blocks() || ignores_tables())
    return {};
  constexpr const char* kModes[]{"precise", "exact", "fast"};
  return Case{.a = name_of(repacked.a.dtype),
              .b = name_of(repacked.weights[0].b.dtype),
              .out = name_of(repacked.out.dtype),
              .scales = repacked.has_four_bits()                    ? groups_word(repacked.groups[0])
                        : !repacked.scales_vary_along_k()           ? "row"
                        : repacked.weights[0].scale.varies_by_row() ? "group"
                                                                    : "block",
              .accumulate = kModes[static_cast<int>(repacked.accumulate)],
              .gated = repacked.gated(),
              .constant_b = repacked.constant_b,
              .activated = !repacked.gated() && repacked.activation.curve != Curve::identity,
              .addend = repacked.addend.present,
              .row_major = repacked.weights_are_row_major(),
              .batch = repacked.batch.count,
              .n = std::int64_t{repacked.n} * repacked.projections(),
              .k = repacked.k,
              .m = repacked.m};
}

const Candidate* pick(const Problem& repacked, const DeviceInfo& device, std::span<const Candidate> candidates) {
  const std::optional<Case> key = case_of(repacked);
  if (!key) return nullptr;
  std::optional<Winner> winner;
  with_table(device, [&](const Table& table) {
    if (const auto entry = table.entries.find(for_whole_range(*key)); entry != table.entries.end())
      winner = entry->second;
  });
  if (!winner) return nullptr;

  const Candidate* nearest = nullptr;
  const auto distance = [&, blocks = winner->blocks](const Candidate& candidate) {
    return std::abs(std::int64_t{candidate.config.blocks} - blocks);
  };
  for (const Candidate& candidate : candidates) {
    const Config& config = candidate.config;
    const bool matches = config.kernel == winner->kernel && config.tile_n == winner->tile_n &&
                         config.splits == winner->splits &&
                         kShareNames[static_cast<int>(config.share)] == winner->share;
    if (matches && (!nearest || distance(candidate) < distance(*nearest))) nearest = &candidate;
  }
  return nearest;
}

bool has_entry(Device device, const Case& key) {
  bool found = false;
  with_table(device_info(device), [&](const Table& table) { found = table.entries.contains(for_whole_range(key)); });
  return found;
}

void record(Device device, const Case& key, const std::optional<Config>& winner) {
  std::optional<Winner> entry;
  if (winner)
    entry = {std::string(winner->kernel), winner->tile_n, winner->splits,
             std::string(kShareNames[static_cast<int>(winner->share)]), winner->blocks};
  with_table(device_info(device), [&](Table& table) {
    table.entries[for_whole_range(key)] = table.recorded[for_whole_range(key)] = entry;
    invalidate_choices();
  });
}

std::string save(Device device) {
  const DeviceInfo& info = device_info(device);
  with_table(info, [](const Table& table) {
    if (table.fault.empty() && !table.recorded.empty()) table.file.merge(table.recorded);
  });
  std::string fault;
  with_table(info, [&](const Table& table) { fault = table.fault; });
  return fault;
}

std::string path(Device device) { return File(device_info(device).name).path().string(); }

void forget() {
  const std::lock_guard lock(mutex);
  tables.clear();
  invalidate_choices();
}

void on_warning(void (*handler)(const std::string& message)) { warn = handler; }

}  // namespace gemm8::detail::tuning
