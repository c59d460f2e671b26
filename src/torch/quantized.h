// The operators for quantized weights. Each describes its weight by `n`, `k` and `kind`.
#pragma once

#include <string>

#include "tensors.h"

namespace hotgemm::binding {

Tensor quantized_linear(const Tensor& x, const Tensor& packed, int64_t n, int64_t k, int64_t kind, int64_t flags,
                        const OptionalTensor& bias, const OptionalTensor& gain, double eps, int64_t activation,
                        const OptionalTensor& residual);

void quantized_linear_out(const Tensor& out, const Tensor& x, const Tensor& packed, int64_t n, int64_t k, int64_t kind,
                          int64_t flags, const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                          int64_t activation, const OptionalTensor& residual);

// `packed` may be any tensor on the weight's device.
std::string explain_quantized_linear(const std::string& card, const OptionalTensor& out, const Tensor& x,
                                     const Tensor& packed, int64_t n, int64_t k, int64_t kind, int64_t flags,
                                     const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                                     int64_t activation, const OptionalTensor& residual);

// The plain form's arrays come from python/hotgemm/_quantized/plain.py, which gives them their shapes and dtypes.
void quantize(const Tensor& matrix, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
              const OptionalTensor& zero_points, const OptionalTensor& order);

Tensor pack(int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order);

void unpack(const Tensor& packed, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order);

}  // namespace hotgemm::binding
