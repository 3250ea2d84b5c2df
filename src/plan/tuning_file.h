// A tuning table on disk.
#pragma once

#include <filesystem>
#include <map>

#include "plan/tuning.h"

namespace gemm8::detail::tuning {

/// The part of a `Config` that holds over a range of tokens. The planner completes it.
struct Winner {
  std::string kernel;
  int tile_n = 0, splits = 1;
  std::string share;
  int blocks = 0;
};

/// No winner means that the default plan is best.
using Entries = std::map<Case, std::optional<Winner>>;

/// The file for one model of device. Its functions throw an exception whose text says what is wrong with the file.
class File {
 public:
  explicit File(std::string device_name);

  const std::filesystem::path& path() const { return path_; }
  /// A missing file has no entries.
  Entries read() const;
  /// Replaces the file in one step, with `fresh` on top of what it holds. A file that cannot be read is left alone.
  void merge(const Entries& fresh) const;

 private:
  std::optional<std::string> contents() const;
  Entries parse(const std::optional<std::string>& contents) const;
  std::string print(const Entries& entries) const;

  std::string device_name_;
  std::filesystem::path path_;
};

}  // namespace gemm8::detail::tuning
