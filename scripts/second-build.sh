# Sourced by the scripts that build gemm8 a second time, from the checkout's root and after scripts/setup. Gives them
# $work, a temporary folder outside the checkout.
if [[ ! -f build/CMakeCache.txt ]]; then
  echo "$0: there is no build yet. Run scripts/setup." >&2
  exit 2
fi
export PATH="$PWD/.venv/bin:$PATH"
configured() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt; }
CXX=$(configured CMAKE_CXX_COMPILER)
GEMM8_CUDA=$(configured GEMM8_CUDA)
export CXX GEMM8_CUDA
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

# Starts the build folder $1 with build/'s objects and Ninja's records of them. Ninja then compiles only the files whose
# flags differ, and so never the kernels.
reuse_objects() {
  mkdir "$1"
  (cd build && find . -path ./aarch64 -prune -o \( -name '*.o' -o -name '.ninja_*' \) -exec cp -a --parents -t "$1" {} +)
}

# Builds in the folder $1 with the CMake options that follow.
build_again() {
  reuse_objects "$1"
  cmake -S . -B "$@" -G Ninja --log-level=WARNING -DGEMM8_CUDA="$GEMM8_CUDA" -DPython_EXECUTABLE="$PWD/.venv/bin/python"
  cmake --build "$1"
}
