// Checked tensors as one call of the C API: rows, and at most one batch dimension.
#pragma once

#include <hotgemm/hotgemm.h>
#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <string>

#include "flags.h"
#include "matrices.h"

namespace hotgemm::binding {

// The batch dimensions of each broadcast to those of `out`.
struct Operands {
  Matrices x, weight, out;
  std::optional<Matrices> residual;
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

std::optional<torch::stable::accelerator::DeviceGuard> make_current(Device device);
void check_status(hotgemm_status status);

// The stream that PyTorch is using on `device`. Each backend defines it beside its registration of the operators.
void* current_stream(Device device);

}  // namespace hotgemm::binding
