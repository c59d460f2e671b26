// A patch: the fp32 sums of 64 rows and 8 tokens in shared memory. Tensor cores leave a lane with rows that lie apart,
// and the output wants neighbours, so sums are written to a patch one way and read back another.
//
// It is laid out as [token pair][16 rows][row % 8][row / 8 % 2][token % 2], and swizzled against bank conflicts.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "kernels/sizes.h"

namespace hotgemm {

// Where a row's two sums for a pair of tokens are. An even row's neighbour is at this offset ^ 16.
HOTGEMM_CONSTEXPR int patch_offset(int token_pair, int row) {
  return token_pair * 512 + row / 16 * 128 + (row % 8 ^ 2 * token_pair ^ row / 16 % 2) * 16 + row / 8 % 2 * 8;
}

// Where this lane's four sums of an n8 fragment go, in a warp that has the 16 rows from `row` on.
HOTGEMM_DEVICE int fragment_offset(int row) { return patch_offset(lane_index() % 4, row + lane_index() / 4); }

// A run of patches with the same rows. Each is the sum of `slices` partial patches, which lie one after another.
struct Patches {
  SharedAddress first;
  int count, stride, slices;
  int token, token_stride;
};

}  // namespace hotgemm
