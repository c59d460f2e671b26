// The operators behind torch.ops.hotgemm. library.cpp defines their schemas.
#pragma once

#include <torch/csrc/stable/library.h>

#include <array>
#include <tuple>

#include "forms.h"
#include "quantized.h"
#include "tensors.h"

namespace hotgemm::binding {

Forms linear_forms();
Forms quantized_linear_forms();
Forms experts_forms();
Forms grouped_linear_forms();

inline std::array<Forms, 4> products() {
  return {linear_forms(), quantized_linear_forms(), experts_forms(), grouped_linear_forms()};
}

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t flags, int64_t score, bool renormalize,
                                 const OptionalTensor& bias, int64_t groups, int64_t kept_groups, double scale);

Tensor matmul(const Tensor& a, const Tensor& b, int64_t flags, double alpha);

void matmul_out(const Tensor& out, const Tensor& a, const Tensor& b, int64_t flags, double alpha, double beta);

// Registers the operators that launch kernels, for one backend.
inline void implement_products(Library& backend) {
  for (const Forms& product : products()) product.implement(backend);
  backend.impl("route", TORCH_BOX(&route));
  backend.impl("matmul", TORCH_BOX(&matmul));
  backend.impl("matmul_out", TORCH_BOX(&matmul_out));
  backend.impl("quantize", boxed<quantize>);
  backend.impl("pack", boxed<pack>);
  backend.impl("unpack", boxed<unpack>);
}

}  // namespace hotgemm::binding
