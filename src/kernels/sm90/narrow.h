// What the host and the narrow kernel agree on.
#pragma once

#include "kernels/sm90/swapped.h"

namespace hotgemm {

HOTGEMM_CONSTEXPR bool can_fuse_prologue(int tokens) { return tokens == 8; }

// The registers of a thread are few enough that blocks of two products fit on an SM together.
HOTGEMM_CONSTEXPR int narrow_registers(int tokens, bool grouped) {
  return tokens <= 16 ? 64 + tokens + (grouped ? tokens : 0) : 128;
}
HOTGEMM_CONSTEXPR int narrow_max_warpgroups(int tokens, bool grouped) {
  return lesser(512 / narrow_registers(tokens, grouped) - 1, 4);
}

// A narrow tile's step is twice its format's, so that it takes whole 128-byte lines of the weight.
HOTGEMM_CONSTEXPR Geometry narrow_step(const Format& format) {
  const Geometry step = format.step();
  return {2 * step.step_k, 2 * step.weight_bytes() / 128, 128, 2 * step.x_slabs};
}

// Its x lies token after token, with a slab's swizzle in each 128 bytes.
constexpr int kNarrowTokenBytes = 512;
HOTGEMM_CONSTEXPR int narrow_x_offset(int token, int byte) {
  return token * kNarrowTokenBytes + (byte ^ token % 8 * 16);
}

}  // namespace hotgemm
