// The operators that make and read quantized weights. Each describes its weight by `n`, `k` and `kind`.
#pragma once

#include <hotgemm/hotgemm.h>

#include "tensors.h"

namespace hotgemm::binding {

hotgemm_plain_weight describe(int64_t n, int64_t k, int64_t kind);
void check_packed(const Tensor& packed, const hotgemm_plain_weight& weight);

// The plain form's arrays come from python/hotgemm/_quantized/plain.py, which gives them their shapes and dtypes.
void quantize(const Tensor& matrix, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
              const OptionalTensor& zero_points, const OptionalTensor& order);

Tensor pack(int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order);

void unpack(const Tensor& packed, int64_t n, int64_t k, int64_t kind, const Tensor& codes, const Tensor& scales,
            const OptionalTensor& zero_points, const OptionalTensor& order);

}  // namespace hotgemm::binding
