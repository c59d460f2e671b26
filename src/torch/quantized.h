// The operators that make and read quantized weights. Each describes its weight by `n`, `k` and `kind`.
#pragma once

#include <hotgemm/hotgemm.h>

#include "stack.h"
#include "tensors.h"

namespace hotgemm::binding {

// `experts` is 0 for one matrix.
hotgemm_plain_weight describe(int64_t n, int64_t k, int64_t kind, int64_t experts = 0);
void check_packed(const Tensor& packed, const hotgemm_plain_weight& weight);

// Their last arguments are a plain form, whose arrays have the shapes and dtypes of python/hotgemm/_quantized/plain.py.
void quantize(Stack& stack);
Tensor pack(Stack& stack);
Tensor pack_on_meta(Stack& stack);  // for fake tensors, since only the library knows the size
void unpack(Stack& stack);

}  // namespace hotgemm::binding
