// Copies between layouts: three kernels near copy speed for the usual reasons to repack, and one for everything else.
#include "core/packet.h"
#include "cuda/common/runtime.h"
#include "cuda/common/widen.cuh"
#include "cuda/repack/patches.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256;

struct Job {
  Patches patches;
  Copy copy;
};

/// A ragged K misaligns all the operands, and one launch serves them.
struct Jobs {
  Job each[3];
};

/// Contiguous rows at any alignment, into aligned ones. A warp takes 512 bytes of each of four rows.
constexpr int kRealignRows = 32, kRealignBytes = 512;
__global__ void __launch_bounds__(kThreads) realign(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.each[blockIdx.y];
  const Copy& copy = job.copy;
  const int size = size_of(copy.from.dtype);
  job.patches.for_each([&](int batch, int first_row, int first_col) {
    const std::int64_t byte = std::int64_t{first_col} * size + threadIdx.x % 32 * 16;
    const std::int64_t left = std::int64_t{copy.k} * size - byte;
    const int row = threadIdx.x / 32 * 4, rows = copy.m - first_row - row;
    if (left <= 0) return;
    const char* from = copy.from.address(copy.batch, batch, first_row + std::int64_t{row}) + byte;
    char* to = copy.to.address(copy.batch, batch, first_row + std::int64_t{row}) + byte;
    const std::int64_t pitch = copy.from.row_stride * size;
    const auto skew_of = [&](int i) {
      return static_cast<int>(reinterpret_cast<std::uintptr_t>(from + i * pitch) % 4);
    };
    // Whether the aligned words around this thread's bytes lie within the row.
    const auto inside = [&](int i) { return skew_of(i) == 0 ? left >= 16 : byte > 0 && left >= 20; };
    std::uint32_t words[4][5]{};
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
      for (int word = 0; word < 5; ++word)
        if (i < rows && inside(i) && (word < 4 || skew_of(i) != 0))
          words[i][word] = reinterpret_cast<const std::uint32_t*>(from + i * pitch - skew_of(i))[word];
#pragma unroll
    for (int i = 0; i < 4 && i < rows; ++i) {
      Packet<DType::int8, 16> bytes;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        bytes.words[word] = __funnelshift_r(words[i][word], words[i][word + 1], 8 * skew_of(i));
      if (!inside(i)) bytes = bytes.load(from + i * pitch, 1, left < 16 ? left : 16);
      *reinterpret_cast<decltype(bytes)*>(to + i * copy.to.row_stride * size) = bytes;
    }
  });
}

/// Contiguous columns into contiguous rows, 128 bytes by 128 bytes, so that both sides move whole lines.
template <DType Type>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Job job) {
  constexpr int kSize = size_of(Type), kVector = 16 / kSize, kPerWord = 4 / kSize, kSide = 128 / kSize;
  using Vector = Packet<Type, kVector>;
  __shared__ Vector columns[kSide][8];  // swizzled by the vector of the output that a column joins
  const Copy& copy = job.copy;
  const int slot = threadIdx.x % 8, line = threadIdx.x / 8;
  job.patches.for_each([&](int batch, int first_row, int first_col) {
    const int rows = copy.m - first_row, cols = copy.k - first_col;
    const char* from = copy.from.address(copy.batch, batch, first_row, first_col) + 16 * slot;
    Vector loaded[kPerWord];
#pragma unroll
    for (int i = 0, col = line; i < kPerWord; ++i, col += 32)
      loaded[i] = Vector::load(from + col * copy.from.col_stride * kSize, 1, col < cols ? rows - slot * kVector : 0);
    __syncthreads();
#pragma unroll
    for (int i = 0, col = line; i < kPerWord; ++i, col += 32) columns[col][slot ^ col / kVector] = loaded[i];
    __syncthreads();

    Vector turned[kPerWord]{};
#pragma unroll
    for (int col = 0; col < kVector; ++col) {
      const std::uint32_t word = columns[slot * kVector + col][line / 4 ^ slot].words[line % 4];
#pragma unroll
      for (int row = 0; row < kPerWord; ++row)
        turned[row].words[col / kPerWord] |= std::uint32_t{static_cast<Bits<Type>>(word >> 8 * kSize * row)}
                                             << 8 * kSize * (col % kPerWord);
    }
    char* to = copy.to.address(copy.batch, batch, first_row, first_col) + 16 * slot;
#pragma unroll
    for (int i = 0, row = line * kPerWord; i < kPerWord; ++i, ++row)
      if (row < rows && slot * kVector < cols)
        *reinterpret_cast<Vector*>(to + row * copy.to.row_stride * kSize) = turned[i];
  });
}

/// Contiguous rows of 8 bits into 16. A warp takes 256 elements of each of eight rows.
constexpr int kWidenRows = 64, kWidenColumns = 256;
__global__ void __launch_bounds__(kThreads) widen(const __grid_constant__ Job job) {
  constexpr int kRows = kWidenRows / (kThreads / 32), kRun = kWidenColumns / 32;
  const Copy& copy = job.copy;
  job.patches.for_each([&](int batch, int first_row, int first_col) {
    const int down = threadIdx.x / 32 * kRows, across = threadIdx.x % 32 * kRun;
    const int rows = copy.m - first_row - down, count = copy.k - first_col - across;
    const char* from =
        copy.from.address(copy.batch, batch, first_row, first_col) + down * copy.from.row_stride + across;
    char* to = copy.to.address(copy.batch, batch, first_row, first_col) + 2 * (down * copy.to.row_stride + across);
    Packet<DType::int8, kRun> runs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) runs[i] = runs->load(from + i * copy.from.row_stride, 1, i < rows ? count : 0);
    with_8_bit_type(copy.from.dtype, [&](auto narrow) {
      with_type_among<DType::bf16, DType::fp16>(copy.to.dtype, [&](auto wide) {
        constexpr DType kNarrow = decltype(narrow)::value, kWide = decltype(wide)::value;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const uint2 low = widen_word<kNarrow, kWide>(runs[i].words[0]),
                      high = widen_word<kNarrow, kWide>(runs[i].words[1]);
          // A repack's rows are aligned and padded.
          if (i < rows && count > 0)
            *reinterpret_cast<uint4*>(to + 2 * i * copy.to.row_stride) = {low.x, low.y, high.x, high.y};
        }
      });
    });
  });
}

constexpr int kGatherRows = 16, kGatherRun = 8;
__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ Job job) {
  const Copy& copy = job.copy;
  job.patches.for_each([&](int batch, int first_row, int first_col) {
    const int down = threadIdx.x / 16, across = threadIdx.x % 16 * kGatherRun, count = copy.k - first_col - across;
    if (down >= copy.m - first_row || count <= 0) return;
    const int row = first_row + down, col = first_col + across;
    const char* from = copy.from.address(copy.batch, batch, row, col);
    char* to = copy.to.address(copy.batch, batch, row, col);
    float values[kGatherRun];
    with_type(copy.from.dtype, [&](auto type) {
      const auto packet = Packet<decltype(type)::value, kGatherRun>::load(from, copy.from.col_stride, count);
      packet.widen(values);
      if (copy.to.dtype == copy.from.dtype) packet.store(to, copy.to.col_stride, count);
    });
    if (copy.to.dtype == copy.from.dtype) return;
    const float scale = copy.scale.at(copy.batch, batch, row, col / kGroup);
#pragma unroll
    for (float& value : values) value *= scale;
    with_unquantized_type(copy.to.dtype, [&](auto type) {
      Packet<decltype(type)::value, kGatherRun>::of(values).store(to, copy.to.col_stride, count);
    });
  });
}

}  // namespace

/// A copy that keeps the type is a repack, whose rows are aligned and padded to 16 bytes.
void launch(std::span<const Copy> copies, const Context& context) {
  Jobs realigned{};
  dim3 blocks(0, 0);
  const auto start_realigning = [&] {
    launch_kernel(reinterpret_cast<const void*>(realign), {.blocks = blocks, .threads = kThreads}, &realigned, context);
    blocks = {0, 0};
  };
  for (Copy copy : copies) {
    if (copy.moves_bits() && size_of(copy.from.dtype) == 1) copy.from.dtype = copy.to.dtype = DType::int8;
    const auto start = [&](void (*kernel)(Job), int rows, int cols) {
      const Job job{Patches(copy, rows, cols), copy};
      launch_kernel(reinterpret_cast<const void*>(kernel),
                    {.blocks = blocks_for(job.patches.count), .threads = kThreads}, &job, context);
    };
    const int size = size_of(copy.from.dtype);
    if (copy.moves_bits() && copy.from.col_stride == 1) {
      const Job& job = realigned.each[blocks.y++] = {Patches(copy, kRealignRows, kRealignBytes / size), copy};
      blocks.x = std::max(blocks.x, blocks_for(job.patches.count));
      if (blocks.y == std::size(realigned.each)) start_realigning();
    } else if (copy.moves_bits() && copy.from.row_stride == 1) {
      start(size == 1   ? transpose<DType::int8>
            : size == 2 ? transpose<DType::bf16>
                        : transpose<DType::fp32>,
            128 / size, 128 / size);
    } else if (copy.repacks && size == 1 && size_of(copy.to.dtype) == 2 && copy.from.col_stride == 1) {
      start(widen, kWidenRows, kWidenColumns);
    } else {
      start(gather, kGatherRows, kGroup);
    }
  }
  if (blocks.y > 0) start_realigning();
}

}  // namespace gemm8::detail::cuda
