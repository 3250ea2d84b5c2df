// Stands in for the CUDA back end in a build for the CPU alone.
#include "core/text.h"
#include "plan/backends.h"
#include "plan/dependent_launch.h"

namespace gemm8::detail::cuda {
namespace {

constexpr const char* kReason = "this build is for the CPU alone (GEMM8_CUDA=OFF)";

[[noreturn]] void refuse_cuda() { refuse("the tensors are on a GPU, but ", kReason, ". Rebuild with CUDA."); }

}  // namespace

const DeviceInfo& device_info(int) { refuse_cuda(); }
std::vector<BackendStatus> statuses() { return {{"cuda", false, kReason}, {"cublaslt", false, kReason}}; }
void add_kernels(KernelTable&) {}
std::size_t scratch_bytes(const Cast&) { refuse_cuda(); }
std::size_t scratch_bytes(const TwoWayCast&) { refuse_cuda(); }
void launch(const Cast&, const Context&) { refuse_cuda(); }
void launch(const TwoWayCast&, const Context&) { refuse_cuda(); }
void launch(const Activating&, const Context&) { refuse_cuda(); }
void launch(std::span<const Copy>, const Context&) { refuse_cuda(); }
void launch(const Sorting&, const Context&) { refuse_cuda(); }
void launch(const Mixing&, const Context&) { refuse_cuda(); }
std::size_t scratch_bytes(const Packing&) { refuse_cuda(); }
void launch(const Packing&, const Context&) { refuse_cuda(); }
void restore(const Copy&, const Context&) { refuse_cuda(); }
void widen_codes(const Copy&, const Matrix&, const Context&) { refuse_cuda(); }
bool can_stream(const Mixture&, const DeviceInfo&) { return false; }
bool gains_by_streaming(const Mixture&) { refuse_cuda(); }
std::size_t scratch_bytes(const Mixture&) { refuse_cuda(); }
void launch(const Mixture&, const Context&) { refuse_cuda(); }
void launch_fence(const Context&) { refuse_cuda(); }
DeviceScope::DeviceScope(int) { refuse_cuda(); }
DeviceScope::~DeviceScope() = default;

}  // namespace gemm8::detail::cuda
