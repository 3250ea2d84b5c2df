// cuBLASLt as a row of the kernel table. It is column-major, so its A is the weight and its B the tokens.
#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "core/text.h"
#include "cuda/cublaslt/library.h"
#include "plan/backends.h"

namespace gemm8::detail::cublaslt {
namespace {

constexpr std::size_t kScratchBytes = 32 << 20, kScratchAlignment = 256;
constexpr int kAlgorithms = 8;

cudaDataType type_of(DType type) {
  constexpr cudaDataType kTypes[]{CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_8I, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
  return kTypes[static_cast<int>(type)];
}

bool aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

/// The mode of the tokens' scales, if cuBLASLt reads both grids rightly as they lie. It checks none of this itself.
std::optional<int> scale_mode(const Problem& problem) {
  const ScaleGrid &a = problem.scale_a, &b = problem.weights[0].scale;
  const auto by_row = [](const ScaleGrid& scale, int rows) {
    return scale.present && (rows == 1 || (scale.row_stride == 1 && scale.row_shift == 0));
  };
  if (a.batch_strides[0] != 0 || b.batch_strides[0] != 0) return std::nullopt;
  if (!problem.scales_vary_along_k() && a.row_stride == 0 && b.row_stride == 0) return kOneScale;
  if (problem.batch.rank > 0 || !by_row(a, problem.m)) return std::nullopt;
  if (!problem.scales_vary_along_k()) return by_row(b, problem.n) ? std::optional(kRowScales) : std::nullopt;
  const bool blocks =
      b.col_stride == 1 &&
      (problem.n <= kGroup ? b.row_stride == 0
                           : b.row_shift == kGroupShift && b.row_stride == round_up(ceil_div(problem.k, kGroup), 4));
  return blocks && a.col_stride == problem.m && problem.m % 4 == 0 ? std::optional(kGroupScales) : std::nullopt;
}

class Descriptors {
 public:
  explicit Descriptors(const Problem& problem)
      : weights_(layout(problem, problem.weights[0].b, problem.n, problem.k)),
        tokens_(layout(problem, problem.a, problem.m, problem.k)),
        out_(layout(problem, problem.out, problem.m, problem.n)),
        product_(own(api_.destroy_product,
                     [&](Handle* made) { return api_.create_product(made, kComputeFp32, CUDA_R_32F); })) {
    const Projection& weight = problem.weights[0];
    const auto option = [&](int attribute, auto value) { set(api_.set_product, product_, attribute, value); };
    // A plan is made before the addresses are known, but the heuristics ask which pointers are set.
    alignas(kScratchAlignment) static char placeholder;
    const auto pointer = [&](int attribute, const Matrix& matrix) {
      if (matrix.present) option(attribute, matrix.data ? matrix.data : &placeholder);
    };
    option(kTransposeA, kTransposed);
    option(kFastAccumulation, std::int8_t{problem.accumulate == Accumulate::fast});
    pointer(kScaleA, weight.scale);
    pointer(kScaleB, problem.scale_a);
    if (const int mode = scale_mode(problem).value_or(kOneScale); mode != kOneScale) {
      option(kScaleModeA, mode == kGroupScales ? kBlockScales : mode);
      option(kScaleModeB, mode);
    }
    if (weight.bias.present) {
      option(kEpilogue, kBiasEpilogue);
      option(kBiasType, type_of(weight.bias.dtype));
      pointer(kBias, weight.bias);
    }
  }

  std::vector<Algorithm> algorithms(int device_index) const {
    const Owned preference = own(api_.destroy_preference, api_.create_preference);
    set(api_.set_preference, preference, kWorkspaceLimit, std::uint64_t{kScratchBytes});
    for (int attribute = kFirstAlignment; attribute <= kLastAlignment; ++attribute)
      set(api_.set_preference, preference, attribute, std::uint32_t{16});
    std::array<Heuristic, kAlgorithms> results{};
    int count = 0;
    api_.check(api_.heuristics(handle(device_index), product_.get(), weights_.get(), tokens_.get(), out_.get(),
                               out_.get(), preference.get(), kAlgorithms, results.data(), &count));
    if (count == 0) refuse("cuBLASLt has no algorithm for this product. Use the default backend.");
    std::vector<Algorithm> found(count);
    for (int i = 0; i < count; ++i) found[i] = results[i].algorithm;
    return found;
  }

  void multiply(const Problem& problem, const Algorithm& algorithm, const Context& context) const {
    const float alpha = problem.scale_a.value * problem.weights[0].scale.value, beta = 0;
    void* scratch = context.scratch;
    std::size_t space = kScratchBytes + kScratchAlignment;
    std::align(kScratchAlignment, kScratchBytes, scratch, space);
    api_.check(api_.multiply(handle(problem.device.index()), product_.get(), &alpha, problem.weights[0].b.data,
                             weights_.get(), problem.a.data, tokens_.get(), &beta, problem.out.data, out_.get(),
                             problem.out.data, out_.get(), &algorithm, scratch, kScratchBytes, context.stream.cuda));
  }

 private:
  using Owned = std::unique_ptr<void, Library::Destroyer>;

  template <class Create>
  Owned own(Library::Destroyer destroy, Create create) const {
    Handle made = nullptr;
    api_.check(create(&made));
    return {made, destroy};
  }

  template <class Value>
  void set(Library::Setter setter, const Owned& descriptor, int attribute, Value value) const {
    api_.check(setter(descriptor.get(), attribute, static_cast<const void*>(&value), sizeof(Value)));
  }

  Owned layout(const Problem& problem, const Matrix& matrix, int rows, int cols) const {
    Owned made = own(api_.destroy_layout, [&](Handle* handle) {
      return api_.create_layout(handle, type_of(matrix.dtype), cols, rows, rows > 1 ? matrix.row_stride : cols);
    });
    if (problem.batch.rank > 0) {
      set(api_.set_layout, made, kBatchCount, problem.batch.count);
      set(api_.set_layout, made, kBatchStride, matrix.batch_strides[0]);
    }
    return made;
  }

  const Library& api_ = library();
  Owned weights_, tokens_, out_, product_;
};

/// The heuristics take far longer than a launch, so their answers are kept.
std::vector<Algorithm> algorithms(const Problem& problem) {
  constexpr std::size_t kKept = 4096;
  static std::mutex mutex;
  static std::map<std::vector<std::int64_t>, std::vector<Algorithm>> known;

  const Projection& weight = problem.weights[0];
  std::vector<std::int64_t> key{problem.device.index(),
                                problem.m,
                                problem.n,
                                problem.k,
                                problem.batch.count,
                                static_cast<int>(problem.accumulate),
                                scale_mode(problem).value_or(kOneScale)};
  for (const Matrix* matrix : std::initializer_list<const Matrix*>{&problem.a, &weight.b, &problem.out, &weight.bias,
                                                                   &problem.scale_a, &weight.scale})
    key.insert(key.end(),
               {matrix->present, static_cast<int>(matrix->dtype), matrix->row_stride, matrix->batch_strides[0]});

  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kKept) known.clear();
  const cuda::DeviceScope scope(problem.device.index());
  return known.emplace(key, Descriptors(problem).algorithms(problem.device.index())).first->second;
}

class CublasLtKernel final : public Kernel {
 public:
  CublasLtKernel() : Kernel("cublaslt") {}

  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability >= 89; }

  const char* why_not(const Problem& problem) const override {
    const Projection& weight = problem.weights[0];
    const auto readable = [&](const Matrix& matrix, int rows, int cols) {
      const int size = size_of(matrix.dtype);
      return matrix.col_stride == 1 && aligned(matrix.data) && (rows == 1 || matrix.row_stride >= cols) &&
             matrix.row_stride * size % 16 == 0 && matrix.batch_strides[0] * size % 16 == 0;
    };
    if (!is_fp8(problem.a.dtype) || !is_fp8(weight.b.dtype) ||
        (problem.a.dtype == DType::e5m2 && weight.b.dtype == DType::e5m2))
      return "takes two FP8 operands, at most one of them e5m2";
    if (is_fp8(problem.out.dtype) || problem.activation.curve != Curve::identity || problem.addend.present ||
        problem.amax.present || problem.out_scale.present || problem.out_scale.value != 1)
      return "is offered without an activation, addend, amax, out_scale or FP8 output";
    if (problem.bounded()) return "has no grouped product";
    if (problem.stops_before_bias()) return "has no round_before_bias or out_before_bias";
    if (problem.accumulate == Accumulate::exact) return "has no exact accumulation";
    if (problem.k == 0 || problem.k % 16 != 0 || problem.n % 16 != 0) return "needs K and N in multiples of 16";
    if (problem.batch.rank > 1) return "takes one batch stride for each tensor";
    if (!readable(problem.a, problem.m, problem.k) || !readable(weight.b, problem.n, problem.k) ||
        !readable(problem.out, problem.m, problem.n))
      return "needs K contiguous in a and b, N contiguous in out, and rows aligned to 16 bytes";
    const DType bias_type = problem.out.dtype == DType::fp32 ? DType::bf16 : problem.out.dtype;
    if (weight.bias.present &&
        (weight.bias.dtype != bias_type || weight.bias.col_stride != 1 || weight.bias.batch_strides[0]))
      return "needs one contiguous bias of the output's type, or of bf16 for fp32";
    if (!scale_mode(problem))
      return "takes one scale each; or contiguous row scales for both; or, with M a multiple of 4, group scales for a "
             "with M contiguous and block scales for b with K contiguous and padded to a multiple of 4";
    return nullptr;
  }

  /// A copy would not be cuBLASLt's own time, so `why_not` refuses what it cannot read.
  Layouts reads(const Problem&) const override { return {.as_given = true}; }

  void propose(const Problem& problem, const DeviceInfo& device, std::vector<Candidate>& found) const override {
    if (!device.is_hopper() && scale_mode(problem) != kOneScale)
      refuse("cuBLASLt is offered with row and block scales on Hopper alone. Use the default backend.");
    const auto count = static_cast<int>(algorithms(problem).size());
    for (int index = 0; index < count; ++index) found.push_back({{.kernel = name(), .algorithm = index}, 1.0 + index});
  }

  bool accepts(const Problem& problem, const DeviceInfo&, const Config& config) const override {
    return config.algorithm >= 0 && config.algorithm < std::ssize(algorithms(problem));
  }

  std::size_t scratch_bytes(const Problem&) const override { return kScratchBytes + kScratchAlignment; }

  void launch(const Problem& problem, const Config& config, const Context& context) const override {
    const Projection& weight = problem.weights[0];
    if (!aligned(problem.out.data) || !aligned(weight.bias.data) || !aligned(problem.scale_a.data) ||
        !aligned(weight.scale.data))
      refuse("cuBLASLt needs out, the bias and the scales to start on 16 bytes. Use the default backend.");
    Descriptors(problem).multiply(problem, algorithms(problem).at(config.algorithm), context);
  }
};

}  // namespace

void add_kernel(KernelTable& table) { table.push_back(std::make_unique<CublasLtKernel>()); }

}  // namespace gemm8::detail::cublaslt
