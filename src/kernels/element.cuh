// Single elements of a matrix whose dtype is known only at run time.
#pragma once

#include <hotgemm/ptx.cuh>

#include "kernels/params.h"

namespace hotgemm {

HOTGEMM_DEVICE uint8_t* address_of(const Matrix& matrix, int batch, int row, int column) {
  const int64_t index = batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride;
  return static_cast<uint8_t*>(matrix.data) + index * bytes_of(matrix.dtype);
}

HOTGEMM_DEVICE float widen(uint16_t bits, int dtype) {
  return dtype == HOTGEMM_F16 ? ptx::widen<f16>(bits) : ptx::widen<bf16>(bits);
}

HOTGEMM_DEVICE uint32_t round_pair(float low, float high, int dtype) {
  return dtype == HOTGEMM_F16 ? ptx::round_pair<f16>(low, high) : ptx::round_pair<bf16>(low, high);
}

HOTGEMM_DEVICE float load_element(const Matrix& matrix, int batch, int row, int column) {
  const uint8_t* from = address_of(matrix, batch, row, column);
  if (matrix.dtype == HOTGEMM_F32) return ptx::load_global<float>(from);
  return widen(ptx::load_global<uint16_t>(from), matrix.dtype);
}

}  // namespace hotgemm
