#include "plan/tuning_file.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/text.h"

namespace gemm8::detail::tuning {

using Json = nlohmann::json;
namespace fs = std::filesystem;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Winner, kernel, tile_n, splits, share, blocks)

namespace {

constexpr const char* kFormat = "gemm8 tuning table";
constexpr int kKernelSet = 1;  // changes only if a kernel's name comes to mean another kernel
constexpr std::uintmax_t kSizeLimit = 16 << 20;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(text(parts...));
}

fs::path folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (fs::path own = variable("GEMM8_TUNING_DIR"); !own.empty()) return own;
  if (const fs::path cache = variable("XDG_CACHE_HOME"); !cache.empty()) return cache / "gemm8";
  const fs::path home = variable("HOME");
  return (home.empty() ? "/" : home) / ".cache" / "gemm8";
}

std::string file_name(std::string device_name) {
  for (char& letter : device_name) {
    const auto byte = static_cast<unsigned char>(letter);
    letter = std::isalnum(byte) ? static_cast<char>(std::tolower(byte)) : '-';
  }
  return text(device_name, ".kernels-", kKernelSet, ".json");
}

/// A file beside the table that takes its place, or else disappears.
class Draft {
 public:
  explicit Draft(const fs::path& table)
      : table_(table), path_(text(table.string(), '.', std::random_device()(), ".tmp")) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }

  void write(const std::string& contents) const {
    std::ofstream file(path_, std::ios::binary);
    file << contents;
    file.close();
    if (!file) fail("it cannot be written: ", std::generic_category().message(errno));
  }
  void publish() const { fs::rename(path_, table_); }

 private:
  fs::path table_, path_;
};

}  // namespace

File::File(std::string device_name) : device_name_(std::move(device_name)), path_(folder() / file_name(device_name_)) {}

std::optional<std::string> File::contents() const {
  if (!fs::exists(path_)) return {};
  if (!fs::is_regular_file(path_)) fail("it is not a regular file");
  if (fs::file_size(path_) > kSizeLimit) fail("it is larger than ", kSizeLimit >> 20, " MB");
  std::ifstream file(path_, std::ios::binary);
  if (!file) fail("it cannot be read: ", std::generic_category().message(errno));
  return std::string(std::istreambuf_iterator<char>(file), {});
}

Entries File::parse(const std::optional<std::string>& contents) const try {
  if (!contents) return {};
  const Json table = Json::parse(*contents);
  if (!table.contains("format") || table["format"] != kFormat) fail("it is not a ", kFormat);
  const int version = table.at("version");
  if (version < 1 || version > kVersion)
    fail("it has version ", version, ", but this gemm8 reads 1 to ", kVersion,
         version > kVersion ? " and needs an upgrade" : "");
  if (const std::string device = table.at("device"); device != device_name_)
    fail("it is for ", device, ", not ", device_name_);
  if (const int set = table.at("kernel_set"); set != kKernelSet)
    fail("it is for kernel set ", set, ", not ", kKernelSet);

  Entries entries;
  for (const Json& entry : table.at("entries").get_ref<const Json::array_t&>()) {
    Case key;  // A field that an older version lacks keeps its default, which is how those entries were timed.
    visit_fields(key, [&](const char* name, auto& field) { entry.at(name).get_to(field); }, version);
    key.m = token_range(key.m).second;
    const Json& plan = entry.at("plan");
    entries[key] = plan.is_null() ? std::nullopt : std::optional(plan.get<Winner>());
  }
  return entries;
} catch (const Json::exception& error) {
  fail("it is damaged, or not UTF-8 JSON: ", error.what());
}

std::string File::print(const Entries& entries) const {
  Json list = Json::array();
  for (const auto& [key, winner] : entries) {
    Json& entry = list.emplace_back(Json{{"plan", winner ? Json(*winner) : Json()}});
    visit_fields(key, [&](const char* name, const auto& field) { entry[name] = field; });
  }
  const Json table{{"format", kFormat},
                   {"version", kVersion},
                   {"device", device_name_},
                   {"kernel_set", kKernelSet},
                   {"entries", list}};
  return table.dump(1) + '\n';
}

Entries File::read() const { return parse(contents()); }

// A lock could outlive its holder on a network file system. Instead, a writer starts again if another got in while it
// drafted. One that gets in between the last look and the rename loses entries, which only means tuning them again.
void File::merge(const Entries& fresh) const {
  constexpr int kAttempts = 64;
  fs::create_directories(path_.parent_path());
  const fs::path target = fs::weakly_canonical(path_);  // a link to a shared table stays a link
  // A rename would pass over the file's own mode.
  if (fs::exists(target) && (fs::status(target).permissions() & fs::perms::owner_write) == fs::perms::none)
    fail("it is read-only");
  const Draft draft(target);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const std::optional<std::string> before = contents();
    Entries merged = fresh;
    merged.merge(parse(before));
    draft.write(print(merged));
    if (contents() == before) break;
  }
  draft.publish();
}

}  // namespace gemm8::detail::tuning
