#include "product.h"

#include <array>
#include <utility>

#include "launch.h"

namespace hotgemm::binding {
namespace {

// A dimension in front of the columns, with each operand's stride along it.
struct Axis {
  [[nodiscard]] bool continues_into(const Axis& outer) const {
    return outer.x == x * size && outer.weight == weight * size && outer.out == out * size &&
           outer.residual == residual * size && outer.x_scales == x_scales * size;
  }

  int64_t size = 1;
  int64_t x = 0, weight = 0, out = 0, residual = 0, x_scales = 0;
};

Axis row_axis(const Operands& operands) {
  const auto& [x, weight, out, residual, x_scales] = operands;
  return {out.rows,
          x.row_stride,
          0,
          out.row_stride,
          residual ? residual->row_stride : 0,
          x_scales ? x_scales->row_stride : 0};
}

Axis batch_axis(const Operands& operands, size_t depth) {
  const auto& [x, weight, out, residual, x_scales] = operands;
  return {out.batch_sizes[out.batch_sizes.size() - 1 - depth],
          x.batch_stride(depth),
          weight.batch_stride(depth),
          out.batch_stride(depth),
          residual ? residual->batch_stride(depth) : 0,
          x_scales ? x_scales->batch_stride(depth) : 0};
}

// Merges the leading dimensions into {rows, batch}, unless their strides forbid it. Rows must share one weight.
std::optional<std::array<Axis, 2>> rows_and_batch(const Operands& operands) {
  Axis rows = row_axis(operands), batch;
  if (operands.out.tensor.numel() == 0) return {{Axis{0}, batch}};
  for (size_t depth = 0; depth < operands.out.batch_sizes.size(); ++depth) {
    const Axis next = batch_axis(operands, depth);
    if (next.size == 1) continue;
    Axis& open = next.weight == 0 && (batch.size == 1 || rows.size == 1) ? rows : batch;
    if (open.size == 1) {
      open = next;
    } else if (open.continues_into(next)) {
      open.size *= next.size;
    } else if (batch.size == 1) {
      batch = next;
    } else {
      return std::nullopt;
    }
  }
  // The weight is read once for each matrix of the batch, so where either axis could be the rows, the longer one is.
  const bool rows_are_contiguous = operands.x.column_stride == 1 && operands.out.column_stride == 1;
  if (batch.weight == 0 && batch.size > rows.size && rows_are_contiguous) std::swap(rows, batch);
  return {{rows, batch}};
}

hotgemm_matrix with_strides(const Matrices& matrices, int64_t batch_stride, int64_t row_stride) {
  hotgemm_matrix matrix = matrices.first();
  matrix.batch_stride = batch_stride;
  matrix.row_stride = row_stride;
  return matrix;
}

}  // namespace

Product::Product(Operands operands, const hotgemm_problem& epilogue, Flags flags)
    : operands_(std::move(operands)), problem_(epilogue), options_(flags.options()) {
  if (fold()) return;
  copy_uneven_operands();
  if (!fold()) throw std::logic_error("hotgemm: evenly spaced operands did not fold into one batch");
}

bool Product::fold() {
  const auto axes = rows_and_batch(operands_);
  if (!axes) return false;
  const auto& [rows, batch] = *axes;
  if (batch.size > 1 && !takes_a_batch()) return false;
  const auto& [x, weight, out, residual, x_scales] = operands_;
  problem_.batch = batch.size;
  problem_.m = rows.size;
  problem_.n = weight.rows;
  problem_.k = x.columns;
  problem_.x = with_strides(x, batch.x, rows.x);
  problem_.weight = with_strides(weight, batch.weight, weight.row_stride);
  problem_.out = with_strides(out, batch.out, rows.out);
  if (residual) problem_.residual = with_strides(*residual, batch.residual, rows.residual);
  if (x_scales) problem_.x_scales = with_strides(*x_scales, batch.x_scales, rows.x_scales);
  return true;
}

void Product::copy_uneven_operands() {
  const std::vector<int64_t> batch = operands_.out.batch_sizes.vec();
  const auto replace_if_uneven = [&](Matrices& matrices, bool is_read) -> std::optional<Tensor> {
    if (matrices.is_evenly_spaced(batch, !takes_a_batch())) return std::nullopt;
    Tensor original = matrices.view(batch);
    matrices = Matrices::of(allocate(original.sizes(), original.scalar_type(), original.device()));
    if (is_read) copy(matrices.tensor, original);
    return original;
  };
  replace_if_uneven(operands_.x, true);
  if (replace_if_uneven(operands_.weight, true)) options_.constant_weight = 0;
  if (operands_.residual) replace_if_uneven(*operands_.residual, true);
  if (operands_.x_scales) replace_if_uneven(*operands_.x_scales, true);
  uneven_out_ = replace_if_uneven(operands_.out, problem_.beta != 0);
}

void Product::run() {
  if (problem_.m == 0) return;
  const Tensor& out = operands_.out.tensor;
  problem_.out.data = prepare_to_write(out);
  launch<hotgemm_scratch_bytes, hotgemm_gemm>(problem_, options_, out.device());
  if (uneven_out_) copy(*uneven_out_, out);
}

std::string Product::explain(const std::string& card) const {
  return plan<hotgemm_explain>(problem_, options_, operands_.x.tensor.device(), card);
}

}  // namespace hotgemm::binding
