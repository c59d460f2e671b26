// Tensors of shape [..., columns] as the C API's matrices, which have one stride from each token to the next.
#pragma once

#include <hotgemm/hotgemm.h>

#include <string>
#include <vector>

#include "matrices.h"

namespace hotgemm::binding {

// Where a tensor's leading dimensions have no such stride, the kernels get a copy, which lives as long as this does.
class Tokens {
 public:
  // The leading dimensions of every other tensor broadcast to those of `model`.
  explicit Tokens(const Tensor& model) : model_(Matrices::of(model)) {}

  [[nodiscard]] int64_t count() const;

  hotgemm_matrix input(const char* name, const Tensor& tensor, int64_t columns);
  hotgemm_matrix output(const Tensor& out);

  // Call it once the kernels are enqueued.
  void write_back() const;

  // Adds to a plan the names of the tensors that PyTorch copies, if there are any.
  [[nodiscard]] std::string with_copies(std::string plan) const;

 private:
  struct Copy {
    const char* name;
    Tensor original, contiguous;
    bool is_output;
  };

  hotgemm_matrix fold(const char* name, Matrices matrices, bool is_output);

  Matrices model_;
  std::vector<Copy> copies_;
};

}  // namespace hotgemm::binding
