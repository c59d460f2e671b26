// A small tile keeps its tokens' scales in the header of shared memory, which spares its epilogue a trip to L2.
#pragma once

#include "kernels/epilogue/generic.cuh"

namespace hotgemm {

HOTGEMM_DEVICE SharedAddress header_scale(int token) { return ptx::shared_base() + kTokenScalesOffset + 4 * token; }

// A stand-in for token_scales() that reads from the header, where the tile is small enough.
template <class F, int kTokens>
struct HeaderScales {
  static constexpr bool kInUse = F::format().has_token_scales() && kTokens <= kMaxHeaderTokens;

  const EpilogueParams& epilogue;
  const Tile& tile;

  HOTGEMM_DEVICE void fetch() const {
    const int token = ptx::thread_index();
    if (!kInUse || token >= kTokens) return;
    const int row = row_of_x<F>(epilogue.source, lesser(tile.token + token, tile.token_end - 1));
    ptx::store_shared(header_scale(token),
                      ptx::load_global<float>(epilogue.token_scales + row * epilogue.token_scale_stride));
  }

  [[nodiscard]] HOTGEMM_DEVICE float2 operator()(int token) const {
    if (!kInUse) return token_scales<F>(epilogue, tile, token);
    return ptx::load_shared<float2>(header_scale(lesser(token - tile.token, kTokens - 2)));
  }
};

}  // namespace hotgemm
