// Sums across a warp.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm {

// The sum over each group of `lanes` lanes.
HOTGEMM_DEVICE float sum_of_lanes(float value, int lanes = kWarpThreads) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += ptx::shuffle_xor(value, distance);
  return value;
}

}  // namespace hotgemm
