// What the host hands to the kernels around a grouped product. A "slot" is one of a token's top_k experts.
#pragma once

#include "kernels/params.h"
#include "kernels/scheduler/params.h"

namespace hotgemm {

constexpr int kRouteWarps = 4;

// A table of tiles to write, for one product.
struct TileTable {
  TokenTile* entries;
  int capacity;
  Divisor tile_tokens;
};

enum class SortJob : uint8_t { kCount, kSortIds, kFollowOffsets };

constexpr int kMostSortBlocks = 32;
constexpr int kSlotsSortedAtOnce = 2048;  // more are counted by a kernel of their own
constexpr int kSortMaxThreads = HOTGEMM_MAX_EXPERTS;
constexpr int kSortSharedBytes = 4 * (kSortMaxThreads + 3 * kWarpThreads);

// The sort has either ids to sort, or offsets that say how the rows are sorted already.
struct SortParams {
  Matrix ids, offsets;
  int experts, slots, slots_per_block;
  Divisor top_k;
  TileTable tables[2];  // the second may have no capacity
  int* claimed;         // a counter to clear for each of two products
  int* positions;       // of the slots, in sorted order; -1 for one that names no expert
  int* rows_of_x;       // of the sorted slots
  int* slot_experts;    // of the sorted slots, if it is not null
  Matrix out;           // with offsets: its rows past the last one become zero
  int out_columns;
  int* counts;  // [block][expert], where a kernel of its own counts the slots; otherwise null
};

constexpr int kCombineWarps = 4;
constexpr int kCombineColumns = 8 * kWarpThreads;  // of one warp

struct CombineParams {
  const uint8_t* results;  // a row of x's dtype for each sorted slot, padded to 16 bytes
  int64_t result_bytes;
  const int* positions;  // null for a lone token, whose slots are not sorted
  Matrix ids, weights, residual, out;
  int experts, top_k, columns;
  int64_t chunks;
  int chunks_per_token;
  bool regular;  // out and the residual have x's dtype, in rows of whole and aligned runs of 16 bytes
};

}  // namespace hotgemm
