// Fits the Hopper cost model to what `python -m gemm8._bench.sweep` measured, and rewrites its header:
//
//   fit_costs src/cuda/hopper/cost_model.h PREFIX plans.csv...
//
// Only the constants whose names start with PREFIX move. It may be empty.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <random>
#include <regex>
#include <sstream>

#include "trials.h"

namespace gemm8::detail::hopper {
namespace {

using Constants = std::array<double, sizeof(CostModel) / sizeof(double)>;
using Vector = std::vector<double>;
using Places = std::vector<std::size_t>;  // among the constants

constexpr std::size_t kConstants = Constants().size();
constexpr double kInertia = 0.02;  // keeps the constants that the data say little about
constexpr Constants kStart = std::bit_cast<Constants>(CostModel{});

/// Returns the time of the plan that the model picks, over the best plan's. Adds each plan's error in log time to
/// `errors`, weighted to the fastest plans, and mostly without what all the shape's plans have in common.
double judge(const Shape& shape, const Constants& constants, Vector& errors) {
  static const DeviceInfo h100{Device::cuda(), "H100", 90, 132};
  constexpr double kOtherKernel = 1.6, kCommonShare = 0.7;
  const auto model = std::bit_cast<CostModel>(constants);
  const double best = std::ranges::min(shape.trials, {}, &Trial::measured).measured;
  const auto weight_of = [&](const Trial& trial) {
    const double ratio = best / trial.measured, fourth = ratio * ratio * ratio * ratio;
    return std::max(0.03, fourth * fourth);
  };
  const std::size_t first = errors.size();
  double least = INFINITY, picked = 0, weights = 0, sum = 0;
  for (const Trial& trial : shape.trials) {
    const double estimate = estimate_microseconds(trial.variant, shape.problem, h100, trial.config, model);
    if (estimate < least) least = estimate, picked = trial.measured;
    errors.push_back(std::log(std::max(estimate + (shape.apart ? kOtherKernel : 0), 0.1) / trial.measured));
    weights += weight_of(trial), sum += weight_of(trial) * errors.back();
  }
  for (std::size_t i = 0; i < shape.trials.size(); ++i)
    errors[first + i] =
        (errors[first + i] - kCommonShare * sum / weights) * std::sqrt(weight_of(shape.trials[i]) / weights);
  return picked / best;
}

double dot(const Vector& x, const Vector& y) { return std::inner_product(x.begin(), x.end(), y.begin(), 0.0); }

struct Verdict {
  Verdict(const Shapes& shapes, const Constants& constants) {
    for (const auto& [key, shape] : shapes) {
      const double loss = judge(shape, constants, errors) - 1;
      wrong_picks += loss * (1 + 10 * loss);
    }
    for (std::size_t i = 0; i < kConstants; ++i) errors.push_back(kInertia * std::log(constants[i] / kStart[i]));
  }
  double squares() const { return dot(errors, errors); }

  Vector errors;
  double wrong_picks = 0;
};

/// Gaussian elimination, on a positive definite matrix whose rows end with the right-hand side.
Vector solve(std::vector<Vector> rows) {
  for (std::size_t pivot = 0; pivot < rows.size(); ++pivot)
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (std::size_t col = pivot; col <= rows.size(); ++col) rows[row][col] -= factor * rows[pivot][col];
    }
  Vector solution(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) solution[i] = rows[i].back() / rows[i][i];
  return solution;
}

/// Levenberg and Marquardt's least squares, on the constants' logarithms, which keeps them positive.
Constants fit_times(const Shapes& shapes, const Places& free) {
  constexpr int kRounds = 16;
  constexpr double kNudge = 1e-3;
  Constants best = kStart;
  double damping = 0.1;
  for (int round = 0; round < kRounds; ++round) {
    const Verdict now(shapes, best);
    std::vector<Vector> slopes;
    for (const std::size_t i : free) {
      Constants nudged = best;
      nudged[i] *= std::exp(kNudge);
      Vector& slope = slopes.emplace_back(Verdict(shapes, nudged).errors);
      std::ranges::transform(slope, now.errors, slope.begin(), [](double x, double y) { return (x - y) / kNudge; });
    }
    std::vector<Vector> equations(free.size());
    for (std::size_t i = 0; i < free.size(); ++i) {
      for (const Vector& slope : slopes) equations[i].push_back(dot(slopes[i], slope));
      equations[i].push_back(-dot(slopes[i], now.errors));
      equations[i][i] += damping;
    }
    const Vector step = solve(equations);
    Constants next = best;
    for (std::size_t i = 0; i < free.size(); ++i) next[free[i]] *= std::exp(step[i]);
    const bool better = Verdict(shapes, next).squares() < now.squares();
    if (better) best = next;
    damping *= better ? 0.4 : 8;
  }
  return best;
}

/// A random search from there, since wrong picks have no gradient.
Constants fit_picks(const Shapes& shapes, const Places& free, Constants best) {
  constexpr int kTries = 4000;
  constexpr double kErrorWeight = 8;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed,cert-msc51-cpp): the same data give the same fit
  std::normal_distribution normal;
  const auto objective = [&](const Constants& constants) {
    const Verdict verdict(shapes, constants);
    return kErrorWeight * verdict.squares() + verdict.wrong_picks;
  };
  double least = objective(best);
  for (int i = 0; i < kTries; ++i) {
    Constants next = best;
    const double step = i % 2 ? 0.25 : 0.04;
    for (int change = 0; change <= i % 3; ++change)
      next[free[random() % free.size()]] *= std::exp(step * normal(random));
    if (const double value = objective(next); value < least) least = value, best = next;
  }
  return best;
}

void report(const Shapes& shapes, const Constants& constants) {
  double total = 0;
  Vector unused;
  for (const auto& [key, shape] : shapes) {
    const double loss = judge(shape, constants, unused);
    total += loss;
    if (loss > 1.1) std::cout << key << "takes " << loss << " times its best plan's time\n";
  }
  std::cout << "The picks take " << total / static_cast<double>(shapes.size()) << " times as long as the best plans.\n";
}

std::string read(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

Places named(const std::string& path, const std::string& prefix) {
  const std::string header = read(path);
  const std::regex name(R"(double (\w+) = )");
  Places places;
  std::size_t place = 0;
  for (std::sregex_iterator each(header.begin(), header.end(), name), end; each != end; ++each, ++place)
    if (each->str(1).starts_with(prefix)) places.push_back(place);
  if (place != kConstants) throw std::runtime_error(path + " is not the header that this program was built with");
  if (places.empty()) throw std::runtime_error("no constant's name starts with " + prefix);
  return places;
}

void rewrite(const std::string& path, const Constants& constants) {
  std::ostringstream result;
  std::string rest = read(path);
  const std::regex constant(R"((double \w+ = )[^;]+)");
  for (const double value : constants) {
    std::smatch match;
    std::regex_search(rest, match, constant);
    result << match.prefix() << match[1] << std::setprecision(3) << value;
    rest = match.suffix();
  }
  std::ofstream(path) << result.str() << rest;
}

}  // namespace
}  // namespace gemm8::detail::hopper

int main(int count, char** arguments) try {
  using namespace gemm8::detail::hopper;
  if (count < 4)
    throw std::runtime_error("give the cost model's header, a prefix of its constants, and the sweep's CSV files");
  Shapes shapes;
  const Places free = named(arguments[1], arguments[2]);
  for (int i = 3; i < count; ++i) add_trials(arguments[i], shapes);
  const Constants constants = fit_picks(shapes, free, fit_times(shapes, free));
  report(shapes, constants);
  rewrite(arguments[1], constants);
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
