#include "tokens.h"

#include <functional>
#include <numeric>

namespace hotgemm::binding {

int64_t Tokens::count() const {
  return std::accumulate(model_.batch_sizes.begin(), model_.batch_sizes.end(), model_.rows, std::multiplies<>());
}

hotgemm_matrix Tokens::input(const char* name, const Tensor& tensor, int64_t columns) {
  return fold(name, Matrices::of(tensor).broadcast(model_.rows, columns), false);
}

hotgemm_matrix Tokens::output(const Tensor& out) { return fold("out", Matrices::of(out), true); }

hotgemm_matrix Tokens::fold(const char* name, Matrices matrices, bool is_output) {
  const Sizes batch = model_.batch_sizes;
  if (!matrices.is_evenly_spaced(batch, true)) {
    const Tensor original = matrices.view(batch);
    const Tensor contiguous = allocate(original.sizes(), original.scalar_type(), original.device());
    if (!is_output) copy(contiguous, original);
    copies_.push_back({name, original, contiguous, is_output});
    matrices = Matrices::of(contiguous);
  }
  // The innermost dimension that has more than one token gives the stride.
  hotgemm_matrix matrix = matrices.first();
  for (size_t depth = 0; matrices.rows == 1 && depth < batch.size(); ++depth) {
    if (batch[batch.size() - 1 - depth] == 1) continue;
    matrix.row_stride = matrices.batch_stride(depth);
    break;
  }
  return matrix;
}

void Tokens::write_back() const {
  for (const Copy& each : copies_) {
    if (each.is_output) copy(each.original, each.contiguous);
  }
}

std::string Tokens::with_copies(std::string plan) const {
  if (copies_.empty()) return plan;
  std::string names;
  for (const Copy& each : copies_) names += (names.empty() ? "\"" : ", \"") + std::string(each.name) + '"';
  return plan.insert(plan.rfind('}'), R"(, "pytorch_copies": [)" + names + "]");
}

}  // namespace hotgemm::binding
