#include "plan/shape.h"

#include "formats/packed_layout.h"
#include "kernels/params.h"

namespace hotgemm {
namespace {

bool is_raw_x_regular(const hotgemm_problem& p, int64_t rows) {
  const Matrix& gain = p.norm_gain;
  const bool regular_gain =
      gain.data == nullptr || (gain.dtype == p.x.dtype && layout_of(gain, 1, 1, p.k) == Layout::kKMajor);
  return regular_gain && p.quantization.reordered == 0 && p.x.dtype != HOTGEMM_F32 && p.k % 8 == 0 &&
         layout_of(p.x, p.batch, rows, p.k) == Layout::kKMajor;
}

// The gathering producer multiplies a row's index by a pitch of 32 bits.
bool can_be_gathered(const hotgemm_problem& p, int64_t rows) {
  return layout_of(p.x, 1, rows, p.k) == Layout::kKMajor && (rows == 1 || p.x.row_stride < (int64_t{1} << 31));
}

// Kernels read the tokens' scales in pairs, and TMA reads those of blocks along the tokens.
bool are_x_scales_regular(const hotgemm_problem& p, const Format& format) {
  const Matrix& scales = p.x_scales;
  if (format.has_token_scales()) {
    return scales.row_stride == 1 && p.m % 2 == 0 && reinterpret_cast<uintptr_t>(scales.data) % 8 == 0;
  }
  const Matrix by_step{scales.data, scales.dtype, 0, scales.column_stride, scales.row_stride};
  return scales.column_stride < (1 << 30) && layout_of(by_step, 1, ceil_div(p.k, kScaleBlock), p.m) == Layout::kKMajor;
}

Output output_of(const hotgemm_problem& p) {
  const int64_t columns = is_gated(p.activation) ? p.n / 2 : p.n;
  const auto within_reach = [&](const Matrix& matrix) {
    return matrix.dtype != HOTGEMM_F32 && columns % 8 == 0 &&
           layout_of(matrix, p.batch, p.m, columns) == Layout::kKMajor;
  };
  if (!within_reach(p.out)) return Output::kGeneral;
  if (p.beta != 0 || p.residual.data != nullptr) {
    return p.activation == HOTGEMM_IDENTITY && (p.beta != 0 || within_reach(p.residual)) ? Output::kAdded
                                                                                         : Output::kGeneral;
  }
  if (is_gated(p.activation) && columns % 16 == 0) return Output::kGated;
  return p.activation == HOTGEMM_IDENTITY ? Output::kPlain : Output::kGeneral;
}

}  // namespace

const Format& format_of(const hotgemm_problem& problem, const hotgemm_options& options) {
  const XType fp32 = options.allow_tf32 != 0 ? XType::kTf32 : XType::kF32;
  const XType narrow = problem.x.dtype == HOTGEMM_F16 ? XType::kF16 : XType::kBf16;
  return *find_format(problem.quantization.format, problem.x.dtype == HOTGEMM_F32 ? fp32 : narrow);
}

Layout layout_of(const hotgemm_matrix& matrix, int64_t batch, int64_t rows, int64_t columns) {
  constexpr int64_t kMaxPitch = int64_t{1} << 36;
  const auto aligned = [&](int64_t stride) {
    return stride < kMaxPitch && stride * bytes_of_any(matrix.dtype) % 16 == 0;
  };
  const auto lines = [&](int64_t count, int64_t pitch, int64_t length, int64_t stride) {
    return (length <= 1 || stride == 1) && (count <= 1 || (pitch >= length && aligned(pitch)));
  };
  if (reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0 || (batch > 1 && !aligned(matrix.batch_stride))) {
    return Layout::kIrregular;
  }
  if (lines(rows, matrix.row_stride, columns, matrix.column_stride)) return Layout::kKMajor;
  if (lines(columns, matrix.column_stride, rows, matrix.row_stride)) return Layout::kMnMajor;
  return Layout::kIrregular;
}

Shape shape_of(const hotgemm_problem& problem, const hotgemm_options& options, const Grouping& grouping) {
  Shape shape;
  shape.grouping = grouping;
  shape.format = &format_of(problem, options);
  shape.batch = static_cast<int>(problem.batch);
  shape.m = static_cast<int>(problem.m);
  shape.n = static_cast<int>(problem.n);
  shape.k = static_cast<int>(problem.k);
  const bool reordered = problem.quantization.reordered != 0;
  const int64_t x_rows = grouping ? grouping.x_rows : problem.m;
  shape.prepared = shape.format->quantizes_x() || problem.norm_gain.data != nullptr || reordered ||
                   (grouping && !can_be_gathered(problem, x_rows));
  shape.raw_x_regular = is_raw_x_regular(problem, x_rows);
  if (problem.x_scales.data != nullptr) {
    shape.x_quantized = true;
    shape.x_scales_regular = are_x_scales_regular(problem, *shape.format);
    shape.prepared = layout_of(problem.x, 1, problem.m, problem.k) != Layout::kKMajor;
    shape.raw_x_regular = false;
  }
  if (grouping && reordered) shape.grouping.x_rows = shape.m;  // each expert has an order of its own
  if (!shape.format->is_quantized()) {
    shape.weight_layout = layout_of(problem.weight, shape.weights(), problem.n, problem.k);
    shape.weight_batched = shape.weights() > 1 && problem.weight.batch_stride != 0;
  }
  if (!shape.prepared) shape.x_layout = layout_of(problem.x, problem.batch, x_rows, problem.k);
  shape.x_batched = problem.batch > 1 && problem.x.batch_stride != 0;
  shape.gated = is_gated(problem.activation);
  shape.output = grouping.interleaved ? Output::kGeneral : output_of(problem);
  shape.entries_per_step = entries_per_step(*shape.format, problem.quantization.group_size);
  shape.sm_limit = options.sm_limit;
  shape.portable = options.portable != 0;
  shape.batch_invariant = options.batch_invariant != 0;
  return shape;
}

}  // namespace hotgemm
