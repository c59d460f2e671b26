#include "quantized.h"

#include "product.h"

namespace hotgemm::binding {
namespace {

template <class T>
T* array(const OptionalTensor& tensor) {
  if (!tensor) return nullptr;
  if (!tensor->is_contiguous()) refuse("the arrays of a plain weight must be contiguous");
  return static_cast<T*>(const_cast<void*>(tensor->const_data_ptr()));
}

hotgemm_plain_weight with_arrays(hotgemm_plain_weight weight, const Tensor& codes, const Tensor& scales,
                                 const OptionalTensor& zero_points, const OptionalTensor& order) {
  weight.codes = array<uint8_t>(codes);
  weight.scales = array<float>(scales);
  weight.zero_points = array<uint8_t>(zero_points);
  weight.order = array<int32_t>(order);
  return weight;
}

int64_t packed_bytes(const hotgemm_plain_weight& weight) {
  size_t bytes = 0;
  check_status(hotgemm_packed_bytes(&weight, &bytes));
  return static_cast<int64_t>(bytes);
}

}  // namespace

// python/hotgemm/_quantized/plain.py puts a field in each byte of `kind`.
hotgemm_plain_weight describe(int64_t n, int64_t k, int64_t kind) {
  const auto field = [&](unsigned byte) {
    return static_cast<int32_t>(static_cast<uint64_t>(kind) >> 8 * byte & 255U);
  };
  return {sizeof(hotgemm_plain_weight), n, k, {field(0), field(1), field(2)}, nullptr, nullptr, nullptr, nullptr};
}

void check_packed(const Tensor& packed, const hotgemm_plain_weight& weight) {
  if (const int64_t bytes = packed_bytes(weight); packed.numel() != bytes) {
    refuse("this packed weight must have ", bytes, " bytes, but has ", packed.numel());
  }
}

void quantize(const Tensor& matrix, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
              const OptionalTensor& zero_points, const OptionalTensor& order) {
  check_has_kernel({"weight", matrix});
  const hotgemm_plain_weight weight = with_arrays(describe(n, k, kind), codes, scales, zero_points, order);
  const hotgemm_matrix from = Matrices::of(matrix).first();
  const auto guard = make_current(matrix.device());
  check_status(hotgemm_quantize(&from, &weight, current_stream(matrix.device())));
}

Tensor pack(int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order) {
  const hotgemm_plain_weight weight = with_arrays(describe(n, k, kind), codes, scales, zero_points, order);
  Tensor packed = allocate({packed_bytes(weight)}, Dtype::Byte, codes.device());
  const auto guard = make_current(codes.device());
  check_status(hotgemm_pack(&weight, packed.mutable_data_ptr(), current_stream(codes.device())));
  return packed;
}

void unpack(const Tensor& packed, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order) {
  const hotgemm_plain_weight weight = with_arrays(describe(n, k, kind), codes, scales, zero_points, order);
  check_packed(packed, weight);
  const auto guard = make_current(packed.device());
  check_status(hotgemm_unpack(packed.const_data_ptr(), &weight, current_stream(packed.device())));
}

}  // namespace hotgemm::binding
