// The operators behind torch.ops.hotgemm. Their schemas are in library.cpp.
#pragma once

#include <torch/csrc/stable/library.h>

#include "linear.h"
#include "quantized.h"
#include "tensors.h"

namespace hotgemm::binding {

Tensor matmul(const Tensor& a, const Tensor& b, int64_t flags, double alpha);

void matmul_out(const Tensor& out, const Tensor& a, const Tensor& b, int64_t flags, double alpha, double beta);

// Registers the operators that launch kernels, for one backend.
inline void implement_products(torch::stable::detail::StableLibrary& backend) {
  backend.impl("linear", boxed<Linear<Storage::kDense>::returning>);
  backend.impl("linear_out", boxed<Linear<Storage::kDense>::writing>);
  backend.impl("matmul", TORCH_BOX(&matmul));
  backend.impl("matmul_out", TORCH_BOX(&matmul_out));
  backend.impl("quantized_linear", boxed<Linear<Storage::kPacked>::returning>);
  backend.impl("quantized_linear_out", boxed<Linear<Storage::kPacked>::writing>);
  backend.impl("quantize", TORCH_BOX(&quantize));
  backend.impl("pack", TORCH_BOX(&pack));
  backend.impl("unpack", TORCH_BOX(&unpack));
}

}  // namespace hotgemm::binding
