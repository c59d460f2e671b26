// The norm, the addends and the activation, as every product takes them.
#pragma once

#include <hotgemm/hotgemm.h>

#include <optional>
#include <vector>

#include "kernels/epilogue/activation.h"
#include "tensors.h"

namespace hotgemm::binding {

// An activation's parameters: limit, alpha and offset.
using Clamp = std::optional<std::vector<double>>;

inline hotgemm_clamp c_clamp(const Clamp& clamp) {
  if (!clamp) return {};
  if (clamp->size() != 3) refuse("clamp must be a limit, an alpha and an offset, but has ", clamp->size(), " values");
  return {static_cast<float>((*clamp)[0]), static_cast<float>((*clamp)[1]), static_cast<float>((*clamp)[2])};
}

// How many columns the activation makes of a weight's `rows`.
inline int64_t activated_columns(int32_t activation, const char* weight, int64_t rows) {
  if (!is_gated(activation)) return rows;
  if (rows % 2 != 0)
    refuse("a gated activation needs a weight with an even number of rows, but ", weight, " has ", rows);
  return rows / 2;
}

inline void check_gain(const Tensor& gain, const Argument& x) {
  check_companion({"rms_norm's gain", gain}, x);
  check_shape("rms_norm's gain", gain.sizes(), {x.tensor.sizes().back()});
}

// A bias or a residual.
inline void check_addend(const Argument& addend, Sizes shape, const Argument& x) {
  check_companion(addend, x);
  check_broadcasts(addend, shape);
}

}  // namespace hotgemm::binding
