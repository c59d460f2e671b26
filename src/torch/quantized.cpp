#include "quantized.h"

#include "linear.h"

namespace hotgemm::binding {
namespace {

// python/hotgemm/_quantized/plain.py puts a field in each byte of `kind`.
hotgemm_plain_weight describe(int64_t n, int64_t k, int64_t kind) {
  const auto field = [&](unsigned byte) {
    return static_cast<int32_t>(static_cast<uint64_t>(kind) >> 8 * byte & 255U);
  };
  return {sizeof(hotgemm_plain_weight), n, k, {field(0), field(1), field(2)}, nullptr, nullptr, nullptr, nullptr};
}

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

void check_packed(const Tensor& packed, const hotgemm_plain_weight& weight) {
  if (const int64_t bytes = packed_bytes(weight); packed.numel() != bytes) {
    refuse("this packed weight must have ", bytes, " bytes, but has ", packed.numel());
  }
}

Matrices packed_weight(const Tensor& packed, const hotgemm_plain_weight& weight, const Tensor& x) {
  check_same_device({"weight", packed}, {"x", x});
  if (const Dtype dtype = x.scalar_type(); dtype != Dtype::Half && dtype != Dtype::BFloat16) {
    refuse("x must be float16 or bfloat16 for a quantized weight on a GPU, but is ", text(dtype));
  }
  return {packed, {}, {}, weight.n, weight.k, 0, 0};
}

Product quantized_product(const LinearCall& call, const Matrices& packed, const hotgemm_plain_weight& weight,
                          const Tensor& out, Flags flags) {
  hotgemm_problem problem = call.epilogue(packed);
  problem.quantization = weight.quantization;
  return {call.operands(packed, out), problem, flags};
}

}  // namespace

Tensor quantized_linear(const Tensor& x, const Tensor& packed, int64_t n, int64_t k, int64_t kind, int64_t flags,
                        const OptionalTensor& bias, const OptionalTensor& gain, double eps, int64_t activation,
                        const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const hotgemm_plain_weight weight = describe(n, k, kind);
  const Matrices matrices = packed_weight(packed, weight, x);
  check_packed(packed, weight);
  Tensor out = allocate(call.check(matrices, nullptr), Flags(flags).result_dtype(x), x.device());
  quantized_product(call, matrices, weight, out, Flags(flags)).run();
  return out;
}

void quantized_linear_out(const Tensor& out, const Tensor& x, const Tensor& packed, int64_t n, int64_t k, int64_t kind,
                          int64_t flags, const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                          int64_t activation, const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const hotgemm_plain_weight weight = describe(n, k, kind);
  const Matrices matrices = packed_weight(packed, weight, x);
  check_packed(packed, weight);
  call.check(matrices, &out);
  quantized_product(call, matrices, weight, out, Flags(flags)).run();
}

std::string explain_quantized_linear(const std::string& card, const OptionalTensor& out, const Tensor& x,
                                     const Tensor& packed, int64_t n, int64_t k, int64_t kind, int64_t flags,
                                     const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                                     int64_t activation, const OptionalTensor& residual) {
  const LinearCall call{x, bias, gain, eps, activation, residual};
  const hotgemm_plain_weight weight = describe(n, k, kind);
  const Matrices matrices = packed_weight(packed, weight, x);
  return quantized_product(call, matrices, weight, call.planned_result(matrices, out, Flags(flags)), Flags(flags))
      .explain(card);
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
