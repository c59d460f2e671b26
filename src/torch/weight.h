// A weight as an operator receives it: a dense tensor, or packed bytes and their description.
#pragma once

#include <hotgemm/hotgemm.h>

#include <optional>
#include <vector>

#include "matrices.h"

namespace hotgemm::binding {

struct Weight {
  // Checks that it suits x, all but its shape.
  [[nodiscard]] Matrices checked(const char* name, const Tensor& x) const;

  // Not for a call that only plans, where any tensor on the weight's device may stand for the bytes.
  void check_bytes() const;

  [[nodiscard]] hotgemm_quantization quantization() const {
    return packed ? packed->quantization : hotgemm_quantization{};
  }

  Tensor tensor;
  std::optional<hotgemm_plain_weight> packed;
};

}  // namespace hotgemm::binding
