#include "matrices.h"

#include <optional>
#include <utility>

namespace hotgemm::binding {
namespace {

hotgemm_dtype c_dtype(Dtype dtype) {
  switch (dtype) {
    case Dtype::Half:
      return HOTGEMM_F16;
    case Dtype::BFloat16:
      return HOTGEMM_BF16;
    case Dtype::Int:
      return HOTGEMM_I32;
    case Dtype::Long:
      return HOTGEMM_I64;
    case Dtype::Char:
      return HOTGEMM_I8;
    case Dtype::Float8_e4m3fn:
      return HOTGEMM_E4M3;
    default:  // and a packed weight's bytes, whose dtype is not read
      return HOTGEMM_F32;
  }
}

void* address(const Tensor& tensor) {
  if (tensor.device().type() != torch::headeronly::DeviceType::Meta) return const_cast<void*>(tensor.const_data_ptr());
  // Only plans are made for meta tensors, and those need an address that is not null and is aligned as it would be.
  constexpr uintptr_t kAlignedBase = 512;
  return reinterpret_cast<void*>(  // NOLINT(performance-no-int-to-ptr)
      kAlignedBase + (static_cast<uintptr_t>(tensor.storage_offset()) * tensor.element_size()));
}

}  // namespace

Matrices Matrices::of(const Tensor& tensor, bool has_rows, bool has_columns) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  const size_t batch_dims = sizes.size() - (has_rows ? 1 : 0) - (has_columns ? 1 : 0);
  Matrices matrices{tensor, sizes.slice(0, batch_dims), strides.slice(0, batch_dims)};
  if (has_columns) {
    matrices.columns = sizes.back();
    matrices.column_stride = strides.back();
  }
  matrices.rows = has_rows ? sizes[batch_dims] : 1;
  matrices.row_stride = has_rows ? strides[batch_dims] : matrices.columns * matrices.column_stride;
  return matrices;
}

Matrices Matrices::transposed() const {
  Matrices result = *this;
  std::swap(result.rows, result.columns);
  std::swap(result.row_stride, result.column_stride);
  return result;
}

Matrices Matrices::broadcast(int64_t new_rows, int64_t new_columns) const {
  Matrices result = *this;
  if (std::exchange(result.rows, new_rows) != new_rows) result.row_stride = 0;
  if (std::exchange(result.columns, new_columns) != new_columns) result.column_stride = 0;
  return result;
}

int64_t Matrices::batch_stride(size_t depth) const {
  if (depth >= batch_sizes.size()) return 0;
  const size_t dim = batch_sizes.size() - 1 - depth;
  return batch_sizes[dim] == 1 ? 0 : batch_strides[dim];
}

bool Matrices::is_evenly_spaced(Sizes batch, bool row_by_row) const {
  std::optional<int64_t> expected;
  if (row_by_row && rows > 1) expected = rows * row_stride;
  for (size_t depth = 0; depth < batch.size(); ++depth) {
    const int64_t size = batch[batch.size() - 1 - depth], stride = batch_stride(depth);
    if (size == 1) continue;
    if (expected && stride != *expected) return false;
    expected = stride * size;
  }
  return true;
}

Tensor Matrices::view(Sizes batch) const {
  std::vector<int64_t> sizes = batch.vec(), strides;
  for (size_t depth = batch.size(); depth-- > 0;) strides.push_back(batch_stride(depth));
  sizes.insert(sizes.end(), {rows, columns});
  strides.insert(strides.end(), {row_stride, column_stride});
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), static_cast<int64_t>(sizes.size()), sizes.data(),
                                                        strides.data(), 0, &handle));
  return Tensor(handle);
}

hotgemm_matrix Matrices::first() const {
  return {address(tensor), c_dtype(tensor.scalar_type()), 0, row_stride, column_stride};
}

hotgemm_matrix Matrices::all() const {
  hotgemm_matrix matrix = first();
  matrix.batch_stride = batch_stride(0);
  return matrix;
}

}  // namespace hotgemm::binding
