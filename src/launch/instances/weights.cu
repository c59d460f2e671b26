#include "formats/all.h"
#include "kernels/weights/pack.cuh"
#include "kernels/weights/quantize.cuh"
#include "launch/kernels.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

// A weight is stored alike for both types of x, so the first format with its code serves.
template <size_t kIndex = 0>
WeightKernels kernels_from(const Format& format) {
  if constexpr (kIndex == kFormats.size()) {
    throw Error(HOTGEMM_INVALID_ARGUMENT, concat(format.name, " is not a quantized format"));
  } else {
    using F = std::tuple_element_t<kIndex, Formats>;
    if constexpr (F::format().is_quantized() && F::format().x != XType::kBf16) {
      if (format.code == F::format().code) return {&quantize<F>, &repack<F, true>, &repack<F, false>};
    }
    return kernels_from<kIndex + 1>(format);
  }
}

}  // namespace

WeightKernels weight_kernels(const Format& format) { return kernels_from(format); }

}  // namespace hotgemm
