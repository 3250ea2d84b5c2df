// Validated operations as plain structs with their types erased. Planners read them and kernels take them by value.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/formats.h"
#include "gemm8/matmul.h"
#include "gemm8/quantize.h"

namespace gemm8::detail {

constexpr int kMaxBatchRank = Dims::kMaxRank - 2;

/// The batch axes that a problem's matrices share, innermost first.
struct Batch {
  int rank = 0;
  int count = 1;
  int sizes[kMaxBatchRank]{};

  /// Where entry `index` starts in a tensor with these strides.
  template <class Stride>
  GEMM8_INLINE Stride offset(unsigned index, const Stride (&strides)[kMaxBatchRank]) const {
    if (rank == 0) return 0;
    Stride total = 0;
    int axis = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; axis + 1 < rank; ++axis) {
      total += static_cast<Stride>(index % sizes[axis]) * strides[axis];
      index /= sizes[axis];
    }
    return total + static_cast<Stride>(index) * strides[axis];
  }
  bool operator==(const Batch&) const = default;
};

/// A batch of matrices. Strides count elements, and are 0 along an axis that is broadcast. For a 4-bit type, strides
/// and columns count bytes, and rows start on multiples of 16 of them.
struct Matrix {
  char* data = nullptr;
  std::int64_t row_stride = 0, col_stride = 0;
  DType dtype = DType::fp32;
  bool present = false;
  std::int64_t batch_strides[kMaxBatchRank]{};

  GEMM8_INLINE Format format() const { return format_of(dtype); }
  GEMM8_INLINE char* address(const Batch& batch, unsigned index, std::int64_t row = 0, std::int64_t col = 0) const {
    return data + (batch.offset(index, batch_strides) + row * row_stride + col * col_stride) * size_of(dtype);
  }
  bool operator==(const Matrix&) const = default;
};

/// An element of an int32 or int64 matrix.
GEMM8_INLINE std::int64_t index_at(const Matrix& indices, std::int64_t row, std::int64_t col) {
  const std::int64_t element = row * indices.row_stride + col * indices.col_stride;
  return indices.dtype == DType::int32 ? reinterpret_cast<const std::int32_t*>(indices.data)[element]
                                       : reinterpret_cast<const std::int64_t*>(indices.data)[element];
}

/// The scales of a [rows, K] operand: one column for each group of K. Without data, every scale is `value`.
struct ScaleGrid : Matrix {
  float value = 1;
  int row_shift = 0;  // kGroupShift where 128 rows share a scale
  int first_row = 0;  // where the operand starts within the tensor that the grid covers

  GEMM8_INLINE bool varies_along_k() const { return col_stride != 0; }
  GEMM8_INLINE bool varies_by_row() const { return row_stride != 0 && row_shift == 0; }
  /// Plans widen narrower grids to their format's `scale_type` before anything reads them.
  GEMM8_INLINE float* entry(const Batch& batch, unsigned index) const {
    return reinterpret_cast<float*>(data) + batch.offset(index, batch_strides);
  }
  GEMM8_INLINE std::int64_t row_offset(int row) const { return ((first_row + row) >> row_shift) * row_stride; }
  /// The scale of a row's first group.
  GEMM8_INLINE float* row(const Batch& batch, unsigned index, int row) const {
    return entry(batch, index) + row_offset(row);
  }
  GEMM8_INLINE float at(const Batch& batch, unsigned index, int row, int group = 0) const {
    return present ? this->row(batch, index, row)[group * col_stride] : value;
  }
  bool operator==(const ScaleGrid&) const = default;
};

/// The `Groups` of a 4-bit [rows, K] matrix, as the caller has them: no plan copies or widens these. Both grids have a
/// column for each group. four_bits.h reads them.
struct GroupScales {
  static constexpr int kWholeRow = 31;

  Matrix scales, zeros;
  int shift = 0;  // element k is in group k >> shift: 4 to 7, or kWholeRow

  GEMM8_INLINE int count(int k) const { return shift == kWholeRow ? 1 : ceil_div(k, 1 << shift); }
  bool operator==(const GroupScales&) const = default;
};

/// One [N, K] weight with what belongs to its rows.
struct Projection {
  Matrix b;
  ScaleGrid scale;
  Matrix bias;  // [1, N]

  bool operator==(const Projection&) const = default;
};

/// The optional steps that a product asks of `finish_run`.
struct Finishing {
  const Nonlinearity& activation;
  bool biased = false, rounds_before_bias = false, keeps_before_bias = false;
  bool adds = false, tracks_amax = false, exact = false;
};

/// What a product's `bounds` hold for each batch entry. They are on the device, so no plan depends on their values.
enum class Bounds : std::uint8_t {
  none,
  row_ends,    // the batch is of the weights alone, and each entry meets one segment of the m rows
  row_counts,  // each entry has m rows, of which the first are its segment
  k_ends,      // each entry sums over its own whole groups of K
};

/// A `Matmul`. Both operands have K along their columns.
struct Problem {
  Device device = Device::cpu();
  int m = 0, n = 0, k = 0;  // n counts the output's columns
  Nonlinearity activation;
  Accumulate accumulate = Accumulate::precise;
  Backend backend = Backend::automatic;
  bool constant_b = false, round_before_bias = false, batch_invariant = false;
  bool chained = false;  // see `Matmul::chained`
  Bounds bounded_by = Bounds::none;
  float overlap = 0, prefetch = -1;
  int max_blocks = INT32_MAX;
  Batch batch;
  Matrix a;
  ScaleGrid scale_a;
  Matrix out, addend, amax, out_before_bias;
  ScaleGrid out_scale, out_group_scales;
  Projection weights[2];  // under a gated activation, the gate and the up projection; otherwise only the first
  Matrix bounds;
  Matrix entries;   // if present, the batch entry of each bound, which is otherwise its index
  Matrix gathered;  // if present, the row of `a` and `scale_a` for each of the m
  int bound_count = 0;
  int a_rows = 0;         // if they are gathered
  int usual_count = 0;    // under `Bounds::row_counts`
  GroupScales groups[2];  // of 4-bit `weights`. The two have one shift and one type of scale.

  /// If so, the main loop applies `groups`, and no `ScaleGrid` varies along K.
  GEMM8_INLINE bool has_four_bits() const { return is_four_bit(weights[0].b.dtype); }
  GEMM8_INLINE bool gated() const { return activation.gated; }
  GEMM8_INLINE int projections() const { return gated() ? 2 : 1; }
  /// If so the main loop applies both operands' scales; if not, the epilogue does.
  GEMM8_INLINE bool scales_vary_along_k() const {
    return scale_a.varies_along_k() || weights[0].scale.varies_along_k() ||
           (gated() && weights[1].scale.varies_along_k());
  }
  GEMM8_INLINE bool bounded() const { return bounded_by != Bounds::none; }
  GEMM8_INLINE bool cuts_k() const { return bounded_by == Bounds::k_ends; }
  GEMM8_INLINE bool segmented() const { return bounded() && !cuts_k(); }
  /// -1 for a segment that is skipped.
  GEMM8_INLINE int entry_of_bound(std::int64_t bound) const {
    const std::int64_t entry = entries.present ? index_at(entries, 0, bound) : bound;
    return entry >= 0 && entry < batch.count ? static_cast<int>(entry) : -1;
  }
  GEMM8_INLINE bool clears_spare_rows() const { return bounded_by == Bounds::row_ends && !entries.present; }
  /// The batch as the tokens and the output have it.
  Batch batch_of_rows() const { return bounded_by == Bounds::row_ends ? Batch{} : batch; }
  /// What a plan expects of one batch entry.
  double usual_rows() const {
    return bounded_by == Bounds::row_ends ? 1.0 * m / batch.count : segmented() ? usual_count : m;
  }
  int usual_k() const { return cuts_k() ? round_up(ceil_div(k, batch.count), kGroup) : k; }
  int rows_of_a() const { return gathered.present ? a_rows : m; }
  /// Where a row of the product lies in `a` and `scale_a`.
  GEMM8_INLINE int row_of_a(int row) const {
    if (!gathered.present) return row;
    const int index = reinterpret_cast<const std::int32_t*>(gathered.data)[row];
    return index < 0 ? 0 : index < a_rows ? index : a_rows - 1;
  }
  /// Whether the weights lie as [K, N], which a plan allows only where a kernel reads that.
  bool weights_are_row_major() const { return weights[0].b.col_stride != 1; }
  GEMM8_INLINE bool stops_before_bias() const { return round_before_bias || out_before_bias.present; }
  GEMM8_INLINE bool biased() const { return weights[0].bias.present || weights[1].bias.present; }
  GEMM8_INLINE Finishing finishing() const {
    return {activation,
            biased(),
            round_before_bias,
            out_before_bias.present,
            addend.present,
            amax.present,
            accumulate == Accumulate::exact};
  }
  GEMM8_INLINE bool limits_blocks() const { return max_blocks < INT32_MAX; }
  bool empty() const { return batch.count == 0 || m == 0 || n == 0; }

  /// The matrices that have a row for each token.
  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(a), visit(scale_a), visit(out), visit(addend), visit(out_group_scales), visit(out_before_bias);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    for (Projection& weight : weights) visit(weight.b), visit(weight.scale), visit(weight.bias);
    visit(amax), visit(out_scale), visit(bounds), visit(entries), visit(gathered);
    for (GroupScales& each : groups) visit(each.scales), visit(each.zeros);
  }
  bool operator==(const Problem&) const = default;
};

enum class NormKind : std::uint8_t { none, rms, layer };

/// A `Quantize`, of [m, k] matrices. After a norm, `out` may also have 16 or 32 bits, and no scale.
struct Cast {
  Device device = Device::cpu();
  int m = 0, k = 0;
  Scaling scaling = Scaling::row;
  bool computes_scale = true, power_of_two = false, batch_invariant = false;
  NormKind norm = NormKind::none;
  float amax_limit = INFINITY, eps = 0;
  Batch batch;
  Matrix x, out;
  ScaleGrid scale;
  Matrix norm_weight, norm_bias, residual;

  GEMM8_INLINE bool norms() const { return norm != NormKind::none; }
  void drop_norm() { norm = NormKind::none, norm_weight = norm_bias = residual = {}; }
  /// The scale for values whose largest finite magnitude is `amax`.
  GEMM8_INLINE float scale_for(float amax) const;

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(x), visit(out), visit(scale), visit(residual);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(norm_weight), visit(norm_bias);
  }
  bool operator==(const Cast&) const = default;
};

/// to = from * scale, between any types and strides. It is a `Dequantize`, and every repacking step.
struct Copy {
  Device device = Device::cpu();
  int m = 0, k = 0;
  Batch batch;
  Matrix from, to;
  ScaleGrid scale;
  GroupScales groups{};  // of a 4-bit `from`
  bool repacks = false;  // if so there is no scale, and the rows of `to` are aligned and padded to 16 bytes

  bool moves_bits() const { return from.dtype == to.dtype && !scale.present && scale.value == 1; }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(from), visit(to), visit(scale), visit(groups.scales), visit(groups.zeros);
  }
  template <class Visitor>
  void visit_others(Visitor&&) {}
  bool operator==(const Copy&) const = default;
};

/// A `QuantizeWeight`, of [m, k] matrices.
struct Packing {
  Device device = Device::cpu();
  int m = 0, k = 0;
  bool searches = false;
  Batch batch;
  Matrix x, out;
  GroupScales groups;
  Matrix scale;  // NVFP4's number for each matrix

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(x), visit(out), visit(groups.scales), visit(groups.zeros);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(scale);
  }
  bool operator==(const Packing&) const = default;
};

constexpr float kSmallestAmax = 1e-30F;

GEMM8_INLINE float dynamic_scale(float amax, DType format) { return fmaxf(amax, kSmallestAmax) / largest(format); }

GEMM8_INLINE float Cast::scale_for(float amax) const {
  const float exact = dynamic_scale(fminf(amax, amax_limit), out.dtype);
  return power_of_two ? bits_as<float>((bits_as<std::uint32_t>(exact) + 0x7FFFFF) & 0x7F800000) : exact;
}

}  // namespace gemm8::detail
