// The tuning table: plans that were measured to beat the cost model's choice. Not part of the public API.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>

#include "plan/inspect.h"

namespace gemm8::detail {

struct Problem;
struct DeviceInfo;

namespace tuning {

/// The products that share an entry. Its words are those of the file.
struct Case {
  std::string a, b, out;
  std::string scales;  // "row" if none varies along K; else "block" or "group", after the weights'
  std::string accumulate;
  bool gated = false, constant_b = false;
  bool activated = false;                // by an activation that has no gate
  bool addend = false;                   // of any type and layout
  bool row_major = false;                // the kernel reads the weights as [K, N]
  std::int64_t batch = 1, n = 0, k = 0;  // n counts weight rows: the gate's and the up projection's
  std::int64_t m = 0;                    // stands for its whole `token_range`

  auto operator<=>(const Case&) const = default;
};

/// Of the file's format. Version 2 added `activated` and `addend`.
constexpr int kVersion = 2;

/// Calls `visit(name, field)` for each field that a case has in this version of the format.
template <class AnyCase, class Visitor>
void visit_fields(AnyCase& key, Visitor&& visit, int version = kVersion) {
  visit("m", key.m), visit("n", key.n), visit("k", key.k), visit("batch", key.batch);
  visit("a", key.a), visit("b", key.b), visit("out", key.out), visit("scales", key.scales);
  visit("accumulate", key.accumulate), visit("gated", key.gated), visit("constant_b", key.constant_b);
  visit("row_major", key.row_major);
  if (version >= 2) visit("activated", key.activated), visit("addend", key.addend);
}

/// The first and the last token count that share an entry with `m`.
GEMM8_API std::pair<std::int64_t, std::int64_t> token_range(std::int64_t m);
/// Empty if the product cannot be tuned, or tables are ignored.
GEMM8_API std::optional<Case> case_of(const Matmul& product);
std::optional<Case> case_of(const Problem& repacked);

/// The candidate that the device's table asks for, or null. Only what the planner itself proposes is ever launched.
const Candidate* pick(const Problem& repacked, const DeviceInfo& device, std::span<const Candidate> candidates);

GEMM8_API bool has_entry(Device device, const Case& key);
/// Takes effect in this process at once. An empty `winner` says that the default is best.
GEMM8_API void record(Device device, const Case& key, const std::optional<Config>& winner);
/// Merges what this process recorded into the device's file. Returns why it could not, or an empty string.
GEMM8_API std::string save(Device device);
GEMM8_API std::string path(Device device);
/// Drops what was loaded and recorded, so that the environment and the files are read again.
GEMM8_API void forget();

/// Receives the one warning about a table that cannot be used. Without a handler it goes to stderr.
GEMM8_API void on_warning(void (*handler)(const std::string& message));

}  // namespace tuning
}  // namespace gemm8::detail
