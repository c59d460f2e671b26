// The activations, as far as the host knows them. activation.cuh has their arithmetic.
#pragma once

#include <hotgemm/hotgemm.h>

namespace hotgemm {

struct Activation {
  int code;                    // a hotgemm_activation
  float limit, alpha, offset;  // of a clamped SwiGLU
};

constexpr bool is_activation(int code) { return code >= HOTGEMM_IDENTITY && code <= HOTGEMM_CLAMPED_SWIGLU; }

constexpr bool is_gated(int code) {
  return code == HOTGEMM_SWIGLU || code == HOTGEMM_GEGLU || code == HOTGEMM_RELU2_GLU || code == HOTGEMM_CLAMPED_SWIGLU;
}

}  // namespace hotgemm
