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

// Widening waits for the load. So elements that should be in flight together are loaded as bits first.
HOTGEMM_DEVICE uint32_t load_bits(const uint8_t* from, int dtype) {
  return dtype == HOTGEMM_F32 ? ptx::load_global<uint32_t>(from) : ptx::load_global<uint16_t>(from);
}

HOTGEMM_DEVICE float widen_bits(uint32_t bits, int dtype) {
  const float narrow = widen(static_cast<uint16_t>(bits), dtype);
  return dtype == HOTGEMM_F32 ? ptx::float_of(bits) : narrow;
}

HOTGEMM_DEVICE float load_element(const Matrix& matrix, int batch, int row, int column) {
  const uint8_t* from = address_of(matrix, batch, row, column);
  if (matrix.dtype == HOTGEMM_F32) return ptx::load_global<float>(from);
  return widen(ptx::load_global<uint16_t>(from), matrix.dtype);
}

HOTGEMM_DEVICE void store_element(uint8_t* to, int dtype, float value) {
  if (dtype == HOTGEMM_F32) return ptx::store_global(to, value);
  ptx::store_global(to, static_cast<uint16_t>(round_pair(value, 0, dtype)));
}

HOTGEMM_DEVICE void store_element(const Matrix& matrix, int row, int column, float value) {
  store_element(address_of(matrix, 0, row, column), matrix.dtype, value);
}

// An element of ids or offsets. It comes from L2, so a settled routing may be read before the wait.
HOTGEMM_DEVICE int64_t load_index(const Matrix& matrix, int row, int column) {
  const int64_t index = row * matrix.row_stride + column * matrix.column_stride;
  if (matrix.dtype == HOTGEMM_I32) return ptx::load_coherent<int>(static_cast<const int*>(matrix.data) + index);
  return ptx::load_coherent<int64_t>(static_cast<const int64_t*>(matrix.data) + index);
}

// A slot's expert, or -1 if its id names none.
HOTGEMM_DEVICE int load_expert(const Matrix& ids, int token, int slot, int experts) {
  const int64_t id = load_index(ids, token, slot);
  return id >= 0 && id < experts ? static_cast<int>(id) : -1;
}

HOTGEMM_DEVICE int row_of_x(const TokenSource& source, int token) {
  return source.rows != nullptr ? ptx::load_coherent<int>(source.rows + token) : source.repeats.divide(token).quotient;
}

template <class F>
HOTGEMM_DEVICE int row_of_x(const TokenSource& source, int token) {
  return kIsStacked<F> ? row_of_x(source, token) : token;
}

}  // namespace hotgemm
