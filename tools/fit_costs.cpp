// Fits the Hopper cost model to what `python -m gemm8._bench.sweep` measured, and rewrites its header:
//
//   fit_costs src/cuda/hopper/cost_model.h plans.csv...
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <random>
#include <regex>
#include <sstream>

#include "cuda/hopper/cost.h"

namespace gemm8::detail::hopper {
namespace {

using Constants = std::array<double, sizeof(CostModel) / sizeof(double)>;
using Row = std::map<std::string, std::string>;

struct Trial {
  Variant variant;
  Config config;
  double measured;
};

struct Shape {
  Problem problem;
  std::vector<Trial> trials;
};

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

Problem problem_of(const Row& row) {
  const std::string& types = row.at("types");
  const auto type_at = [&](std::size_t start) {
    return types.compare(start, 4, "bf16") == 0 ? DType::bf16 : DType::e4m3;  // only the size counts
  };
  Problem problem;
  problem.m = std::stoi(row.at("m"));
  problem.n = std::stoi(row.at("n"));
  problem.k = std::stoi(row.at("k"));
  problem.batch.count = std::stoi(row.at("batch"));
  problem.constant_b = row.at("constant_b") == "1";
  problem.a = {.row_stride = problem.m > 1 ? problem.k : 0, .col_stride = 1, .dtype = type_at(0)};
  problem.weights[0].b = {.row_stride = problem.k, .col_stride = 1, .dtype = type_at(types.find('*') + 1)};
  problem.out.dtype = DType::bf16;
  return problem;
}

/// By their shapes. Other kernels' rows, and plans that did not run, are left out.
void add_trials(const std::string& path, std::map<std::string, Shape>& shapes) {
  const std::regex kernel(R"((wide|skinny)_\w+?_(\d+)x(\d+)(_chained|_block|_group)?)");
  for (const Row& row : read_rows(path)) {
    std::smatch name;
    if (!std::regex_match(row.at("kernel"), name, kernel) || row.at("measured_us").empty()) continue;
    const auto number = [&](const char* column) { return std::stoi(row.at(column)); };
    std::string key = path + ' ';  // times from different runs do not compare
    for (const char* column : {"types", "batch", "m", "n", "k", "constant_b"}) key += row.at(column) + ' ';
    Shape& shape = shapes.try_emplace(key, problem_of(row)).first->second;
    const Sum sum = name[4] == "_chained" ? Sum::chained
                    : name[4] == "_block" ? Sum::block_scaled
                    : name[4] == "_group" ? Sum::group_scaled
                                          : Sum::promoted;
    const auto share = static_cast<Share>(std::ranges::find(kShareNames, row.at("share")) - kShareNames.begin());
    shape.trials.push_back(
        {{name[1] == "wide" ? Family::wide : Family::skinny, shape.problem.a.dtype, shape.problem.weights[0].b.dtype,
          std::stoi(name[2]), std::stoi(name[3]), sum},
         {{}, number("tile_n"), number("splits"), share, number("stages"), number("blocks"), number("band")},
         std::stod(row.at("measured_us"))});
  }
}

struct Score {
  double loss;   // the time of the plan that the model picks, over the best plan's
  double error;  // in log time, weighted to the fastest plans, and mostly without what the shape's plans have in common
};

Score score(const Shape& shape, const CostModel& model) {
  static const DeviceInfo h100{Device::cuda(), "H100", 90, 132};
  const double best = std::ranges::min(shape.trials, {}, &Trial::measured).measured;
  double least = INFINITY, picked = 0, weights = 0, sum = 0, squares = 0;
  for (const Trial& trial : shape.trials) {
    const double estimate = estimate_microseconds(trial.variant, shape.problem, h100, trial.config, model);
    if (estimate < least) least = estimate, picked = trial.measured;
    const double weight = std::max(0.02, std::pow(best / trial.measured, 8)),
                 error = std::log(estimate / trial.measured);
    weights += weight, sum += weight * error, squares += weight * error * error;
  }
  return {picked / best, std::sqrt(squares / weights - 0.9 * (sum / weights) * (sum / weights))};
}

/// A random search, since wrong picks have no gradient.
Constants fit(const std::map<std::string, Shape>& shapes) {
  constexpr int kTries = 30000;
  constexpr double kInertia = 0.01;  // keeps the constants that the data say little about
  const auto start = std::bit_cast<Constants>(CostModel{});
  Constants best = start;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed,cert-msc51-cpp): the same data give the same fit
  std::normal_distribution normal;

  const auto objective = [&](const Constants& constants) {
    double total = 0;
    for (std::size_t i = 0; i < start.size(); ++i) total += kInertia * std::pow(std::log(constants[i] / start[i]), 2);
    for (const auto& [key, shape] : shapes) {
      const auto [loss, error] = score(shape, std::bit_cast<CostModel>(constants));
      total += error + (loss - 1) * (1 + 25 * (loss - 1));
    }
    return total;
  };
  double least = objective(best);
  for (int i = 0; i < kTries; ++i) {
    Constants next = best;
    const double step = i % 2 ? 0.3 : 0.05;
    for (int change = 0; change <= i % 3; ++change) next[random() % next.size()] *= std::exp(step * normal(random));
    if (const double value = objective(next); value < least) least = value, best = next;
  }
  return best;
}

void report(const std::map<std::string, Shape>& shapes, const CostModel& model) {
  double total = 0;
  for (const auto& [key, shape] : shapes) {
    const double loss = score(shape, model).loss;
    total += loss;
    if (loss > 1.06) std::cout << key << "takes " << loss << " times its best plan's time\n";
  }
  std::cout << "The picks take " << total / static_cast<double>(shapes.size()) << " times as long as the best plans.\n";
}

void rewrite(const std::string& path, const Constants& constants) {
  std::ostringstream contents, result;
  contents << std::ifstream(path).rdbuf();
  std::string rest = contents.str();
  const std::regex constant(R"((double \w+ = )[^;]+)");
  for (const double value : constants) {
    std::smatch match;
    if (!std::regex_search(rest, match, constant)) throw std::runtime_error(path + " is not the cost model's header");
    result << match.prefix() << match[1] << std::setprecision(3) << value;
    rest = match.suffix();
  }
  std::ofstream(path) << result.str() << rest;
}

}  // namespace
}  // namespace gemm8::detail::hopper

int main(int count, char** arguments) try {
  using namespace gemm8::detail::hopper;
  if (count < 3) throw std::runtime_error("give the cost model's header, then the sweep's CSV files");
  std::map<std::string, Shape> shapes;
  for (int i = 2; i < count; ++i) add_trials(arguments[i], shapes);
  const Constants constants = fit(shapes);
  report(shapes, std::bit_cast<CostModel>(constants));
  rewrite(arguments[1], constants);
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
