// Weights of -1, 0 or 1 in two bits, with a scale for each row, times int8 x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

struct Ternary {
  static HOTGEMM_CONSTEXPR Format format() {
    return {"ternary", HOTGEMM_TERNARY, {2, 80, 1.0F / 64}, {true}, XType::kInt8};
  }
  struct Quantizer;
  struct Dequantizer;
};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "formats/dequantize.cuh"
#include "kernels/weights/group.cuh"

namespace hotgemm {

// The threshold of Ternary Weight Networks (Li et al., 2016). The scale is the mean of the magnitudes above it, which
// minimizes the squared error and leaves weights that are ternary already as they are.
struct Ternary::Quantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& row) {
    const float threshold = row.sum([](float w) { return fabsf(w); }) / row.columns() * 0.75F;
    const auto is_kept = [&](float w) { return is_finite(w) && fabsf(w) > threshold; };
    const float total = row.sum([&](float w) { return is_kept(w) ? fabsf(w) : 0; });
    const float count = row.sum([&](float w) { return is_kept(w) ? 1.0F : 0; });
    row.write_codes<2>([&](float w) { return (w > 0 ? 1 : -1) * static_cast<int>(is_kept(w)); });
    row.write_scale(total / greater(count, 1.0F) + row.poison());
  }
};

// A code in the top two bits of a byte is an int8 of 64 times its value, sign included.
struct Ternary::Dequantizer : DequantizerDefaults {
  [[nodiscard]] static HOTGEMM_DEVICE uint2 registers(uint32_t word, int mma) {
    constexpr uint32_t kTops = 0xC0C0C0C0;
    return mma % 2 == 0 ? uint2{word << 6 & kTops, word << 4 & kTops} : uint2{word << 2 & kTops, word & kTops};
  }
};

}  // namespace hotgemm
#endif
