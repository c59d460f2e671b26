// A matrix in device memory.
#pragma once

#include <cuda_fp8.h>
#include <hotgemm/tile/numbers.h>

namespace hotgemm::tile {

using hotgemm::bf16;
using hotgemm::f16;
using hotgemm::SumOf;
using e4m3 = __nv_fp8_e4m3;

// Element (i, j) is data[i * row_stride + j * column_stride]. An input may repeat itself with a stride of 0.
template <class T>
struct Tensor {
  T* data;
  int rows, columns;
  int64_t row_stride = columns, column_stride = 1;

  [[nodiscard]] HOTGEMM_CONSTEXPR Tensor transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  HOTGEMM_CONSTEXPR operator Tensor<U>() const {  // NOLINT(*-explicit-constructor): as T* becomes const T*
    return {data, rows, columns, row_stride, column_stride};
  }
};

}  // namespace hotgemm::tile
