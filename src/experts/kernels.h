// The kernels around grouped products, as the host sees them. launch/instances/experts.cu defines these functions.
#pragma once

#include "kernels/experts/params.h"
#include "launch/driver.h"

namespace hotgemm {

driver::Kernel route_kernel(int experts);
driver::Kernel sort_kernel(SortJob job);
driver::Kernel combine_kernel(int dtype);

}  // namespace hotgemm
