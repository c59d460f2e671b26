// A tensor seen as a stack of matrices, with any number of batch dimensions.
#pragma once

#include <hotgemm/hotgemm.h>

#include "tensors.h"

namespace hotgemm::binding {

struct Matrices {
  // The last dimensions are rows and columns. One that the tensor lacks has size 1.
  static Matrices of(const Tensor& tensor, bool has_rows, bool has_columns);
  static Matrices of(const Tensor& tensor) { return of(tensor, tensor.dim() >= 2, tensor.dim() >= 1); }

  [[nodiscard]] Matrices transposed() const;
  [[nodiscard]] Matrices broadcast(int64_t new_rows, int64_t new_columns) const;

  // `depth` counts batch dimensions from the innermost. The stride is 0 along one that is broadcast.
  [[nodiscard]] int64_t batch_stride(size_t depth) const;

  // Whether one stride reaches every matrix of `batch` in order, or even every row of them.
  [[nodiscard]] bool is_evenly_spaced(Sizes batch, bool row_by_row) const;

  // The same elements as a tensor of shape [*batch, rows, columns].
  [[nodiscard]] Tensor view(Sizes batch) const;

  // For the C API, with a batch stride of 0.
  [[nodiscard]] hotgemm_matrix first() const;

  // Likewise, with the stride of the innermost batch dimension.
  [[nodiscard]] hotgemm_matrix all() const;

  Tensor tensor;
  Sizes batch_sizes, batch_strides;
  int64_t rows = 1, columns = 1;
  int64_t row_stride = 0, column_stride = 1;
};

// Broadcast to these sizes, or with null data if there is no tensor.
inline hotgemm_matrix optional_matrix(const OptionalTensor& tensor, int64_t rows, int64_t columns) {
  return tensor ? Matrices::of(*tensor).broadcast(rows, columns).first() : hotgemm_matrix{};
}

}  // namespace hotgemm::binding
