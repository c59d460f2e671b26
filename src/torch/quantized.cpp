#include "quantized.h"

#include "launch.h"
#include "matrices.h"

namespace hotgemm::binding {
namespace {

template <class T>
T* array(const OptionalTensor& tensor) {
  if (!tensor) return nullptr;
  if (!tensor->is_contiguous()) refuse("the arrays of a plain weight must be contiguous");
  return static_cast<T*>(const_cast<void*>(tensor->const_data_ptr()));
}

struct PlainForm {
  Stack& stack;
  int64_t n = stack.next<int64_t>();
  int64_t k = stack.next<int64_t>();
  int64_t kind = stack.next<int64_t>();
  Tensor codes = stack.next<Tensor>();
  OptionalTensor scales = stack.next<OptionalTensor>();
  OptionalTensor zero_points = stack.next<OptionalTensor>();
  OptionalTensor order = stack.next<OptionalTensor>();
  OptionalTensor block_scales = stack.next<OptionalTensor>();

  [[nodiscard]] hotgemm_plain_weight without_arrays() const {
    return describe(n, k, kind, codes.dim() == 3 ? codes.size(0) : 0);
  }

  [[nodiscard]] hotgemm_plain_weight weight() const {
    hotgemm_plain_weight weight = without_arrays();
    weight.codes = array<uint8_t>(codes);
    weight.scales = array<float>(scales);
    weight.zero_points = array<uint8_t>(zero_points);
    weight.order = array<int32_t>(order);
    weight.block_scales = array<uint8_t>(block_scales);
    return weight;
  }
};

int64_t packed_bytes(const hotgemm_plain_weight& weight) {
  size_t bytes = 0;
  check_status(hotgemm_packed_bytes(&weight, &bytes));
  return static_cast<int64_t>(bytes);
}

}  // namespace

// python/hotgemm/_quantized/plain.py puts a field in each byte of `kind`.
hotgemm_plain_weight describe(int64_t n, int64_t k, int64_t kind, int64_t experts) {
  const auto field = [&](unsigned byte) {
    return static_cast<int32_t>(static_cast<uint64_t>(kind) >> 8 * byte & 255U);
  };
  hotgemm_plain_weight weight{sizeof(weight), n, k, {field(0), field(1), field(2)}};
  weight.experts = experts;
  return weight;
}

void check_packed(const Tensor& packed, const hotgemm_plain_weight& weight) {
  if (const int64_t bytes = packed_bytes(weight); packed.numel() != bytes) {
    refuse("this packed weight must have ", bytes, " bytes, but has ", packed.numel());
  }
}

void quantize(Stack& stack) {
  const auto dense = stack.next<Tensor>();
  const PlainForm plain{stack};
  check_has_kernel({"weight", dense});
  const hotgemm_plain_weight weight = plain.weight();
  const hotgemm_matrix from = Matrices::of(dense).all();
  const auto guard = make_current(dense.device());
  check_status(hotgemm_quantize(&from, &weight, current_stream(dense.device())));
}

Tensor pack(Stack& stack) {
  const PlainForm plain{stack};
  const hotgemm_plain_weight weight = plain.weight();
  const Device device = plain.codes.device();
  Tensor packed = allocate({packed_bytes(weight)}, Dtype::Byte, device);
  const auto guard = make_current(device);
  check_status(hotgemm_pack(&weight, packed.mutable_data_ptr(), current_stream(device)));
  return packed;
}

Tensor pack_on_meta(Stack& stack) {
  const Device meta(torch::headeronly::DeviceType::Meta);
  return allocate({packed_bytes(PlainForm{stack}.without_arrays())}, Dtype::Byte, meta);
}

void unpack(Stack& stack) {
  const auto packed = stack.next<Tensor>();
  const PlainForm plain{stack};
  const hotgemm_plain_weight weight = plain.weight();
  check_packed(packed, weight);
  const auto guard = make_current(packed.device());
  check_status(hotgemm_unpack(packed.const_data_ptr(), &weight, current_stream(packed.device())));
}

}  // namespace hotgemm::binding
