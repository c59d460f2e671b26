// What the host and the upright kernel agree on.
#pragma once

#include "kernels/pipeline/persistent.h"

namespace hotgemm {

// The TMA stores that one warp makes for one tile.
HOTGEMM_CONSTEXPR int upright_pieces(int rows, int tokens) { return ceil_div(rows, 64) * (tokens / kRepeatRows); }

HOTGEMM_CONSTEXPR bool upright_can_gate(int rows) { return rows >= 128 && rows % 16 == 0; }

}  // namespace hotgemm
