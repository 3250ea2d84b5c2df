// 8 x 8 elements in one thread's registers, packed as they are in memory.
#pragma once

#include "cuda/quantize/run.cuh"

namespace gemm8::detail::cuda {

template <DType Type>
struct Patch {
  using Row = Packet<Type, kRun>;

  /// Elements from `height` and `width` on are zero. `aligned` is `has_aligned_runs(matrix)`.
  __device__ __forceinline__ void load(const char* from, const Matrix& matrix, bool aligned, int height, int width) {
    const std::int64_t pitch = matrix.row_stride * size_of(Type);
    if (aligned && width >= kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) rows[i] = i < height ? *reinterpret_cast<const Row*>(from + i * pitch) : Row{};
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        rows[i] = load_odd_run<Type, kRun>(from + i * pitch, matrix.col_stride, i < height ? width : 0);
    }
  }

  /// Row i is row `sources[i]` of the matrix, which `column` points into, or zeros if that is negative.
  __device__ __forceinline__ void gather(const char* column, const int (&sources)[kRun], const Matrix& matrix,
                                         bool aligned, int width) {
    const std::int64_t pitch = matrix.row_stride * size_of(Type);
    if (aligned && width >= kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        rows[i] = sources[i] >= 0 ? *reinterpret_cast<const Row*>(column + sources[i] * pitch) : Row{};
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        rows[i] = load_odd_run<Type, kRun>(column + sources[i] * pitch, matrix.col_stride, sources[i] >= 0 ? width : 0);
    }
  }

  __device__ __forceinline__ void store(char* to, const Matrix& matrix, bool aligned, int height, int width) const {
    const std::int64_t pitch = matrix.row_stride * size_of(Type);
    if (aligned && width >= kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        if (i < height) *reinterpret_cast<Row*>(to + i * pitch) = rows[i];
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) store_odd_run(rows[i], to + i * pitch, matrix.col_stride, i < height ? width : 0);
    }
  }

  __device__ __forceinline__ void widen_column(int j, Run& values) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = decode<Type>(rows[i].bits(j));
  }

  /// Raises a row's and its columns' largest finite magnitudes. 16-bit values are compared two at a time, without being
  /// widened, so `row` is then a pair.
  __device__ __forceinline__ static void raise(std::uint32_t& row, Row& columns, const Row& values) {
#pragma unroll
    for (int word = 0; word < Row::kWords; ++word) {
      row = raised(row, values.words[word]);
      columns.words[word] = raised(columns.words[word], values.words[word]);
    }
  }
  __device__ __forceinline__ static float largest_in(std::uint32_t row) {
    return size_of(Type) == 4 ? decode<Type>(row) : fmaxf(decode<Type>(row), decode<Type>(row >> 16));
  }

  __device__ __forceinline__ void maxima(Run& of_rows, Run& of_columns) const {
    Row columns{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      std::uint32_t row = 0;
      raise(row, columns, rows[i]);
      of_rows[i] = largest_in(row);
    }
    columns.widen(of_columns);
  }

  __device__ __forceinline__ float amax() const {
    Run unused, of_columns;
    maxima(unused, of_columns);
    float top = 0;
#pragma unroll
    for (const float value : of_columns) top = fmaxf(top, value);
    return top;
  }

  __device__ __forceinline__ void column_sums(Run& sums) const {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      Run v;
      widen_column(j, v);
      sums[j] = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    }
  }

  /// For 8-bit types: four blocks of 4 x 4 bytes, each in two rounds of interleaving.
  __device__ __forceinline__ Patch transposed() const {
    Patch turned;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int down = block / 2, across = block % 2;
      const auto word = [&](int i) { return rows[4 * down + i].words[across]; };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int interleave = half ? 0x7362 : 0x5140;
        const std::uint32_t upper = __byte_perm(word(0), word(1), interleave),
                            lower = __byte_perm(word(2), word(3), interleave);
        turned.rows[4 * across + 2 * half].words[down] = __byte_perm(upper, lower, 0x5410);
        turned.rows[4 * across + 2 * half + 1].words[down] = __byte_perm(upper, lower, 0x7632);
      }
    }
    return turned;
  }

  Row rows[kRun];

 private:
  /// x * 0 + x turns an infinity into NaN, which a maximum passes over.
  __device__ __forceinline__ static std::uint32_t raised(std::uint32_t top, std::uint32_t word) {
    if constexpr (Type == DType::fp32) {
      const float x = bits_as<float>(word);
      return bits_as<std::uint32_t>(fmaxf(bits_as<float>(top), fabsf(fmaf(x, 0, x))));
    } else {
      using Pair = std::conditional_t<Type == DType::bf16, __nv_bfloat162, __half2>;
      const Pair x = bits_as<Pair>(word & 0x7FFF7FFF);
      return bits_as<std::uint32_t>(__hmax2(bits_as<Pair>(top), __hfma2(x, bits_as<Pair>(0U), x)));
    }
  }
};

}  // namespace gemm8::detail::cuda
