#include "kernels/prologue/prepare.cuh"
#include "kernels/prologue/relayout.cuh"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

template <Activations kTo>
driver::Kernel prepare_kernel_to(int dtype) {
  if (dtype == HOTGEMM_F16) return &prepare<kTo, f16>;
  if (dtype == HOTGEMM_BF16) return &prepare<kTo, bf16>;
  return &prepare<kTo, void>;
}

}  // namespace

driver::Kernel relayout_kernel(Format format) {
  if (format == Format::kF32) return &relayout<Format::kF32>;
  if (format == Format::kTf32) return &relayout<Format::kTf32>;
  return &relayout<Format::kF16>;
}

driver::Kernel prepare_kernel(Activations to, int dtype) {
  if (to == Activations::kInt8) return prepare_kernel_to<Activations::kInt8>(dtype);
  if (to == Activations::kFp8) return prepare_kernel_to<Activations::kFp8>(dtype);
  if (to == Activations::kFp8Block) return prepare_kernel_to<Activations::kFp8Block>(dtype);
  return prepare_kernel_to<Activations::kUnchanged>(dtype);
}

}  // namespace hotgemm
