// The words of error messages and explanations.
#pragma once

#include <sstream>
#include <string>

#include "core/formats.h"

namespace gemm8 {

std::ostream& operator<<(std::ostream& stream, const Dims& dims);
std::ostream& operator<<(std::ostream& stream, DType type);
std::ostream& operator<<(std::ostream& stream, Device device);

namespace detail {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(text(parts...));
}

}  // namespace detail
}  // namespace gemm8
