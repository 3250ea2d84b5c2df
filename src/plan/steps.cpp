#include "plan/steps.h"

#include "core/fold.h"
#include "core/text.h"
#include "plan/backends.h"
#include "plan/choose.h"

namespace gemm8::detail {
namespace {

template <class Operation>
void launch(const Operation& operation, const Context& context) {
  context.device.device.is_cuda() ? cuda::launch(operation, context) : cpu::launch(operation, context);
}

template <class Operation>
void run_repacks(const std::vector<Repack>& repacks, Operation& operation, const Context& context) {
  std::vector<Copy> copies;
  copies.reserve(repacks.size());
  for (const Repack& repack : repacks) copies.push_back(repack.apply(operation, context.scratch));
  if (!copies.empty()) launch(copies, context);
  fold(operation);
}

std::string lines_of(const std::vector<Repack>& repacks) {
  std::string lines;
  for (const Repack& repack : repacks) lines += repack.explanation() + '\n';
  return lines;
}

Context with_scratch_at(Context context, std::size_t offset) {
  context.scratch = static_cast<char*>(context.scratch) + offset;
  return context;
}

template <class Operation>
bool has_no_rows(const Operation& operation) {
  return operation.batch.count == 0 || operation.m == 0;
}

std::string sizes_of(const Problem& problem) {
  return text(problem.bounded()         ? text(problem.batch.count, " groups, ")
              : problem.batch.count > 1 ? text("batch ", problem.batch.count, ", ")
                                        : "",
              "M ", problem.m, problem.gathered.present ? " gathered" : "", ", N ", problem.n, ", K ", problem.k, ", ",
              problem.a.dtype, " x ", problem.weights[0].b.dtype, " -> ", problem.out.dtype);
}

std::string summary_of(const Cast& cast, const std::string& action) {
  constexpr const char* kScalings[]{"tensor", "row", "group", "block"};
  const char* scaling = cast.computes_scale ? kScalings[static_cast<int>(cast.scaling)] : "static";
  return text(action, ' ', cast.x.dtype, " -> ", cast.out.dtype,
              cast.out.format().quantized() ? text(", ", scaling, " scales") : "",
              cast.x.col_stride > 1 ? ", element by element: K is not the contiguous axis" : "", '\n');
}

std::string action_of(const Cast& cast) {
  if (!cast.norms()) return "quantize";
  return text(cast.norm == NormKind::rms ? "rms_norm" : "layer_norm",
              cast.out.format().quantized() ? " and quantize" : "");
}

std::string summary_of(const TwoWayCast& cast) { return summary_of(cast.by_rows, "quantize both ways"); }
std::string summary_of(const Activating& pass) { return pass.gradient.present ? "activate backward\n" : "activate\n"; }
std::string summary_of(const Packing& packing) {
  return text("quantize ", packing.x.dtype, " -> ", packing.out.dtype, packing.searches ? ", with a search" : "", '\n');
}
std::string summary_of(const Sorting& sorting) {
  return text("sort ", sorting.m, " tokens among ", sorting.experts, " experts\n");
}
std::string summary_of(const Mixing& mixing) {
  return text("sum ", mixing.top_k, " experts for each of ", mixing.m, " tokens\n");
}

std::string launch_options_of(const Problem& problem) {
  return (problem.overlap < 0   ? ", no dependent launch"
          : problem.overlap > 0 ? text(", overlap ", problem.overlap)
                                : "") +
         (problem.prefetch >= 0 ? text(", prefetch ", problem.prefetch) : "") +
         (problem.batch_invariant ? ", batch-invariant" : "") +
         (problem.limits_blocks() ? text(", at most ", problem.max_blocks, " SMs") : "");
}

Cast group_cast(const Problem& problem, const Matrix& unquantized) {
  Cast cast;
  cast.device = problem.device;
  cast.m = problem.m;
  cast.k = problem.n;
  cast.scaling = Scaling::group;
  cast.batch = problem.batch_of_rows();
  cast.x = unquantized;
  cast.out = problem.out;
  cast.scale = problem.out_group_scales;
  return cast;
}

}  // namespace

CopySteps::CopySteps(Copy copy, const DeviceInfo&, WorkspaceLayout& workspace) {
  if (!has_no_rows(copy) && copy.k > 0) repacks_ = plan_repacks(copy, workspace);
}

std::string CopySteps::explain() const { return lines_of(repacks_) + "dequantize\n"; }

void CopySteps::run(Copy copy, const Context& context) const {
  if (has_no_rows(copy) || copy.k == 0) return;
  run_repacks(repacks_, copy, context);
  if (!is_four_bit(copy.from.dtype)) return launch(std::span(&copy, 1), context);
  copy.device.is_cuda() ? cuda::restore(copy, context) : cpu::restore(copy, context);
}

CastSteps::CastSteps(Cast cast, const DeviceInfo& device, WorkspaceLayout& workspace) {
  summary_ = summary_of(cast, action_of(cast));
  if (!has_no_rows(cast) && cast.k > 0) {
    repacks_ = plan_repacks(cast, workspace);
    fold(cast);
    if (repacks_.empty()) in_place_ = cast;
    if (cast.norms() && (cast.scaling == Scaling::tensor || cast.scaling == Scaling::block))
      normed_ = Temporary::packed(cast.out, DType::fp32, cast.batch, cast.m, cast.k, workspace);
  }
  if (device.device.is_cuda()) scratch_offset_ = workspace.reserve(cuda::scratch_bytes(cast));
}

std::string CastSteps::explain() const {
  return lines_of(repacks_) + (normed_ ? "keep the norm in fp32: a scale covers several rows\n" : "") + summary_;
}

void CastSteps::run(Cast cast, const Context& context) const {
  // Even without elements there may be scales to write: the tensor's, or those of empty rows.
  const bool writes_scales =
      cast.computes_scale && (cast.scaling == Scaling::tensor || (cast.scaling == Scaling::row && !has_no_rows(cast)));
  if (has_no_rows(cast) || cast.k == 0) {
    if (!writes_scales) return;
    cast.drop_norm();
    if (cast.scaling == Scaling::tensor) cast.batch = {}, cast.m = 1, cast.k = 0, cast.scaling = Scaling::row;
  }
  run_repacks(repacks_, cast, context);
  if (normed_) {
    Cast norm = cast;
    norm.out = normed_->in(context.scratch);
    norm.computes_scale = false;
    norm.scale = {};
    launch(norm, context);
    cast.x = norm.out;
    cast.drop_norm();
  }
  launch(cast, with_scratch_at(context, scratch_offset_));
}

template <class Operation>
PlainSteps<Operation>::PlainSteps(const Operation& operation, const DeviceInfo& device, WorkspaceLayout& workspace)
    : summary_(summary_of(operation)) {
  if constexpr (requires { cuda::scratch_bytes(operation); }) {
    if (device.device.is_cuda()) workspace.reserve(cuda::scratch_bytes(operation));
  }
}

template <class Operation>
void PlainSteps<Operation>::run(const Operation& operation, const Context& context) const {
  launch(operation, context);
}

template class PlainSteps<TwoWayCast>;
template class PlainSteps<Activating>;
template class PlainSteps<Packing>;
template class PlainSteps<Sorting>;
template class PlainSteps<Mixing>;

Problem ProductSteps::repacked(Problem problem, const DeviceInfo& device) {
  WorkspaceLayout unused;
  WidenedWeights::plan(problem, device, unused);
  plan_repacks(problem, device, unused);
  fold(problem);
  return problem;
}

ProductSteps::ProductSteps(Problem problem, const DeviceInfo& device, WorkspaceLayout& workspace,
                           const Config* forced) {
  if (problem.empty()) {
    summary_ = "nothing to run: the output is empty\n";
    return;
  }
  widened_ = WidenedWeights::plan(problem, device, workspace);
  repacks_ = plan_repacks(problem, device, workspace);
  fold(problem);
  problem_ = problem;
  const Choice choice = forced ? Choice{*forced} : choose(problem, device);
  config_ = choice.config;
  kernel_ = &legal_kernel(config_, problem, device);
  config_.kernel = kernel_->name();
  scratch_offset_ = workspace.reserve(kernel_->scratch_bytes_of_plan(problem, config_));
  summary_ = text(to_string(config_), " (", sizes_of(problem), ", on ", device.name, launch_options_of(problem),
                  choice.tuned ? ", tuned" : "", ")\n");
  summary_ += kernel_->other_launches(problem, device, config_);
  if (!device.device.is_cuda() && problem.weights[0].b.col_stride != 1)
    summary_ += "gather b element by element: K is not its contiguous axis\n";
  if (problem.out_group_scales.present && !kernel_->writes_group_scales(problem, config_)) {
    unquantized_ = Temporary::packed(problem.out, DType::fp32, problem.batch, problem.m, problem.n, workspace);
    summary_ += "quantize the fp32 result by groups\n";
  }
}

std::string ProductSteps::explain(bool is_listed) const {
  const bool lists = problem_.bounded() && problem_.device.is_cuda() && !is_listed;
  return (widened_ ? widened_->explanation() : "") + lines_of(repacks_) + (lists ? "cut the groups into tiles\n" : "") +
         summary_;
}

void ProductSteps::run(Problem& problem, const Context& context) const {
  if (!kernel_) return;
  if (widened_) widened_->run(problem, context);
  run_repacks(repacks_, problem, context);
  problem.constant_b = problem_.constant_b;
  if (!unquantized_) return kernel_->launch(problem, config_, with_scratch_at(context, scratch_offset_));

  const Cast cast = group_cast(problem, unquantized_->in(context.scratch));
  problem.out = cast.x;
  problem.out_group_scales = {};
  kernel_->launch(problem, config_, with_scratch_at(context, scratch_offset_));
  launch(cast, context);
}

}  // namespace gemm8::detail
