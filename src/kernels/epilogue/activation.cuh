// Each activation as a functor of (gate, up), which every store path calls. Without a gate, `up` is 1.
#pragma once

#include <cmath>
#include <hotgemm/ptx.cuh>

#include "kernels/epilogue/activation.h"

namespace hotgemm {

constexpr float kLog2E = 1.44269504F;

// The sigmoid of t / -log2(e). Callers fold that factor into constants of their own.
HOTGEMM_DEVICE float sigmoid_of_scaled(float t) { return ptx::fast_reciprocal(1 + ptx::fast_exp2(t)); }

struct Relu {
  bool squared;

  HOTGEMM_DEVICE float operator()(float gate, float up) const {
    return (gate < 0 ? 0 : gate * (squared ? gate : 1)) * up;
  }
};

// SiLU and the tanh form of GELU are both v * sigmoid(a v + b v^3).
struct Swish {
  HOTGEMM_DEVICE explicit Swish(bool silu)
      : a(-kLog2E * (silu ? 1 : 1.59576912F)), b(-kLog2E * (silu ? 0 : 1.59576912F * 0.044715F)) {}

  // The square is kept finite, since SiLU's b of 0 would turn an infinite one into NaN.
  HOTGEMM_DEVICE float operator()(float gate, float up) const {
    return gate * sigmoid_of_scaled(gate * fmaf(b, fminf(gate * gate, 1e30F), a)) * up;
  }

  float a, b;
};

struct ClampedSwiglu {
  const Activation& with;

  // Comparisons keep a NaN, which fminf would drop.
  HOTGEMM_DEVICE float operator()(float gate, float up) const {
    gate = gate > with.limit ? with.limit : gate;
    up = fabsf(up) > with.limit ? copysignf(with.limit, up) : up;
    return gate * sigmoid_of_scaled(-kLog2E * with.alpha * gate) * (up + with.offset);
  }
};

struct Gelu {
  HOTGEMM_DEVICE float operator()(float gate, float up) const {
    return 0.5F * gate * (1 + erff(0.70710678F * gate)) * up;
  }
};

// Calls apply(functor), so that the choice is made once for many values. kGated leaves out what no gate uses.
template <bool kGated, class Apply>
HOTGEMM_DEVICE void with_activation(const Activation& activation, Apply apply) {
  const int code = activation.code;
  if constexpr (!kGated) {
    if (code == HOTGEMM_GELU) return apply(Gelu{});
  }
  if (code == HOTGEMM_CLAMPED_SWIGLU) return apply(ClampedSwiglu{activation});
  if (code == HOTGEMM_RELU || code == HOTGEMM_RELU2 || code == HOTGEMM_RELU2_GLU) {
    return apply(Relu{code != HOTGEMM_RELU});
  }
  apply(Swish(code == HOTGEMM_SILU || code == HOTGEMM_SWIGLU));
}

}  // namespace hotgemm
