// One TMA store of the persistent kernels' results.
#pragma once

#include <hotgemm/ptx.cuh>

#include "kernels/pipeline/persistent.h"

namespace hotgemm {

// Stores the piece of a tile whose corner is at that column and token of the output.
//
// The next expert's tokens follow this one's at once. So a grouped product's map has a dimension of just 16 tokens, and
// a short piece starts so late in it that TMA cuts off the rest: see make_out_map.
template <class F>
HOTGEMM_DEVICE void store_piece(const CUtensorMap& map, const Tile& tile, int column, int token, SharedAddress from) {
  if (!kIsStacked<F>) return ptx::tma_store(map, {column, token, tile.batch}, from);
  const int tokens = lesser(tile.token_end - token, kOutPieceTokens);
  if (tokens > 0) ptx::tma_store(map, {column, kOutPieceTokens - tokens, token + tokens}, from);
}

}  // namespace hotgemm
