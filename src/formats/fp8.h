// E4M3 weights times E4M3 x, with a scale for each row and token, or for each block of 128 by 128 and 128 of a token.
#pragma once

#include "formats/format.h"

namespace hotgemm {

struct Fp8 {
  static HOTGEMM_CONSTEXPR Format format() { return {"fp8", HOTGEMM_FP8, {8}, {true}, XType::kFp8}; }
  struct Quantizer;
};

struct Fp8Block {
  static HOTGEMM_CONSTEXPR Format format() {
    return {"fp8block", HOTGEMM_FP8_BLOCK, {8}, {false, InnerScales::kBlocks, kScaleBlock}, XType::kFp8Block};
  }
  using Quantizer = Fp8::Quantizer;
};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "kernels/weights/group.cuh"

namespace hotgemm {

// E4M3 has a NaN of its own, which keeps a bad weight from spoiling the other rows of its block.
struct Fp8::Quantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& group) {
    const float scale = group.largest_magnitude() / 448;
    group.write_codes<8>([&](float w) { return is_finite(w) ? ptx::round_pair_to_e4m3(in_steps(w, scale), 0) : 0x7F; });
    group.write_scale(scale);
  }
};

}  // namespace hotgemm
#endif
