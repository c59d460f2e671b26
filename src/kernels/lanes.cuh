// Butterfly reductions across a warp.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm {

// Every lane gets the result of its own group of `lanes` lanes.
template <class Combine>
HOTGEMM_DEVICE float reduce_lanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) value = combine(value, ptx::shuffle_xor(value, distance));
  return value;
}

HOTGEMM_DEVICE float sum_of_lanes(float value, int lanes = kWarpThreads) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}

}  // namespace hotgemm
