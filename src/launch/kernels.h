// The compiled kernels, as the host sees them. Each function is defined in a .cu file of its own.
#pragma once

#include "formats/format.h"
#include "launch/driver.h"

namespace hotgemm {

// Each takes the index in kCatalog of a kernel of its own kind.
driver::Kernel direct_kernel(int index);
driver::Kernel swapped_dense_kernel(int index);
driver::Kernel swapped_quantized_kernel(int index);
driver::Kernel wide_dense_kernel(int index);
driver::Kernel wide_quantized_kernel(int index);
driver::Kernel portable_kernel(int index);

driver::Kernel relayout_kernel(Format format);

// `dtype` is that of x and the gain where both have aligned, contiguous 16-bit rows, and otherwise 0.
driver::Kernel prepare_kernel(Activations to, int dtype);

driver::Kernel repack_kernel(int bits, bool to_packed);
driver::Kernel quantize_kernel(int format);  // a hotgemm_format

}  // namespace hotgemm
