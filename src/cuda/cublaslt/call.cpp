// cuBLASLt is column-major, so its A is the weight and its B the tokens.
#include "cuda/cublaslt/call.h"

#include <array>
#include <map>
#include <mutex>

#include "plan/backends.h"
#include "plan/repack.h"

namespace gemm8::detail::cublaslt {
namespace {

constexpr std::size_t kAlignedBytes = kScratchBytes - kScratchAlignment;
constexpr int kAlgorithms = 8;

cudaDataType type_of(DType type) {
  constexpr cudaDataType kTypes[]{CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_8I, CUDA_R_16BF,
                                  CUDA_R_16F,     CUDA_R_32F,     CUDA_R_32I};
  return kTypes[static_cast<int>(type)];
}

bool aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

class Descriptors {
 public:
  explicit Descriptors(const Problem& problem)
      : weights_(problem.weights_are_row_major()
                     ? layout(problem, transposed(problem.weights[0].b), problem.k, problem.n)
                     : layout(problem, problem.weights[0].b, problem.n, problem.k)),
        tokens_(layout(problem, problem.a, problem.m, problem.k)),
        out_(layout(problem, problem.out, problem.m, problem.n)),
        product_(own(api_.destroy_product, [&](Handle* made) {
          return problem.a.dtype == DType::int8 ? api_.create_product(made, kComputeInt32, CUDA_R_32I)
                                                : api_.create_product(made, kComputeFp32, CUDA_R_32F);
        })) {
    const Projection& weight = problem.weights[0];
    const auto option = [&](int attribute, auto value) { set(api_.set_product, product_, attribute, value); };
    // A plan is made before the addresses are known, but the heuristics ask which pointers are set.
    alignas(kScratchAlignment) static char placeholder;
    const auto pointer = [&](int attribute, const Matrix& matrix) {
      if (matrix.present) option(attribute, matrix.data ? matrix.data : &placeholder);
    };
    if (!problem.weights_are_row_major()) option(kTransposeA, kTransposed);
    if (is_fp8(problem.a.dtype)) option(kFastAccumulation, std::int8_t{problem.accumulate == Accumulate::fast});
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

  std::vector<Algorithm> algorithms(const Problem& problem) const {
    const Owned preference = own(api_.destroy_preference, api_.create_preference);
    set(api_.set_preference, preference, kWorkspaceLimit, std::uint64_t{kAlignedBytes});
    // Its other ways to add the parts of a split K round each one, or make blocks wait for each other.
    if (problem.backend != Backend::cublaslt) set(api_.set_preference, preference, kReductions, kReduceInComputeType);
    for (int attribute = kFirstAlignment; attribute <= kLastAlignment; ++attribute)
      set(api_.set_preference, preference, attribute, std::uint32_t{16});
    std::array<Heuristic, kAlgorithms> results{};
    int count = 0;
    if (api_.heuristics(handle(problem.device.index()), product_.get(), weights_.get(), tokens_.get(), out_.get(),
                        out_.get(), preference.get(), kAlgorithms, results.data(), &count) != 0)
      return {};
    std::vector<Algorithm> found(count);
    for (int i = 0; i < count; ++i) found[i] = results[i].algorithm;
    return found;
  }

  void multiply(const Problem& problem, const Algorithm& algorithm, const Context& context) const {
    const float scale = problem.scale_a.value * problem.weights[0].scale.value;
    const std::uint32_t alpha = problem.a.dtype == DType::int8 ? 1 : bits_as<std::uint32_t>(scale), beta = 0;
    void* scratch = context.scratch;
    std::size_t space = kScratchBytes;
    std::align(kScratchAlignment, kAlignedBytes, scratch, space);
    api_.check(api_.multiply(handle(problem.device.index()), product_.get(), &alpha, problem.weights[0].b.data,
                             weights_.get(), problem.a.data, tokens_.get(), &beta, problem.out.data, out_.get(),
                             problem.out.data, out_.get(), &algorithm, scratch, kAlignedBytes, context.stream.cuda));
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

}  // namespace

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

const char* why_not_in_one_call(const Problem& problem) {
  const Projection& weight = problem.weights[0];
  const auto readable = [&](const Matrix& matrix, int rows, int cols) {
    const int size = size_of(matrix.dtype);
    return matrix.col_stride == 1 && aligned(matrix.data) && (rows == 1 || matrix.row_stride >= cols) &&
           matrix.row_stride * size % 16 == 0 && matrix.batch_strides[0] * size % 16 == 0;
  };
  const bool fp8 = is_fp8(problem.a.dtype);
  if (is_fp8(problem.out.dtype) || problem.activation.curve != Curve::identity || problem.addend.present ||
      problem.amax.present || problem.out_scale.present || problem.out_scale.value != 1)
    return "is offered without an activation, addend, amax, out_scale or FP8 output";
  if (problem.bounded()) return "has no grouped product";
  if (problem.stops_before_bias()) return "has no round_before_bias or out_before_bias";
  if (problem.batch.rank > 1) return "takes one batch stride for each tensor";
  const bool reads_b =
      readable(weight.b, problem.n, problem.k) || (!fp8 && readable(transposed(weight.b), problem.k, problem.n));
  if (!readable(problem.a, problem.m, problem.k) || !reads_b || !readable(problem.out, problem.m, problem.n))
    return "needs K contiguous in a and b, N contiguous in out, and rows aligned to 16 bytes";
  const DType bias_type = fp8 && problem.out.dtype == DType::fp32 ? DType::bf16 : problem.out.dtype;
  if (weight.bias.present &&
      (weight.bias.dtype != bias_type || weight.bias.col_stride != 1 || weight.bias.batch_strides[0]))
    return "needs one contiguous bias of the output's type, or of bf16 for fp32";
  if (!fp8 && (problem.scale_a.present || weight.scale.present)) return "has scales for FP8 alone";
  if (!scale_mode(problem))
    return "takes one scale each; or contiguous row scales for both; or, with M a multiple of 4, group scales for a "
           "with M contiguous and block scales for b with K contiguous and padded to a multiple of 4";
  return nullptr;
}

bool has_aligned_terms(const Problem& problem) {
  const Projection& weight = problem.weights[0];
  return aligned(problem.out.data) && aligned(weight.bias.data) && aligned(problem.scale_a.data) &&
         aligned(weight.scale.data);
}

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
                                static_cast<int>(problem.backend),
                                weight.b.col_stride,
                                scale_mode(problem).value_or(kOneScale)};
  for (const Matrix* matrix : std::initializer_list<const Matrix*>{&problem.a, &weight.b, &problem.out, &weight.bias,
                                                                   &problem.scale_a, &weight.scale})
    key.insert(key.end(),
               {matrix->present, static_cast<int>(matrix->dtype), matrix->row_stride, matrix->batch_strides[0]});

  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kKept) known.clear();
  const cuda::DeviceScope scope(problem.device.index());
  return known.emplace(key, Descriptors(problem).algorithms(problem)).first->second;
}

void multiply(const Problem& problem, const Algorithm& algorithm, const Context& context) {
  Descriptors(problem).multiply(problem, algorithm, context);
}

}  // namespace gemm8::detail::cublaslt
