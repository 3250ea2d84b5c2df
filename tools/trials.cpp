#include "trials.h"

#include <algorithm>
#include <fstream>
#include <regex>
#include <sstream>

namespace gemm8::detail::hopper {
namespace {

using Row = std::map<std::string, std::string>;

std::vector<Row> read_rows(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::vector<std::string> columns;
  std::vector<Row> rows;
  for (std::string line; std::getline(file, line);) {
    std::istringstream stream(line);
    std::vector<std::string> cells;
    for (std::string cell; std::getline(stream, cell, ',');) cells.push_back(cell);
    if (columns.empty()) {
      columns = cells;
      continue;
    }
    Row& row = rows.emplace_back();
    for (std::size_t i = 0; i < std::min(cells.size(), columns.size()); ++i) row[columns[i]] = cells[i];
  }
  return rows;
}

/// The type whose name `text` starts with.
DType type_named(std::string_view text) {
  for (const DType type : kNumberTypes)
    if (text.starts_with(name_of(type))) return type;
  throw std::runtime_error("no type is named " + std::string(text));
}

/// Gives the problem the weights that the benchmarks call `name`.
void set_weights(Problem& problem, std::string_view name) {
  using enum DType;
  struct FourBits {
    std::string_view name;
    DType codes, scales;
    int shift;
  };
  constexpr FourBits kKinds[]{{"int4", int4, bf16, 7},
                              {"uint4", uint4, bf16, 7},
                              {"int4-32", int4, bf16, 5},
                              {"mxfp4", e2m1, e8m0, 5},
                              {"nvfp4", e2m1, e4m3, 4}};
  const auto* kind = std::ranges::find(kKinds, name.substr(0, name.find(' ')), &FourBits::name);
  const DType type = kind == std::end(kKinds) ? type_named(name) : kind->codes;
  problem.weights[0].b = {.row_stride = is_four_bit(type) ? problem.k / 2 : problem.k, .col_stride = 1, .dtype = type};
  if (!is_four_bit(type)) return;
  problem.groups[0] = {.scales = {.dtype = kind->scales, .present = true},
                       .zeros = {.dtype = uint8, .present = type == uint4},
                       .shift = kind->shift};
  if (codes_of(problem) != Codes::integers) problem.a.dtype = bf16;  // as a plan widens FP8 tokens
}

Problem problem_of(const Row& row) {
  const std::string& types = row.at("types");
  const auto number = [&](const char* column) { return std::stoi(row.at(column)); };
  const auto activation = std::ranges::find(kActivations, row.at("activation"), &NamedActivation::name);
  Problem problem;
  if (activation != kActivations.end()) problem.activation = activation->computes;
  problem.m = number("m");
  problem.n = number("n") / problem.projections();
  problem.k = number("k");
  problem.batch.count = number("batch");
  problem.a = {.row_stride = problem.m > 1 ? problem.k : 0, .col_stride = 1, .dtype = type_named(types)};
  set_weights(problem, types.substr(types.find('*') + 1));
  problem.weights[0].bias.present = number("bias") != 0;
  problem.out = {.row_stride = problem.n, .col_stride = 1, .dtype = type_named(row.at("out")), .present = true};
  if (number("addend") != 0) problem.addend = problem.out;
  return problem;
}

}  // namespace

void add_trials(const std::string& path, Shapes& shapes) {
  const std::regex kernel(R"((wide|skinny|turned)_\w+?_(\d+)x(\d+)(_chained|_block|_group)?)");
  for (const Row& row : read_rows(path)) {
    std::smatch name;
    if (!std::regex_match(row.at("kernel"), name, kernel) || row.at("measured_us").empty()) continue;
    const auto number = [&](const char* column) { return std::stoi(row.at(column)); };
    std::string key = path + ' ';  // times from different runs do not compare
    for (const char* column : {"types", "batch", "m", "n", "k", "constant_b", "apart", "activation", "addend", "out"})
      key += row.at(column) + ' ';
    Shape& shape = shapes.try_emplace(key, problem_of(row), number("apart") != 0).first->second;
    const Family family = name[1] == "wide" ? Family::wide : name[1] == "skinny" ? Family::skinny : Family::turned;
    const Sum sum = name[4] == "_chained" ? Sum::chained
                    : name[4] == "_block" ? Sum::block_scaled
                    : name[4] == "_group" ? Sum::group_scaled
                                          : Sum::promoted;
    const auto share = static_cast<Share>(std::ranges::find(kShareNames, row.at("share")) - kShareNames.begin());
    const DType weights = shape.problem.has_four_bits() ? DType::int4 : shape.problem.weights[0].b.dtype;
    shape.trials.push_back(
        {{family, shape.problem.a.dtype, weights, std::stoi(name[2]), std::stoi(name[3]), sum},
         {{}, number("tile_n"), number("splits"), share, number("stages"), number("blocks"), number("band")},
         std::stod(row.at("measured_us"))});
  }
}

}  // namespace gemm8::detail::hopper
