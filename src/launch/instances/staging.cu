#include "formats/dense.h"
#include "kernels/prologue/copy_quantized.cuh"
#include "kernels/prologue/prepare.cuh"
#include "kernels/prologue/relayout.cuh"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

template <XQuantization kTo>
driver::Kernel prepare_kernel_to(int dtype) {
  if (dtype == HOTGEMM_F16) return &prepare<kTo, f16>;
  if (dtype == HOTGEMM_BF16) return &prepare<kTo, bf16>;
  return &prepare<kTo, void>;
}

}  // namespace

driver::Kernel relayout_kernel(const Format& format) {
  if (format.x == XType::kF32) return &relayout<F32>;
  if (format.x == XType::kTf32) return &relayout<Tf32>;
  return &relayout<F16>;
}

driver::Kernel copy_quantized_kernel() { return &copy_quantized<uint8_t>; }

driver::Kernel prepare_kernel(XQuantization to, int dtype) {
  if (to == XQuantization::kInt8) return prepare_kernel_to<XQuantization::kInt8>(dtype);
  if (to == XQuantization::kFp8) return prepare_kernel_to<XQuantization::kFp8>(dtype);
  if (to == XQuantization::kFp8Block) return prepare_kernel_to<XQuantization::kFp8Block>(dtype);
  return prepare_kernel_to<XQuantization::kNone>(dtype);
}

}  // namespace hotgemm
