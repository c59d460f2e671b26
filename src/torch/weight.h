// A weight as an operator receives it: a dense tensor, or packed bytes and their description.
#pragma once

#include <hotgemm/hotgemm.h>

#include <array>
#include <optional>

#include "matrices.h"
#include "stack.h"

namespace hotgemm::binding {

struct Weight {
  // Reads a stack of experts: a tensor, and an `int[]?` that holds a packed one's experts, n, k and kind.
  static Weight read_experts(Stack& stack);

  // Each checks that the weight suits x, and gives its shape.
  [[nodiscard]] std::array<int64_t, 2> check_matrix(const Argument& x) const;
  [[nodiscard]] std::array<int64_t, 3> check_experts(const char* name, const Argument& x) const;

  // Not for a call that only plans, where any tensor on the weight's device may stand for the bytes.
  void check_bytes() const;

  [[nodiscard]] Matrices matrices() const;

  [[nodiscard]] int64_t expert_count() const { return packed ? packed->experts : tensor.size(0); }

  [[nodiscard]] hotgemm_quantization quantization() const {
    return packed ? packed->quantization : hotgemm_quantization{};
  }

  Tensor tensor;
  std::optional<hotgemm_plain_weight> packed;
};

void check_expert_count(const char* name, int64_t count);
void check_top_k(int64_t top_k, int64_t most);

}  // namespace hotgemm::binding
