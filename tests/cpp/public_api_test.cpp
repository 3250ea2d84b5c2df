// Pins the public API: a change that would break a caller's source stops this file compiling.
// Add fields and enumerators at the end only, and add them here too.
#include <gmock/gmock.h>

#include <concepts>

#include "gemm8/gemm8.h"

namespace gemm8::pinned {

using std::optional;
using std::same_as;

template <class Enum>
constexpr bool count_from_zero(std::initializer_list<Enum> enumerators) {
  int next = 0;
  for (const Enum each : enumerators)
    if (static_cast<int>(each) != next++) return false;
  return true;
}

static_assert(count_from_zero({DType::e4m3, DType::e5m2, DType::int8, DType::bf16, DType::fp16, DType::fp32,
                               DType::int32, DType::int64, DType::int4, DType::uint4, DType::e2m1, DType::e8m0,
                               DType::uint8}));
static_assert(count_from_zero({Accumulate::precise, Accumulate::exact, Accumulate::fast}));
static_assert(count_from_zero({Activation::none, Activation::relu, Activation::gelu, Activation::gelu_tanh,
                               Activation::silu, Activation::swiglu, Activation::geglu, Activation::quick_gelu,
                               Activation::relu2, Activation::geglu_erf, Activation::clamped_swiglu}));
static_assert(count_from_zero({Backend::automatic, Backend::native, Backend::cublaslt}));
static_assert(count_from_zero({Scaling::tensor, Scaling::row, Scaling::group, Scaling::block}));
static_assert(count_from_zero({InputScaling::automatic, InputScaling::none, InputScaling::tensor, InputScaling::row,
                               InputScaling::group, InputScaling::block}));

// In each `fields`, the binding pins how many there are, the designators their names and order, and `is` their types.
template <class Type>
Type is(const same_as<Type> auto& field) {
  return field;
}

inline UpProjection fields(const UpProjection& from) {
  const auto& [b, scale_b, bias, groups_b] = from;
  return {.b = is<View>(b),
          .scale_b = is<Scale>(scale_b),
          .bias = is<optional<View>>(bias),
          .groups_b = is<optional<Groups>>(groups_b)};
}

inline Groups fields(const Groups& from) {
  const auto& [scales, size, zeros] = from;
  return {.scales = is<View>(scales), .size = is<int>(size), .zeros = is<optional<View>>(zeros)};
}

inline QuantizeWeight fields(const QuantizeWeight& from) {
  const auto& [x, out, scales, group_size, zeros, scale, search_clipping] = from;
  return {.x = is<View>(x),
          .out = is<MutableView>(out),
          .scales = is<MutableView>(scales),
          .group_size = is<int>(group_size),
          .zeros = is<optional<MutableView>>(zeros),
          .scale = is<optional<MutableView>>(scale),
          .search_clipping = is<bool>(search_clipping)};
}

inline GateClamp fields(const GateClamp& from) {
  const auto& [limit, alpha, up_offset] = from;
  return {.limit = is<float>(limit), .alpha = is<float>(alpha), .up_offset = is<float>(up_offset)};
}

inline Matmul fields(const Matmul& from) {
  const auto& [a, b, scale_a, scale_b, bias, out, activation, up, addend, out_scale, amax, out_group_scales, accumulate,
               constant_b, backend, out_before_bias, round_before_bias, overlap, prefetch, offsets, batch_invariant,
               max_sms, clamp, chained, counts, expected_count, k_offsets, rows, experts, groups_b] = from;
  return {.a = is<View>(a),
          .b = is<View>(b),
          .scale_a = is<Scale>(scale_a),
          .scale_b = is<Scale>(scale_b),
          .bias = is<optional<View>>(bias),
          .out = is<MutableView>(out),
          .activation = is<Activation>(activation),
          .up = is<optional<UpProjection>>(up),
          .addend = is<optional<View>>(addend),
          .out_scale = is<Scale>(out_scale),
          .amax = is<optional<MutableView>>(amax),
          .out_group_scales = is<optional<MutableView>>(out_group_scales),
          .accumulate = is<Accumulate>(accumulate),
          .constant_b = is<bool>(constant_b),
          .backend = is<Backend>(backend),
          .out_before_bias = is<optional<MutableView>>(out_before_bias),
          .round_before_bias = is<bool>(round_before_bias),
          .overlap = is<float>(overlap),
          .prefetch = is<float>(prefetch),
          .offsets = is<optional<View>>(offsets),
          .batch_invariant = is<bool>(batch_invariant),
          .max_sms = is<int>(max_sms),
          .clamp = is<GateClamp>(clamp),
          .chained = is<bool>(chained),
          .counts = is<optional<View>>(counts),
          .expected_count = is<int>(expected_count),
          .k_offsets = is<optional<View>>(k_offsets),
          .rows = is<optional<View>>(rows),
          .experts = is<optional<View>>(experts),
          .groups_b = is<optional<Groups>>(groups_b)};
}

inline RmsNorm fields(const RmsNorm& from) {
  const auto& [weight, eps, residual, batch_invariant] = from;
  return {.weight = is<View>(weight),
          .eps = is<float>(eps),
          .residual = is<optional<MutableView>>(residual),
          .batch_invariant = is<bool>(batch_invariant)};
}

inline LayerNorm fields(const LayerNorm& from) {
  const auto& [weight, bias, eps, residual, batch_invariant] = from;
  return {.weight = is<View>(weight),
          .bias = is<optional<View>>(bias),
          .eps = is<float>(eps),
          .residual = is<optional<MutableView>>(residual),
          .batch_invariant = is<bool>(batch_invariant)};
}

static_assert(same_as<Norm, std::variant<std::monostate, RmsNorm, LayerNorm>>);

inline Quantize fields(const Quantize& from) {
  const auto& [x, out, scale, scaling, static_scale, power_of_two, amax_limit, norm, layer_norm] = from;
  return {.x = is<View>(x),
          .out = is<MutableView>(out),
          .scale = is<optional<MutableView>>(scale),
          .scaling = is<Scaling>(scaling),
          .static_scale = is<optional<Scale>>(static_scale),
          .power_of_two = is<bool>(power_of_two),
          .amax_limit = is<float>(amax_limit),
          .norm = is<optional<RmsNorm>>(norm),
          .layer_norm = is<optional<LayerNorm>>(layer_norm)};
}

inline QuantizedOutput fields(const QuantizedOutput& from) {
  const auto& [data, scale] = from;
  return {.data = is<MutableView>(data), .scale = is<optional<MutableView>>(scale)};
}

inline Segments fields(const Segments& from) {
  const auto& [offsets, column_offsets, source_rows] = from;
  return {.offsets = is<View>(offsets),
          .column_offsets = is<MutableView>(column_offsets),
          .source_rows = is<optional<View>>(source_rows)};
}

inline QuantizeBothWays fields(const QuantizeBothWays& from) {
  const auto& [x, by_rows, by_columns, scaling, static_scale, power_of_two, amax, column_sums, column_scales, history,
               segments] = from;
  return {.x = is<View>(x),
          .by_rows = is<optional<QuantizedOutput>>(by_rows),
          .by_columns = is<optional<QuantizedOutput>>(by_columns),
          .scaling = is<Scaling>(scaling),
          .static_scale = is<optional<Scale>>(static_scale),
          .power_of_two = is<bool>(power_of_two),
          .amax = is<optional<MutableView>>(amax),
          .column_sums = is<optional<MutableView>>(column_sums),
          .column_scales = is<optional<MutableView>>(column_scales),
          .history = is<optional<View>>(history),
          .segments = is<optional<Segments>>(segments)};
}

inline Activate fields(const Activate& from) {
  const auto& [x, up, interleaved, activation, clamp, row_factors, gradient, out, factor_gradients] = from;
  return {.x = is<View>(x),
          .up = is<optional<View>>(up),
          .interleaved = is<bool>(interleaved),
          .activation = is<Activation>(activation),
          .clamp = is<GateClamp>(clamp),
          .row_factors = is<optional<View>>(row_factors),
          .gradient = is<optional<View>>(gradient),
          .out = is<MutableView>(out),
          .factor_gradients = is<optional<MutableView>>(factor_gradients)};
}

inline Dequantize fields(const Dequantize& from) {
  const auto& [data, scale, out, groups] = from;
  return {.data = is<View>(data),
          .scale = is<Scale>(scale),
          .out = is<MutableView>(out),
          .groups = is<optional<Groups>>(groups)};
}

inline SortByExpert fields(const SortByExpert& from) {
  const auto& [x, expert_ids, sorted, offsets, slots, scale, sorted_scale, tokens] = from;
  return {.x = is<View>(x),
          .expert_ids = is<View>(expert_ids),
          .sorted = is<MutableView>(sorted),
          .offsets = is<MutableView>(offsets),
          .slots = is<MutableView>(slots),
          .scale = is<optional<View>>(scale),
          .sorted_scale = is<optional<MutableView>>(sorted_scale),
          .tokens = is<optional<MutableView>>(tokens)};
}

inline SumExperts fields(const SumExperts& from) {
  const auto& [sorted, slots, expert_weights, out, addend] = from;
  return {.sorted = is<View>(sorted),
          .slots = is<View>(slots),
          .expert_weights = is<View>(expert_weights),
          .out = is<MutableView>(out),
          .addend = is<optional<View>>(addend)};
}

inline Weight fields(const Weight& from) {
  const auto& [data, scale, bias, groups] = from;
  return {.data = is<View>(data),
          .scale = is<Scale>(scale),
          .bias = is<optional<View>>(bias),
          .groups = is<optional<Groups>>(groups)};
}

inline Linear fields(const Linear& from) {
  const auto& [x, weight, second_weight, out, activation, input_scaling, input_scale, residual, out_scale,
               constant_weight, batch_invariant, max_sms, clamp, norm] = from;
  return {.x = is<View>(x),
          .weight = is<Weight>(weight),
          .second_weight = is<optional<Weight>>(second_weight),
          .out = is<MutableView>(out),
          .activation = is<Activation>(activation),
          .input_scaling = is<InputScaling>(input_scaling),
          .input_scale = is<optional<Scale>>(input_scale),
          .residual = is<optional<View>>(residual),
          .out_scale = is<Scale>(out_scale),
          .constant_weight = is<bool>(constant_weight),
          .batch_invariant = is<bool>(batch_invariant),
          .max_sms = is<int>(max_sms),
          .clamp = is<GateClamp>(clamp),
          .norm = is<Norm>(norm)};
}

inline Mlp fields(const Mlp& from) {
  const auto& [x, up, second_up, down, out, activation, input_scaling, input_scale, hidden_scale, residual,
               constant_weights, batch_invariant, max_sms, clamp, norm] = from;
  return {.x = is<View>(x),
          .up = is<Weight>(up),
          .second_up = is<optional<Weight>>(second_up),
          .down = is<Weight>(down),
          .out = is<MutableView>(out),
          .activation = is<Activation>(activation),
          .input_scaling = is<InputScaling>(input_scaling),
          .input_scale = is<optional<Scale>>(input_scale),
          .hidden_scale = is<optional<Scale>>(hidden_scale),
          .residual = is<optional<View>>(residual),
          .constant_weights = is<bool>(constant_weights),
          .batch_invariant = is<bool>(batch_invariant),
          .max_sms = is<int>(max_sms),
          .clamp = is<GateClamp>(clamp),
          .norm = is<Norm>(norm)};
}

inline Moe fields(const Moe& from) {
  const auto& [x, up, second_up, down, expert_ids, expert_weights, out, activation, input_scaling, input_scale,
               hidden_scale, residual, batch_invariant, max_sms, clamp] = from;
  return {.x = is<View>(x),
          .up = is<Weight>(up),
          .second_up = is<optional<Weight>>(second_up),
          .down = is<Weight>(down),
          .expert_ids = is<View>(expert_ids),
          .expert_weights = is<View>(expert_weights),
          .out = is<MutableView>(out),
          .activation = is<Activation>(activation),
          .input_scaling = is<InputScaling>(input_scaling),
          .input_scale = is<optional<Scale>>(input_scale),
          .hidden_scale = is<optional<Scale>>(hidden_scale),
          .residual = is<optional<View>>(residual),
          .batch_invariant = is<bool>(batch_invariant),
          .max_sms = is<int>(max_sms),
          .clamp = is<GateClamp>(clamp)};
}

inline Workspace fields(const Workspace& from) {
  const auto& [data, bytes] = from;
  return {.data = is<void*>(data), .bytes = is<std::size_t>(bytes)};
}

// A call of these compiles only if one overload has exactly that type.
template <class Signature>
constexpr bool function(Signature*) {
  return true;
}
template <class Class, class Signature>
constexpr bool member(Signature Class::*) {
  return true;
}

template <class... Operation>
constexpr bool kPlanned = ((function<Plan(const Operation&)>(&plan) &&
                            member<Plan, void(const Operation&, Workspace, Stream) const>(&Plan::run) &&
                            requires(const Plan planned, Operation operation) { planned.run(operation); }) &&
                           ...);

static_assert(
    kPlanned<Matmul, Quantize, QuantizeBothWays, QuantizeWeight, Dequantize, SortByExpert, SumExperts, Activate>);

template <class... Layer>
constexpr bool kLayers =
    kPlanned<Layer...> &&
    ((function<Dims(const Layer&)>(&output_shape) && function<std::size_t(const Layer&)>(&max_workspace_bytes)) && ...);

static_assert(kLayers<Linear, Mlp, Moe>);
static_assert(std::copyable<Plan>);
static_assert(member<Plan, std::size_t() const>(&Plan::workspace_bytes));
static_assert(member<Plan, std::string() const>(&Plan::explain));
static_assert(function<Dims(const Matmul&)>(&output_shape));
static_assert(function<Dims(const Dims&, Scaling)>(&scale_shape));
static_assert(function<std::int64_t(std::int64_t, std::int64_t)>(&padded_rows));
static_assert(function<const char*()>(&version));

static_assert(std::derived_from<Error, std::runtime_error> && std::constructible_from<Error, std::string>);
static_assert(member<Error, const char*() const noexcept>(&Error::reason));

static_assert(function<Device()>(&Device::cpu) && function<Device(int)>(&Device::cuda));
static_assert(Device::cuda() == Device::cuda(0) && Device::cuda(1).index() == 1 && Device::cpu().index() == -1);
static_assert(Device::cuda().is_cuda() && !Device::cpu().is_cuda());

static_assert(Dims::kMaxRank == 8 && std::regular<Dims>);
static_assert(std::convertible_to<std::initializer_list<std::int64_t>, Dims>);
static_assert(std::constructible_from<Dims, const std::int64_t*, std::size_t>);
static_assert(member<Dims, void(std::int64_t)>(&Dims::push_back) && member<Dims, int() const>(&Dims::size));
static_assert(member<Dims, std::int64_t&(int)>(&Dims::operator[]));
static_assert(member<Dims, std::int64_t(int) const>(&Dims::operator[]));
static_assert(member<Dims, const std::int64_t*() const>(&Dims::begin));
static_assert(member<Dims, const std::int64_t*() const>(&Dims::end));

template <class Tensor, class Pointer>
constexpr bool kViews = std::semiregular<Tensor> && std::constructible_from<Tensor, Pointer, DType, Device, Dims> &&
                        std::constructible_from<Tensor, Pointer, DType, Device, Dims, Dims>;

static_assert(kViews<View, const void*> && kViews<MutableView, void*> && std::derived_from<MutableView, View>);
static_assert(member<View, const void*>(&View::data) && member<View, DType>(&View::dtype));
static_assert(member<View, Device>(&View::device) && member<View, View() const>(&View::transposed));
static_assert(member<View, Dims>(&View::shape) && member<View, Dims>(&View::strides));

static_assert(std::convertible_to<float, Scale> && std::convertible_to<View, Scale>);
static_assert(member<Scale, optional<View>>(&Scale::grid) && member<Scale, float>(&Scale::value));

static_assert(std::convertible_to<CUstream_st*, Stream>);
static_assert(member<Stream, CUstream_st*>(&Stream::cuda) && member<Stream, int>(&Stream::cpu_threads));

TEST(PublicApi, KeepsItsDefaults) {
  const Matmul product;
  EXPECT_EQ(product.activation, Activation::none);
  EXPECT_EQ(product.accumulate, Accumulate::precise);
  EXPECT_EQ(product.backend, Backend::automatic);
  EXPECT_FALSE(product.constant_b || product.round_before_bias || product.batch_invariant);
  EXPECT_EQ(product.overlap, 0);
  EXPECT_EQ(product.prefetch, -1);
  EXPECT_EQ(product.max_sms, 0);

  EXPECT_EQ(Quantize().scaling, Scaling::row);
  EXPECT_EQ(Quantize().amax_limit, std::numeric_limits<float>::infinity());
  EXPECT_EQ(QuantizeBothWays().scaling, Scaling::row);
  EXPECT_EQ(RmsNorm().eps, 1e-6F);
  EXPECT_FALSE(Quantize().power_of_two || QuantizeBothWays().power_of_two || RmsNorm().batch_invariant);
  EXPECT_EQ(LayerNorm().eps, 1e-5F);
  EXPECT_FALSE(LayerNorm().batch_invariant);
  EXPECT_TRUE(std::holds_alternative<std::monostate>(Linear().norm));
  EXPECT_TRUE(std::holds_alternative<std::monostate>(Mlp().norm));
  EXPECT_EQ(Linear().activation, Activation::none);
  EXPECT_THAT((std::array{Mlp().activation, Moe().activation}), testing::Each(Activation::swiglu));
  EXPECT_THAT((std::array{Linear().input_scaling, Mlp().input_scaling, Moe().input_scaling}),
              testing::Each(InputScaling::automatic));
  EXPECT_FALSE(Linear().constant_weight || Mlp().constant_weights);
  EXPECT_EQ(Scale().value, 1);
  EXPECT_EQ(Stream().cuda, nullptr);
  EXPECT_EQ(Stream().cpu_threads, 0);
}

}  // namespace gemm8::pinned
