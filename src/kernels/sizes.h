// The sizes that all families share with the planner, and how a block uses its named barriers and shared memory.
#pragma once

namespace hotgemm {

constexpr int kWarpRows = 16;   // of one mma.sync
constexpr int kGroupRows = 64;  // the rows of one wgmma, which one warpgroup computes
// The rows that a tile's two warpgroups cover in one pass; a taller tile repeats it.
constexpr int kRepeatRows = 2 * kGroupRows;

// A grouped wide tile narrows its wgmmas to the tokens that it has, in multiples of this.
constexpr int kWideGranule = 32;

constexpr int kHopperSharedBytes = 227 * 1024;

// Shared memory starts with a header: the ring's mbarriers, the split-K reduction's, and two small arrays.
constexpr int kHeaderBytes = 1024;
constexpr int kMaxStages = 32;
constexpr int kReductionBarrierOffset = 512;
constexpr int kStatisticsOffset = 640, kStatisticsBytes = 128;  // see prologue/norm_quant.cuh
constexpr int kTokenScalesOffset = 768, kMaxHeaderTokens = 64;  // see epilogue/header_scales.cuh
constexpr int kTileQueueOffset = 768, kQueuedTiles = 8;         // in their place: see scheduler/dynamic.cuh

constexpr int kPatchBytes = kGroupRows * 8 * 4;  // see epilogue/patch.cuh

// The named barriers of kernels that reduce K in shared memory.
constexpr int kConsumersBarrier = 1;  // all warps but the producers
constexpr int kMainloopBarrier = 2;   // those of them that have run a mainloop

// The named barriers of the persistent kernels.
constexpr int kFirstWarpgroupBarrier = 1;  // one for each consumer warpgroup
constexpr int kStaggerBarrier = 3;
constexpr int kRingForProducersBarrier = 4, kRingForConsumersBarrier = 5;

}  // namespace hotgemm
