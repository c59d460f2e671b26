// The operators behind torch.ops.hotgemm. Their schemas are in library.cpp.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "quantized.h"
#include "tensors.h"

namespace hotgemm::binding {

Tensor linear(const Tensor& x, const Tensor& weight, int64_t flags, const OptionalTensor& bias,
              const OptionalTensor& gain, double eps, int64_t activation, const OptionalTensor& residual);

void linear_out(const Tensor& out, const Tensor& x, const Tensor& weight, int64_t flags, const OptionalTensor& bias,
                const OptionalTensor& gain, double eps, int64_t activation, const OptionalTensor& residual);

std::string explain_linear(const std::string& card, const OptionalTensor& out, const Tensor& x, const Tensor& weight,
                           int64_t flags, const OptionalTensor& bias, const OptionalTensor& gain, double eps,
                           int64_t activation, const OptionalTensor& residual);

Tensor matmul(const Tensor& a, const Tensor& b, int64_t flags, double alpha);

void matmul_out(const Tensor& out, const Tensor& a, const Tensor& b, int64_t flags, double alpha, double beta);

// Registers the operators that launch kernels, for one backend.
inline void implement_products(torch::stable::detail::StableLibrary& backend) {
  backend.impl("linear", TORCH_BOX(&linear));
  backend.impl("linear_out", TORCH_BOX(&linear_out));
  backend.impl("matmul", TORCH_BOX(&matmul));
  backend.impl("matmul_out", TORCH_BOX(&matmul_out));
  backend.impl("quantized_linear", TORCH_BOX(&quantized_linear));
  backend.impl("quantized_linear_out", TORCH_BOX(&quantized_linear_out));
  backend.impl("quantize", TORCH_BOX(&quantize));
  backend.impl("pack", TORCH_BOX(&pack));
  backend.impl("unpack", TORCH_BOX(&unpack));
}

}  // namespace hotgemm::binding
