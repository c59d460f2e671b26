// int8 weights with a scale for each row, times int8 x.
#pragma once

#include "formats/format.h"

namespace hotgemm {

struct Int8 {
  static HOTGEMM_CONSTEXPR Format format() { return {"int8", HOTGEMM_INT8, {8}, {true}, XType::kInt8}; }
  struct Quantizer;
};

}  // namespace hotgemm

#ifdef HOTGEMM_DEVICE_CODE
#include "kernels/weights/group.cuh"

namespace hotgemm {

struct Int8::Quantizer {
  static HOTGEMM_DEVICE void quantize(const WeightGroup& row) {
    const float scale = row.largest_magnitude() / 127;
    row.write_codes<8>([&](float w) { return clamped(ptx::round_to_int(in_steps(w, scale)), -127, 127); });
    row.write_scale(scale + row.poison());
  }
};

}  // namespace hotgemm
#endif
