// torch.matmul's rules for vectors, batches and broadcasting.
#include <algorithm>

#include "operators.h"
#include "product.h"

namespace hotgemm::binding {
namespace {

// A vector is one row on the left and one column on the right, and the result lacks that dimension.
Matrices left(const Tensor& a) { return Matrices::of(a, a.dim() > 1, true); }
Matrices right(const Tensor& b) { return Matrices::of(b, true, b.dim() > 1); }

[[noreturn]] void refuse_shapes(const char* rule, const Tensor& a, const Tensor& b) {
  refuse(rule, ", but a has shape ", text(a.sizes()), " and b has shape ", text(b.sizes()));
}

// Checks the operands and gives the result's shape.
std::vector<int64_t> check(const Tensor& a, const Tensor& b) {
  const Argument of_a{"a", a}, of_b{"b", b};
  check_same_device(of_b, of_a);
  check_has_kernel(of_a);
  check_same_dtype(of_b, of_a);
  if (a.dim() == 0 || b.dim() == 0) refuse_shapes("a and b must each have at least one dimension", a, b);
  const Matrices first = left(a), second = right(b);
  if (first.columns != second.rows) refuse_shapes("a must have as many columns as b has rows", a, b);

  std::vector<int64_t> shape(std::max(first.batch_sizes.size(), second.batch_sizes.size()), 1);
  for (const Sizes batch : {first.batch_sizes, second.batch_sizes}) {
    std::transform(batch.rbegin(), batch.rend(), shape.rbegin(), shape.rbegin(), [&](int64_t size, int64_t so_far) {
      if (size != so_far && size != 1 && so_far != 1) refuse_shapes("the batch dimensions must broadcast", a, b);
      return size == 1 ? so_far : size;
    });
  }
  if (a.dim() > 1) shape.push_back(first.rows);
  if (b.dim() > 1) shape.push_back(second.columns);
  return shape;
}

void multiply(const Tensor& out, const Tensor& a, const Tensor& b, Flags flags, double alpha, double beta) {
  hotgemm_problem epilogue = HOTGEMM_PROBLEM_INIT;
  epilogue.alpha = static_cast<float>(alpha);
  epilogue.beta = static_cast<float>(beta);
  const Matrices result = Matrices::of(out, a.dim() > 1, b.dim() > 1);
  // A matrix times one column is the transpose of one row times a matrix, which is what decoding kernels are made for.
  // The rows of a then play the weight's part, so that their number may change their bits.
  const bool is_one_column = a.dim() == 2 && b.dim() <= 2 && result.columns == 1;
  if (is_one_column && flags.options().batch_invariant == 0) {
    Product({right(b).transposed(), left(a), result.transposed()}, epilogue, flags).run();
  } else {
    Product({left(a), right(b).transposed(), result}, epilogue, flags).run();
  }
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, int64_t flags, double alpha) {
  Tensor out = allocate(check(a, b), Flags(flags).result_dtype(a.scalar_type()), a.device());
  multiply(out, a, b, Flags(flags), alpha, 0);
  return out;
}

void matmul_out(const Tensor& out, const Tensor& a, const Tensor& b, int64_t flags, double alpha, double beta) {
  check_out(out, check(a, b), {"a", a});
  multiply(out, a, b, Flags(flags), alpha, beta);
}

}  // namespace hotgemm::binding
