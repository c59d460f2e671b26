// The kernels around grouped products, as the host sees them. launch/instances/experts.cu defines these functions.
#pragma once

#include "launch/driver.h"

namespace hotgemm {

driver::Kernel route_kernel(int experts);
driver::Kernel sort_kernel(bool from_offsets);
driver::Kernel combine_kernel(int dtype);

}  // namespace hotgemm
