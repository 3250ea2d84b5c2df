// The CPU's loop nest. A task is a tile of the output: it walks K in slabs, widens a slab of its tokens once, and
// streams the weights past it a few rows at a time. No result depends on the tiling, so none depends on the threads.
#include <memory>
#include <numeric>

#include "core/column_terms.h"
#include "core/four_bits.h"
#include "cpu/experts.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

constexpr int kPanelDepth = 256;  // a panel's fp32 sums of that many int8 products are exact
constexpr int kDotDepth = 32768;  // most weights are then read row after row, as they lie in memory
constexpr int kFewTokens = 8;     // up to here a panel would be mostly padding, and dot products are faster
constexpr int kTileTokens = 256, kTileWeights = 128 * kPanelWeights;  // the tokens' slab stays in L2

struct Tiling {
  Tiling(const Problem& problem, const Microkernel& kernel, int threads)
      : by_dots(problem.m <= kFewTokens || problem.batch_invariant),
        panel_tokens(by_dots ? std::min(problem.m, kFewTokens) : kernel.panel_tokens),
        depth(std::min(by_dots ? kDotDepth : kPanelDepth, round_up(std::min(problem.k, kDotDepth), kGroup))),
        tiles_m(ceil_div(problem.m, by_dots ? kFewTokens : kTileTokens)),
        tokens(round_up(ceil_div(problem.m, tiles_m), panel_tokens)) {
    const std::int64_t row_tasks = std::int64_t{problem.batch.count} * tiles_m;
    const int pieces = round_up(ceil_div(problem.n, kTileWeights), row_tasks % threads == 0 ? 1 : threads);
    weights =
        round_up(ceil_div(problem.n, pieces), std::lcm(kPanelWeights, problem.out_group_scales.present ? kGroup : 1));
    tiles_n = ceil_div(problem.n, weights);
    tasks = row_tasks * tiles_n;
  }

  // The two inner loops round differently. Batch invariance keeps to dots, which halves the speed of many tokens:
  // panels would cost a single token far more.
  bool by_dots;
  int panel_tokens, depth, tiles_m, tokens, weights, tiles_n;
  std::int64_t tasks;
};

/// A group of one token's columns, with the steps that a microkernel does in vectors.
struct VectorRun : TermsRun<kGroup> {
  /// `finish_run` would look for the amax one value at a time.
  static constexpr Recipe kRecipe{.bias = When::always, .amax = When::never};

  static constexpr bool fuses_bias(int /*side*/) { return false; }  // x86-64's baseline has no such instruction
  void activate(float (&values)[kGroup], const Nonlinearity& activation) const { kernel.activate(values, activation); }
  void addends(float (&values)[kGroup]) const { part_of(problem.addend).read(0, values); }
  Row part_of(const Matrix& matrix) const { return {matrix, problem.batch, batch_index, row, count, col}; }

  const Microkernel& kernel;
};

/// One thread's scratch memory, and the work on one tile.
class Worker {
 public:
  Worker(const Problem& problem, const Microkernel& kernel, const Tiling& tiling)
      : problem_(problem),
        kernel_(kernel),
        tiling_(tiling),
        tile_size_(std::size_t{1} * tiling.tokens * tiling.weights),
        sums_(new double[tile_size_ * problem.projections()]),
        tokens_(new float[std::size_t{1} * tiling.tokens * tiling.depth]),
        group_shift_(std::min(problem.groups[0].shift, kGroupShift)),
        terms_size_(problem.has_four_bits() ? std::size_t{kScaledRows} * (tiling.depth >> group_shift_) : 0),
        group_terms_(terms_size_ > 0 ? new float[2 * terms_size_] : nullptr) {}

  float amax() const { return amax_; }

  void compute(std::int64_t task) {
    first_col_ = static_cast<int>(task % tiling_.tiles_n) * tiling_.weights;
    first_row_ = static_cast<int>(task / tiling_.tiles_n % tiling_.tiles_m) * tiling_.tokens;
    batch_index_ = static_cast<int>(task / tiling_.tiles_n / tiling_.tiles_m);
    rows_ = std::min(tiling_.tokens, problem_.m - first_row_);
    cols_ = std::min(tiling_.weights, problem_.n - first_col_);
    std::fill_n(sums_.get(), tile_size_ * problem_.projections(), 0.0);
    for (int left = problem_.k; left > 0; left -= tiling_.depth) {
      first_k_ = problem_.k - left;
      count_k_ = std::min(left, tiling_.depth);
      groups_ = ceil_div(count_k_, kGroup);
      pack_tokens();
      for (int side = 0; side < problem_.projections(); ++side) tiling_.by_dots ? add_dots(side) : add_panels(side);
    }
    write_tile();
  }

 private:
  /// Sums lie panel by panel, each [weight][token], as `multiply` writes them.
  double* sum_at(int side, int row, int col) const {
    const std::size_t panel = tiling_.panel_tokens;
    return &sums_[side * tile_size_ + std::size_t{1} * (col - col % kPanelWeights) * tiling_.tokens +
                  row / panel * panel * kPanelWeights + col % kPanelWeights * panel + row % panel];
  }

  /// This slab of an operand's row as whole groups. Leaves their scales in `scales_`.
  const void* slab(const Matrix& operand, const ScaleGrid& scale, int row) {
    if (problem_.scales_vary_along_k())
      for (int group = 0; group < groups_; ++group)
        scales_[group] = scale.at(problem_.batch, batch_index_, row, first_k_ / kGroup + group);
    else
      std::fill_n(scales_, groups_, 1.F);
    return as_groups(operand, operand.address(problem_.batch, batch_index_, row, first_k_), count_k_, spare_);
  }

  void widen(const Matrix& operand, const ScaleGrid& scale, int row, float* to) {
    kernel_.widen(slab(operand, scale, row), operand.dtype, groups_, scales_, to);
  }

  /// Widens the slab's scales or zero points for the kScaledRows from `col` on, as [group][row]. They lie that way in
  /// memory too, where a row by itself would touch a line for each group. Groups past K get zeros.
  void widen_group_terms(const Matrix& grid, int col, float* to) const {
    const int rows = std::min(kScaledRows, cols_ - col), shift = problem_.groups[0].shift;
    with_type_among<DType::bf16, DType::fp16, DType::fp32, DType::e4m3, DType::e8m0, DType::uint8>(
        grid.dtype, [&]<DType Type>(TypeTag<Type>) {
          const auto* start =
              reinterpret_cast<const Bits<Type>*>(grid.address(problem_.batch, batch_index_, first_col_ + col));
          for (int k = 0; k < groups_ * kGroup; k += 1 << group_shift_, to += kScaledRows) {
            if (k >= count_k_) {
              std::fill_n(to, rows, 0.F);
              continue;
            }
            const Bits<Type>* from = start + ((first_k_ + k) >> shift) * grid.col_stride;
            __builtin_prefetch(from + std::ptrdiff_t{2} * kScaledRows), __builtin_prefetch(from + kScaledRows * 3 / 2);
            for (int row = 0; row < rows; ++row) to[row] = decode<Type>(from[row * grid.row_stride]);
          }
        });
  }

  /// This slab of a column's 4-bit weights, as whole groups. Ask for the tile's columns in order.
  CodedRow coded_row(int side, int col) {
    const Matrix& codes = problem_.weights[side].b;
    const GroupScales& groups = problem_.groups[side];
    float *scales = group_terms_.get(), *zeros = scales + terms_size_;
    if (col % kScaledRows == 0) {
      widen_group_terms(groups.scales, col, scales);
      if (groups.zeros.present) widen_group_terms(groups.zeros, col, zeros);
    }
    const void* start = codes.address(problem_.batch, batch_index_, first_col_ + col, first_k_ / 2);
    const int bytes = ceil_div(count_k_, kChunkCodes) * kChunkBytes;
    // Whatever codes follow them in `spare_` meet tokens of zero.
    if (bytes < groups_ * kGroup / 2) start = memcpy(spare_, start, bytes);
    return {start, codes.dtype, group_shift_, scales + col % kScaledRows, zeros + col % kScaledRows};
  }

  /// Dot products take the tokens as [token][k], panels as [k][token].
  void pack_tokens() {
    const std::size_t depth = std::size_t{1} * groups_ * kGroup, panel = tiling_.panel_tokens;
    for (int row = 0; row < round_up(rows_, tiling_.panel_tokens); ++row) {
      float* widened = tiling_.by_dots ? &tokens_[row * depth] : weights_;
      if (row < rows_)
        widen(problem_.a, problem_.scale_a, problem_.row_of_a(first_row_ + row), widened);
      else
        std::fill_n(widened, depth, 0.F);
      if (problem_.has_four_bits()) kernel_.interleave(widened, groups_);
      if (tiling_.by_dots) continue;
      float* column = &tokens_[row / panel * panel * depth + row % panel];
      for (std::size_t k = 0; k < depth; ++k) column[k * panel] = widened[k];
    }
  }

  void add_dots(int side) {
    if (problem_.has_four_bits()) return add_four_bit_dots(side);
    const Projection& weight = problem_.weights[side];
    for (int col = 0; col < cols_; ++col) {
      const void* row = slab(weight.b, weight.scale, first_col_ + col);
      for (int token = 0; token < rows_; token += kDotTokens)
        kernel_.dot(row, weight.b.dtype, groups_, scales_, &tokens_[std::size_t{1} * token * groups_ * kGroup],
                    std::min(kDotTokens, rows_ - token), sum_at(side, 0, col) + token);
    }
  }

  void add_four_bit_dots(int side) {
    for (int col = 0; col < cols_; ++col) {
      const CodedRow row = coded_row(side, col);
      for (int token = 0; token < rows_; token += kDotTokens)
        kernel_.dot_codes(row, groups_, &tokens_[std::size_t{1} * token * groups_ * kGroup],
                          std::min(kDotTokens, rows_ - token), sum_at(side, 0, col) + token);
    }
  }

  void add_panels(int side) {
    const Projection& weight = problem_.weights[side];
    const int depth = groups_ * kGroup, packed = problem_.has_four_bits() ? 2 : 1;
    for (int col = 0; col < cols_; col += kPanelWeights) {
      for (int i = 0; i < kPanelWeights; ++i) {  // rows past the edge repeat the last, and are never written
        const int row = first_col_ + std::min(col + i, cols_ - 1);
        float* widened = &weights_[std::size_t{1} * i * depth];
        if (problem_.has_four_bits())
          kernel_.widen_codes(coded_row(side, row - first_col_), groups_, widened);
        else
          widen(weight.b, weight.scale, row, widened);
        // A slab takes only a few lines of each row, which the hardware's prefetcher cannot foresee.
        const char* ahead =
            weight.b.address(problem_.batch, batch_index_, row + std::int64_t{2} * kPanelWeights, first_k_ / packed);
        for (int line = 0; line < depth * size_of(weight.b.dtype) / packed; line += 64)
          __builtin_prefetch(ahead + line);
      }
      for (int row = 0; row < rows_; row += tiling_.panel_tokens)
        kernel_.multiply(weights_, &tokens_[std::size_t{1} * row * depth], depth, sum_at(side, row, col));
    }
  }

  void write_tile() {
    constexpr int kRun = kGroup;
    const float out_scale = problem_.out_scale.at(problem_.batch, 0, 0);
    const Destination destination(problem_, batch_index_);
    for (int col = 0; col < cols_; col += kRun) {
      const int count = std::min(kRun, cols_ - col);
      ColumnTerms<kRun> terms{};
      terms.load(problem_, batch_index_, first_col_ + col);
      std::ptrdiff_t places[kRun];
      for (int i = 0; i < kRun; ++i) places[i] = sum_at(0, 0, col + std::min(i, count - 1)) - sums_.get();
      for (int row = 0; row < rows_; ++row) {
        float unscaled[2][kRun]{}, values[kRun];
        for (int side = 0; side < problem_.projections(); ++side) {
          const double* sums = sum_at(side, row, 0);
          for (int i = 0; i < kRun; ++i) unscaled[side][i] = static_cast<float>(sums[places[i]]);
        }
        const RowRun place{problem_, destination, batch_index_, first_row_ + row, first_col_ + col, count};
        const VectorRun run{{place, terms, unscaled}, kernel_};
        finish_run<VectorRun::kRecipe>(problem_.finishing(), run, values);
        write_run(values, run, out_scale);
      }
    }
  }

  void write_run(float (&values)[kGroup], const VectorRun& run, float out_scale) {
    if (problem_.amax.present || problem_.out_group_scales.present) {
      std::fill(values + run.count, values + kGroup, 0.F);
      const float amax = kernel_.amax(values);
      amax_ = std::max(amax_, amax);
      if (problem_.out_group_scales.present)
        out_scale = 1 / settle_group_scale(problem_, amax, batch_index_, {run.row, run.col, true});
    }
    run.part_of(problem_.out).write(0, values, out_scale);
  }

  const Problem& problem_;
  const Microkernel& kernel_;
  const Tiling& tiling_;
  std::size_t tile_size_;
  std::unique_ptr<double[]> sums_;
  std::unique_ptr<float[]> tokens_;
  int group_shift_;  // for 4-bit weights. A whole row's scale is repeated for every 128.
  std::size_t terms_size_;
  std::unique_ptr<float[]> group_terms_;  // their scales, then their zero points
  alignas(64) float weights_[kPanelWeights * kPanelDepth];
  float spare_[kDotDepth], scales_[kDotDepth / kGroup];
  float amax_ = 0;
  int batch_index_ = 0, first_row_ = 0, first_col_ = 0, rows_ = 0, cols_ = 0;  // the tile
  int first_k_ = 0, count_k_ = 0, groups_ = 0;                                 // the slab
};

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const Microkernel& microkernel, double cost)
      : Kernel(microkernel.name), microkernel_(microkernel), cost_(cost) {}

  bool runs_on(const DeviceInfo& device) const override { return !device.device.is_cuda(); }

  Layouts reads(const Problem&) const override { return {.row_alignment = 0}; }

  void propose(const Problem&, const DeviceInfo&, std::vector<Candidate>& found) const override {
    found.push_back({{.kernel = name()}, cost_});
  }

  void launch(const Problem& problem, const Config& config, const Context& context) const override {
    if (problem.bounded())
      return for_each_segment(problem, [&](const Problem& segment) { launch(segment, config, context); });
    const int threads = thread_count(context.stream, 1.0 * problem.batch.count * problem.n * (problem.k + 16.0) *
                                                         ceil_div(problem.m, kFewTokens) / 4);
    const Tiling tiling(problem, microkernel_, threads);
    std::vector<Worker> workers;
    workers.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(problem, microkernel_, tiling);
    for_each_task(tiling.tasks, threads, [&](std::int64_t task, int thread) { workers[thread].compute(task); });
    if (!problem.amax.present) return;
    float& amax = *reinterpret_cast<float*>(problem.amax.data);
    for (const Worker& worker : workers) amax = std::max(amax, worker.amax());
  }

 private:
  const Microkernel& microkernel_;
  double cost_;  // only its order matters
};

}  // namespace

void add_kernels(KernelTable& table) {
  double cost = 0;
  for (const Microkernel* microkernel : microkernels())
    table.push_back(std::make_unique<CpuKernel>(*microkernel, ++cost));
}

}  // namespace gemm8::detail::cpu
