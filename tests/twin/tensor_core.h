// The arithmetic that tcgen05 shares with wgmma.
#pragma once

#include "machine.h"

namespace hotgemm::twin {

// Multiplies two K-major operands in shared memory. `sums` holds `rows` values for each column.
void multiply_into_columns(Block& block, const WgmmaShape& shape, uint64_t proxy_fence, int rows, float* sums);

}  // namespace hotgemm::twin
