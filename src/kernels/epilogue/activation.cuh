// The activation functions. Gating itself is the epilogue's business.
#pragma once

#include <hotgemm/hotgemm.h>

#include <cmath>
#include <hotgemm/ptx.cuh>

namespace hotgemm {

// Calls apply(f) with the function of any activation but exact GELU, which no gate uses.
template <class Apply>
HOTGEMM_DEVICE void with_gate(int activation, Apply apply) {
  if (activation == HOTGEMM_RELU || activation == HOTGEMM_RELU2_GLU) {
    const bool squared = activation == HOTGEMM_RELU2_GLU;
    apply([=](float v) { return v < 0 ? 0 : v * (squared ? v : 1); });
  } else {
    // SiLU and the tanh form of GELU are both v * sigmoid(a v + b v^3).
    constexpr float kLog2E = 1.44269504F;
    const bool silu = activation == HOTGEMM_SILU || activation == HOTGEMM_SWIGLU;
    const float a = -kLog2E * (silu ? 1 : 1.59576912F);
    const float b = -kLog2E * (silu ? 0 : 1.59576912F * 0.044715F);
    // The square is kept finite, since SiLU's b of 0 would turn an infinite one into NaN.
    apply([=](float v) { return v * ptx::fast_reciprocal(1 + ptx::fast_exp2(v * fmaf(b, fminf(v * v, 1e30F), a))); });
  }
}

// Calls apply(f) with the activation's function, so that the choice is made once for many values.
template <class Apply>
HOTGEMM_DEVICE void with_activation(int activation, Apply apply) {
  if (activation == HOTGEMM_GELU) {
    apply([](float v) { return 0.5F * v * (1 + erff(0.70710678F * v)); });
  } else {
    with_gate(activation, apply);
  }
}

}  // namespace hotgemm
