// How a tile kernel's dynamic shared memory is divided.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm::tile::detail {

// A pipeline's barriers come first, and then the warps' partial results of a reduction, which may run beside a
// pipeline.
constexpr int kBarrierBytes = 1024;
constexpr int kPartialBytes = 2048;
constexpr int kHeaderBytes = kBarrierBytes + kPartialBytes;

// Then come the stages of a pipeline, or those of `mma`.
constexpr int kStagingBytes = 64 * 1024;

HOTGEMM_DEVICE SharedAddress partials_base() { return ptx::shared_base() + kBarrierBytes; }
HOTGEMM_DEVICE SharedAddress stages_base() { return ptx::shared_base() + kHeaderBytes; }

}  // namespace hotgemm::tile::detail
