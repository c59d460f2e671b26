#include "kernels/weights/pack.cuh"
#include "kernels/weights/quantize.cuh"
#include "launch/kernels.h"

namespace hotgemm {

driver::Kernel repack_kernel(int bits, bool to_packed) {
  if (bits == 2) return to_packed ? &repack<2, true> : &repack<2, false>;
  if (bits == 4) return to_packed ? &repack<4, true> : &repack<4, false>;
  return to_packed ? &repack<8, true> : &repack<8, false>;
}

driver::Kernel quantize_kernel(int format) {
  if (format == HOTGEMM_INT4) return &quantize<HOTGEMM_INT4>;
  if (format == HOTGEMM_TERNARY) return &quantize<HOTGEMM_TERNARY>;
  if (format == HOTGEMM_INT8) return &quantize<HOTGEMM_INT8>;
  return &quantize<HOTGEMM_FP8>;
}

}  // namespace hotgemm
