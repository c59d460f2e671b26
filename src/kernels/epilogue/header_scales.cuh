// A small tile keeps its tokens' scales in the header of shared memory, which spares its epilogue a trip to L2.
#pragma once

#include "kernels/epilogue/generic.cuh"

namespace hotgemm {

HOTGEMM_DEVICE SharedAddress header_scale(int token) { return ptx::shared_base() + kTokenScalesOffset + 4 * token; }

// Called with a token, it stands for token_scales.
template <Format kFormat, int kTokens>
struct HeaderScales {
  static constexpr bool kInUse = has_outer_scales(kFormat) && kTokens <= kMaxHeaderTokens;

  const EpilogueParams& epilogue;
  int first_token;

  HOTGEMM_DEVICE void fetch() const {
    const int token = 2 * ptx::thread_index();
    if (kInUse && token < kTokens) ptx::store_shared(header_scale(token), token_scales(epilogue, first_token + token));
  }

  [[nodiscard]] HOTGEMM_DEVICE float2 operator()(int token) const {
    if (!kInUse) return token_scales(epilogue, token);
    return ptx::load_shared<float2>(header_scale(lesser(token - first_token, kTokens - 2)));
  }
};

}  // namespace hotgemm
