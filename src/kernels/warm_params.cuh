// The first read of each 64 bytes of a kernel's parameters misses the constant cache, and takes some 0.1 us. A warp
// that is about to wait for the previous kernel can get those misses over with.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm {

template <class Params>
HOTGEMM_DEVICE void warm_params(const Params& params, const void* harmless) {
  constexpr int kBytes = sizeof(Params), kLineBytes = 64;
  const auto* bytes = reinterpret_cast<const uint8_t*>(&params);
  uint8_t all = bytes[kBytes - 1];
#pragma unroll
  for (int i = 0; i < kBytes; i += kLineBytes) all &= bytes[i];
  if (all == 0xFF) ptx::prefetch_l2(harmless);  // without some use, the compiler drops the reads
}

}  // namespace hotgemm
