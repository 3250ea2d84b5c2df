#include "plan/choose.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/text.h"
#include "plan/backends.h"
#include "plan/tuning.h"

namespace gemm8::detail {
namespace {

std::mutex restriction_mutex;
std::string restriction;
std::atomic<unsigned> generation;

bool serves(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  return kernel.runs_on(device) && (kernel.name() == "cublaslt") == (problem.backend == Backend::cublaslt);
}

const Kernel& kernel_of(const Candidate& candidate) {
  return **std::ranges::find(kernel_table(), candidate.config.kernel, &Kernel::name);
}

/// Keeps the plans that round alike. The table's order says which those are, so the number of tokens has no say.
void keep_batch_invariant(std::vector<Candidate>& found, const Problem& problem) {
  const std::string arithmetic = kernel_of(found.front()).arithmetic();
  std::erase_if(found, [&](const Candidate& candidate) {
    return candidate.config.splits > 1 || kernel_of(candidate).arithmetic() != arithmetic;
  });
  // An epilogue quantises with a reciprocal, and a second launch with a division.
  const auto needs_second_launch = [&](const Candidate& candidate) {
    return problem.out_group_scales.present && !kernel_of(candidate).writes_group_scales(problem, candidate.config);
  };
  if (!std::ranges::all_of(found, needs_second_launch)) std::erase_if(found, needs_second_launch);
}

}  // namespace

const KernelTable& kernel_table() {
  static const KernelTable table = [] {
    KernelTable kernels;
    cuda::add_kernels(kernels);
    cpu::add_kernels(kernels);
    return kernels;
  }();
  return table;
}

const DeviceInfo& device_info(Device device) {
  return device.is_cuda() ? cuda::device_info(device.index()) : cpu::device_info();
}

std::vector<Candidate> candidates(const Problem& problem, const DeviceInfo& device) {
  if (problem.backend == Backend::cublaslt && !device.device.is_cuda())
    refuse("backend \"cublaslt\" needs CUDA tensors, but a is on the CPU. Use the default backend.");
  std::vector<Candidate> found;
  for (const auto& kernel : kernel_table()) {
    if (!serves(*kernel, problem, device)) continue;
    if (const char* refusal = kernel->why_not(problem)) {
      if (problem.backend == Backend::cublaslt) refuse("cuBLASLt ", refusal, ". Use the default backend.");
      continue;
    }
    kernel->propose(problem, device, found);
  }
  if (found.empty()) refuse("cuBLASLt has no FP8 product on ", device.name, ". Use the default backend.");
  if (problem.batch_invariant && device.device.is_cuda()) keep_batch_invariant(found, problem);
  return found;
}

Layouts layouts_read(const Problem& problem, const DeviceInfo& device) {
  Layouts all{.row_alignment = 0};
  for (const auto& kernel : kernel_table()) {
    if (!serves(*kernel, problem, device)) continue;
    const Layouts own = kernel->reads(problem);
    all.row_alignment = std::max(all.row_alignment, own.row_alignment);
    all.row_major_strip = std::max(all.row_major_strip, own.row_major_strip);
    all.strided_addend &= own.strided_addend;
    all.needs_widened_tokens |= own.needs_widened_tokens;
    all.beats_widening |= own.beats_widening;
    all.lacks_fp8_product |= own.lacks_fp8_product;
    all.aligned_groups |= own.aligned_groups;
    all.as_given |= own.as_given;
  }
  return all;
}

Choice choose(const Problem& problem, const DeviceInfo& device) {
  const std::vector<Candidate> found = candidates(problem, device);
  const Candidate* tuned = tuning::pick(problem, device, found);
  const std::lock_guard lock(restriction_mutex);
  const auto rank = [](const Candidate& candidate) {
    return std::pair(!candidate.config.kernel.starts_with(restriction), candidate.microseconds);
  };
  const Config best = std::ranges::min(found, {}, rank).config;
  // The tuner times a product alone, which cannot show what `stream` saves a chain.
  const bool streams = problem.chained && best.kernel == "stream";
  if (tuned && !streams && tuned->config.kernel.starts_with(restriction)) return {tuned->config, true};
  return {best};
}

const Kernel& legal_kernel(const Config& config, const Problem& problem, const DeviceInfo& device) {
  for (const auto& kernel : kernel_table()) {
    if (kernel->name() != config.kernel || !serves(*kernel, problem, device)) continue;
    if (const char* reason = kernel->why_not(problem)) refuse("the kernel ", config.kernel, " ", reason, ".");
    if (kernel->accepts(problem, device, config)) return *kernel;
  }
  refuse("\"", to_string(config), "\" is not a legal plan for this product on ", device.name, ".");
}

unsigned choice_generation() { return generation.load(std::memory_order_acquire); }

void invalidate_choices() { ++generation; }

void restrict_kernels(const std::string& prefix) {
  const std::lock_guard lock(restriction_mutex);
  restriction = prefix;
  cpu::prefer_microkernel(prefix);
  invalidate_choices();
}

std::string kernel_restriction() {
  const std::lock_guard lock(restriction_mutex);
  return restriction;
}

std::vector<std::string_view> kernel_names(Device device) {
  std::vector<std::string_view> names;
  for (const auto& kernel : kernel_table())
    if (kernel->runs_on(device_info(device))) names.emplace_back(kernel->name());
  return names;
}

std::vector<BackendStatus> backends() {
  std::vector<BackendStatus> all = cuda::statuses();
  all.insert(all.begin(), cpu::status());
  return all;
}

std::string to_string(const Config& config) {
  std::string words(config.kernel);
  const auto add = [&](const char* name, int value, int usual) {
    if (value != usual) words += text(" ", name, "=", value);
  };
  add("tile_n", config.tile_n, 0);
  add("splits", config.splits, 1);
  if (config.share != Share::nothing) words += text(" share=", kShareNames[static_cast<int>(config.share)]);
  add("stages", config.stages, 0);
  add("blocks", config.blocks, 0);
  add("band", config.band, 1);
  add("prefetch_steps", config.prefetch_steps, 0);
  add("algorithm", config.algorithm, 0);
  return words;
}

}  // namespace gemm8::detail
