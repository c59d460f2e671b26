// The formats in which the weight has x's type.
#pragma once

#include "formats/format.h"

namespace hotgemm {

struct F16 {
  static HOTGEMM_CONSTEXPR Format format() { return {"f16", HOTGEMM_DENSE, {16}, {}, XType::kF16}; }
};

struct Bf16 {
  static HOTGEMM_CONSTEXPR Format format() { return {"bf16", HOTGEMM_DENSE, {16}, {}, XType::kBf16}; }
};

struct Tf32 {
  static HOTGEMM_CONSTEXPR Format format() { return {"tf32", HOTGEMM_DENSE, {32}, {}, XType::kTf32}; }
};

// Both operands are split into three bf16 terms first: see kernels/prologue/relayout.cuh.
struct F32 {
  static HOTGEMM_CONSTEXPR Format format() { return {"f32", HOTGEMM_DENSE, {48}, {}, XType::kF32}; }
};

// Terms i and j of two fp32 values multiply to a product of order i + j, which is worth this much.
HOTGEMM_CONSTEXPR float worth_of_order(int order) { return 1.0F / static_cast<float>(1 << 8 * order); }

}  // namespace hotgemm
