// The compiled kernels, as the host sees them. The files in instances/ define these functions.
#pragma once

#include "formats/format.h"
#include "launch/driver.h"

namespace hotgemm {

driver::Kernel product_kernel(int index);  // in kCatalog

driver::Kernel relayout_kernel(const Format& format);

driver::Kernel copy_quantized_kernel();
driver::Kernel sum_slices_kernel();

// `dtype` is that of x and the gain where both have aligned, contiguous 16-bit rows, and otherwise 0.
driver::Kernel prepare_kernel(XQuantization to, int dtype);

struct WeightKernels {
  driver::Kernel quantize, pack, unpack;
};

WeightKernels weight_kernels(const Format& format);

}  // namespace hotgemm
