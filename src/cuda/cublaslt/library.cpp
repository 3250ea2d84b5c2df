#include "cuda/cublaslt/library.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/text.h"

namespace gemm8::detail::cublaslt {
namespace {

Library open_library() {
  void* opened = nullptr;
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW})  // PyTorch's copy first
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"})
      if (!opened) opened = dlopen(name, mode);
  if (!opened)
    refuse("libcublasLt.so.13 or .12 is not on the library path. Install cuBLAS, or use the default backend.");

  Library api{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(opened, name));
    if (!function) refuse("this cuBLASLt has no ", name, ". Update it, or use the default backend.");
  };
  find(api.version, "cublasLtGetVersion");
  find(api.status_text, "cublasLtGetStatusString");
  find(api.create, "cublasLtCreate");
  find(api.create_product, "cublasLtMatmulDescCreate");
  find(api.create_layout, "cublasLtMatrixLayoutCreate");
  find(api.create_preference, "cublasLtMatmulPreferenceCreate");
  find(api.set_product, "cublasLtMatmulDescSetAttribute");
  find(api.set_layout, "cublasLtMatrixLayoutSetAttribute");
  find(api.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(api.destroy_product, "cublasLtMatmulDescDestroy");
  find(api.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(api.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(api.heuristics, "cublasLtMatmulAlgoGetHeuristic");
  find(api.multiply, "cublasLtMatmul");
  return api;
}

}  // namespace

void Library::check(Status status) const {
  if (status != 0) refuse("cuBLASLt cannot compute this product: ", status_text(status), ". Use the default backend.");
}

const Library& library() {
  static const Library opened = open_library();
  return opened;
}

Handle handle(int device_index) {
  static std::mutex mutex;
  static std::map<int, Handle> handles;  // never destroyed: at exit the driver may be gone
  const std::lock_guard lock(mutex);
  Handle& own = handles[device_index];
  if (own) return own;
  // It allocates, which would otherwise end a graph's capture that is under way.
  const Library& api = library();
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const Status status = api.create(&own);
  cudaThreadExchangeStreamCaptureMode(&mode);
  api.check(status);
  return own;
}

BackendStatus status() {
  try {
    const std::size_t version = library().version();
    return {"cublaslt", true, text("version ", version / 10000, '.', version / 100 % 100, '.', version % 100)};
  } catch (const Error& error) {
    return {"cublaslt", false, error.reason()};
  }
}

}  // namespace gemm8::detail::cublaslt
