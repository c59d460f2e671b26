// The one list of formats.
#pragma once

#include <array>
#include <tuple>

#include "formats/dense.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/int8_weight_only.h"
#include "formats/mxfp4.h"
#include "formats/nvfp4.h"
#include "formats/ternary.h"

namespace hotgemm {

using Formats = std::tuple<F16, Bf16, Tf32, F32, Int4F16, Int4Bf16, Ternary, Int8, Fp8, Fp8Block, Mxfp4F16, Mxfp4Bf16,
                           Nvfp4F16, Nvfp4Bf16, Int8WeightOnlyF16, Int8WeightOnlyBf16>;

// Their descriptions, in the same order. On the host, a format is a pointer into this array.
inline constexpr auto kFormats = std::apply([](auto... each) { return std::array{each.format()...}; }, Formats{});

template <class F, size_t kIndex = 0>
constexpr const Format* format_of() {
  if constexpr (std::is_same_v<F, std::tuple_element_t<kIndex, Formats>>) {
    return &kFormats[kIndex];
  } else {
    return format_of<F, kIndex + 1>();
  }
}

// The format for weights of this hotgemm_format and an x of this type, or null if there is none.
constexpr const Format* find_format(int code, XType x) {
  for (const Format& format : kFormats) {
    const bool takes_x = format.quantizes_x() ? x == XType::kF16 || x == XType::kBf16 : x == format.x;
    if (format.code == code && takes_x) return &format;
  }
  return nullptr;
}

// A quantized weight is stored alike for both types of x.
constexpr const Format* find_format(int code) { return find_format(code, XType::kF16); }

}  // namespace hotgemm
