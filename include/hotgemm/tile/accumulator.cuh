// Accumulators in registers, in the layout that mma and wgmma share.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm {

// A warp's 16 rows by kColumns. Lane l holds, of each n8 fragment, rows l / 4 (elements 0 and 1) and l / 4 + 8
// (elements 2 and 3), in columns 2 (l % 4) and the next. In a warpgroup, warp w has rows 16 w and up.
template <class S, int kColumns>
struct Accumulator {
  static_assert(kColumns % 8 == 0, "tensor cores work on eight columns at a time");
  static constexpr int kFragments = kColumns / 8;

  S fragments[kFragments][4];

  // Calls f(value, fragment, element).
  template <class F>
  HOTGEMM_DEVICE void for_each(F f) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) f(fragments[i][e], i, e);
    }
  }

  [[nodiscard]] HOTGEMM_DEVICE float4 floats(int fragment, float unit = 1) const {
    const auto at = [&](int e) { return static_cast<float>(fragments[fragment][e]) * unit; };
    return {at(0), at(1), at(2), at(3)};
  }

  HOTGEMM_DEVICE void clear() {
    for_each([](S& value, int, int) { value = 0; });
  }

  // Goes before a first wgmma and after the wait for the last, or the compiler may move other accesses between them.
  HOTGEMM_DEVICE void pin() {
    for_each([](S& value, int, int) { ptx::pin(value); });
  }
};

}  // namespace hotgemm
