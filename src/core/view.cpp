#include "gemm8/view.h"

#include <string_view>
#include <utility>

#include "core/four_bits.h"
#include "core/text.h"

namespace gemm8 {
namespace {
constexpr std::string_view kErrorPrefix = "gemm8: ";
}

Error::Error(const std::string& reason) : std::runtime_error(std::string(kErrorPrefix) + reason) {}

const char* Error::reason() const noexcept { return what() + kErrorPrefix.size(); }

View::View(const void* data, DType dtype, Device device, const Dims& shape) : View(data, dtype, device, shape, shape) {
  std::uint64_t stride = 1;  // may wrap for a shape that `plan` then refuses
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= shape[axis];
    if (axis == shape.size() - 1 && detail::is_four_bit(dtype)) stride = detail::round_up(stride, detail::kChunkCodes);
  }
}

View View::transposed() const {
  const int last = shape.size() - 1;
  if (last < 1) detail::refuse("a view of shape ", shape, " has no two axes to swap.");
  View result = *this;
  std::swap(result.shape[last], result.shape[last - 1]);
  std::swap(result.strides[last], result.strides[last - 1]);
  return result;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis ? ", " : "") << dims[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType type) { return stream << detail::name_of(type); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index() : stream << "cpu";
}

}  // namespace gemm8
