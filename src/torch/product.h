// Checked tensors as one call of the C API: rows, and at most one batch dimension.
#pragma once

#include <hotgemm/hotgemm.h>

#include <optional>
#include <string>

#include "flags.h"
#include "matrices.h"

namespace hotgemm::binding {

// The batch dimensions of each broadcast to those of `out`.
struct Operands {
  Matrices x, weight, out;
  std::optional<Matrices> residual, x_scales;
};

class Product {
 public:
  // Fills in the sizes and the operands of `epilogue`, which holds the problem's other fields.
  Product(Operands operands, const hotgemm_problem& epilogue, Flags flags);

  void run();

  // The plan as JSON, for the named card or, if that is empty, for the tensors' GPU.
  [[nodiscard]] std::string explain(const std::string& card) const;

 private:
  [[nodiscard]] bool takes_a_batch() const { return problem_.quantization.format == HOTGEMM_DENSE; }
  bool fold();
  void copy_uneven_operands();

  Operands operands_;
  hotgemm_problem problem_;
  hotgemm_options options_;
  std::optional<Tensor> uneven_out_;  // the caller's out, when the kernel writes a stand-in
};

}  // namespace hotgemm::binding
