// The tile layer: kernels in which a whole block loads, multiplies and stores tiles. It is header-only.
// What docs/tile.md lists is public. All else in these headers and in the ptx layer may change with any version.
#pragma once

#include <hotgemm/tile/launch.cuh>
#include <hotgemm/tile/mma.cuh>
#include <hotgemm/tile/partition.cuh>
#include <hotgemm/tile/pipeline.cuh>
#include <hotgemm/tile/reduce.cuh>
#include <hotgemm/tile/registers.cuh>
