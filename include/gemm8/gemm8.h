// 8-bit matrix multiplication. Describe an operation, plan it, then run the plan:
//
//   gemm8::Matmul product{.a = x, .b = w.transposed(), .scale_a = sx, .scale_b = sw.transposed(), .out = y};
//   gemm8::Plan plan = gemm8::plan(product);
//   plan.run(product, {workspace, plan.workspace_bytes()}, stream);
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "gemm8/view.h"

struct CUstream_st;

namespace gemm8 {

/// A floor on the accuracy of the sum over K. A more accurate kernel may always serve.
enum class Accumulate : std::uint8_t {
  precise,  ///< The tensor cores' short sum is added to fp32 every 128 of K.
  exact,    ///< Operands are widened to 16 bits first, and activations have full precision.
  fast,     ///< The short sum runs over all of K.
};

/// `swiglu` and `geglu` (tanh form) are gated: activation(a @ gate) * (a @ up).
enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu, swiglu, geglu };

enum class Backend : std::uint8_t { automatic, native, cublaslt };

/// What shares a scale: everything, a row, 128 elements of a row, or 128 x 128 elements.
enum class Scaling : std::uint8_t { tensor, row, group, block };

/// The second weight of a gated activation, where it is a tensor of its own.
struct UpProjection {
  View b{};  ///< The shape and type of the gate.
  Scale scale_b{};
  std::optional<View> bias{};
};

/// out = cast((activation((a * scale_a) @ (b * scale_b) + bias) + addend) / out_scale)
struct Matmul {
  View a{};  ///< [..., M, K] or [K]
  View b{};  ///< [..., K, N] or [K]. Under a gated activation: the gate's columns, then the up projection's.
  Scale scale_a{}, scale_b{};
  std::optional<View> bias{};  ///< [N] or [..., 1, N]
  MutableView out{};           ///< Has the shape `output_shape(product)`.
  Activation activation = Activation::none;
  std::optional<UpProjection> up{};   ///< If set, `b`, `scale_b` and `bias` are the gate's alone.
  std::optional<View> addend{};       ///< Broadcasts to `out`, and may be `out` itself.
  Scale out_scale{};                  ///< One element.
  std::optional<MutableView> amax{};  ///< One fp32, raised to the largest finite magnitude seen before `out_scale`.
  /// [..., M, ceil(N / 128)] fp32. If set, an FP8 `out` is quantised by groups, and this receives the scales.
  std::optional<MutableView> out_group_scales{};
  Accumulate accumulate = Accumulate::precise;
  /// A promise that the host has synchronised since the weights and their scales were last written, and that no
  /// queued work writes them. They then stream in while earlier kernels finish.
  bool constant_b = false;
  Backend backend = Backend::automatic;
  /// bf16, with the shape of `out`. Receives the scaled product, before the bias. Not with a gated activation.
  std::optional<MutableView> out_before_bias{};
  bool round_before_bias = false;  ///< Rounds the scaled product to bf16, as a separate kernel for the bias would.
  /// On Hopper, the share of K after which the next kernel may start. Negative: no dependent launch.
  float overlap = 0;
  /// On Hopper, the share of its first weights that a block sends to L2 early. Negative: the planner's choice.
  float prefetch = -1;
  /// [E] int32 or int64, which makes the product grouped: `a` is [M, K], `b` is [E, K, N], and the rows from
  /// offsets[e - 1] up to offsets[e] meet b[e]. Rows past the last offset come back as zeros. The CPU refuses offsets
  /// that decrease or pass M; a GPU clamps them.
  std::optional<View> offsets{};
  /// Gives a row of `out` the same bits whatever other rows `a` has, at some cost in speed.
  bool batch_invariant = false;
  /// On a GPU, the product's kernel launches at most this many blocks, and so leaves the other SMs free. 0: no limit.
  int max_sms = 0;
};

/// x / sqrt(mean(x^2) + eps) * weight along the last axis, in fp32.
struct RmsNorm {
  View weight{};  ///< [K]
  float eps = 1e-6F;
  std::optional<MutableView> residual{};  ///< If set, residual += x, and the norm is that of the stored sum.
  bool batch_invariant = false;           ///< Sums a row in the same order however many rows there are.
};

/// out = round(x / scale), to nearest even and saturating, with K as the last axis.
struct Quantize {
  View x{};           ///< fp32, bf16 or fp16
  MutableView out{};  ///< e4m3, e5m2 or int8, with the shape of `x`
  /// Receives max(amax, 1e-30) / the format's largest value. fp32, with the shape `scale_shape(x.shape, scaling)`.
  std::optional<MutableView> scale{};
  Scaling scaling = Scaling::row;
  std::optional<Scale> static_scale{};  ///< Set this or `scale`. Its own shape says what shares it.
  bool power_of_two = false;            ///< Rounds a computed scale up.
  float amax_limit = std::numeric_limits<float>::infinity();
  std::optional<RmsNorm> norm{};  ///< Applied to `x` first.
};

/// Where a quantised matrix goes. It has no `scale` under a static one.
struct QuantizedOutput {
  MutableView data{};
  std::optional<MutableView> scale{};
};

/// Quantises a matrix and its transpose together, for the two products that read it in training. Each gets the bytes
/// and scales that `Quantize` would give it.
struct QuantizeBothWays {
  View x{};                                     ///< [M, K]
  std::optional<QuantizedOutput> by_rows{};     ///< [M, K], e4m3 or e5m2
  std::optional<QuantizedOutput> by_columns{};  ///< [K, M], of the same type
  Scaling scaling = Scaling::row;
  std::optional<Scale> static_scale{};  ///< A number or one fp32.
  bool power_of_two = false;
  std::optional<MutableView> amax{};         ///< Under a static scale: one fp32, raised to the largest finite |x|.
  std::optional<MutableView> column_sums{};  ///< [K] fp32, added in a fixed order: a bias's gradient.
};

/// out = data * scale
struct Dequantize {
  View data{};  ///< e4m3, e5m2 or int8
  Scale scale{};
  MutableView out{};  ///< fp32, bf16 or fp16
};

/// Copies each token to the rows of the experts that it chose, ready for a grouped product. The sort is stable.
struct SortByExpert {
  View x{};                     ///< [T, K]
  View expert_ids{};            ///< [T, C] int32 or int64. An id outside 0 to E - 1 gets no row.
  MutableView sorted{};         ///< [T * C, K]. Rows past the last offset are not written.
  MutableView offsets{};        ///< [E] int32, with E up to 1024. Receives the row where each expert ends.
  MutableView slots{};          ///< [T, C] int32. Receives each choice's row, or -1.
  std::optional<View> scale{};  ///< [T, G] fp32: row or group scales, which travel with their tokens.
  std::optional<MutableView> sorted_scale{};  ///< [T * C, G]
};

/// out[t] = addend[t] + the sum over c of expert_weights[t, c] * sorted[slots[t, c]], in fp32 and in that order.
struct SumExperts {
  View sorted{};          ///< [R, N] fp32, bf16 or fp16
  View slots{};           ///< [T, C] int32. A slot outside 0 to R - 1 adds nothing, whatever its weight.
  View expert_weights{};  ///< [T, C]
  MutableView out{};      ///< [T, N]
  std::optional<View> addend{};
};

/// Scratch memory on the tensors' device, aligned to 16 bytes. Calls that may run at the same time each need their own.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where work runs: a `cudaStream_t` for CUDA tensors, a number of threads for CPU tensors.
struct Stream {
  Stream(CUstream_st* cuda = nullptr) : cuda(cuda) {}

  CUstream_st* cuda;
  int cpu_threads = 0;  ///< 0 is OpenMP's default.
};

namespace detail {
struct PlanState;
}

/// The kernels chosen for one layout of an operation. It holds no pointer to the tensors and never changes, so any
/// thread may run it, on any tensors with the same shapes, strides, types, device and 16-byte alignment.
class GEMM8_API Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlanState> state) : state_(std::move(state)) {}

  std::size_t workspace_bytes() const;
  /// Every step that `run` takes, a line each.
  std::string explain() const;

  /// On a GPU these queue the work and return: they never allocate device memory, synchronise or read from the device.
  void run(const Matmul& product, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Quantize& quantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const QuantizeBothWays& quantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Dequantize& dequantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const SortByExpert& sort, Workspace workspace = {}, Stream stream = {}) const;
  void run(const SumExperts& sum, Workspace workspace = {}, Stream stream = {}) const;

 private:
  std::shared_ptr<const detail::PlanState> state_;
};

/// These validate, or throw `Error`. Data pointers may still be null; they then count as aligned.
GEMM8_API Plan plan(const Matmul& product);
GEMM8_API Plan plan(const Quantize& quantization);
GEMM8_API Plan plan(const QuantizeBothWays& quantization);
GEMM8_API Plan plan(const Dequantize& dequantization);
GEMM8_API Plan plan(const SortByExpert& sort);
GEMM8_API Plan plan(const SumExperts& sum);

/// The shape that `product.out` must have. Looks only at the operands' shapes, the activation, `up` and `offsets`.
GEMM8_API Dims output_shape(const Matmul& product);
/// The shape of the scales of a tensor: the same rank, with K as the last axis.
GEMM8_API Dims scale_shape(const Dims& shape, Scaling scaling);

GEMM8_API const char* version();

}  // namespace gemm8
