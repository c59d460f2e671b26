#include "api/check.h"

#include <array>
#include <cmath>

#include "api/footprint.h"
#include "formats/all.h"
#include "formats/packed_layout.h"
#include "kernels/params.h"

namespace hotgemm {
namespace {

const char* dtype_name(int dtype) {
  switch (dtype) {
    case HOTGEMM_F16:
      return "float16";
    case HOTGEMM_BF16:
      return "bfloat16";
    case HOTGEMM_F32:
      return "float32";
    default:
      return "no hotgemm_dtype";
  }
}

struct Argument {
  const char* name;
  const Matrix& matrix;
  std::array<int64_t, 3> sizes;
  bool used;

  [[nodiscard]] Footprint footprint() const { return Footprint::of(matrix, sizes); }
};

enum ArgumentIndex : uint8_t { kOut, kX, kWeight, kBias, kResidual, kGain, kArguments };

std::array<Argument, kArguments> arguments_of(const hotgemm_problem& p) {
  const int64_t columns = is_gated(p.activation) ? p.n / 2 : p.n;
  return {{{"out", p.out, {p.batch, p.m, columns}, true},
           {"x", p.x, {p.batch, p.m, p.k}, true},
           {"weight", p.weight, {p.batch, p.n, p.k}, p.quantization.format == HOTGEMM_DENSE},
           {"bias", p.bias, {1, 1, p.n}, p.bias.data != nullptr},
           {"residual", p.residual, {p.batch, p.m, columns}, p.residual.data != nullptr},
           {"norm_gain", p.norm_gain, {1, 1, p.k}, p.norm_gain.data != nullptr}}};
}

void check_sizes(const hotgemm_problem& p) {
  check_size("batch", p.batch);
  check_size("m", p.m);
  check_size("n", p.n);
  check_size("k", p.k, p.x.dtype == HOTGEMM_F32 ? kMaxSize / 3 : kMaxSize);
  check_size("batch * m", p.batch * p.m);
  check_size("batch * n", p.weight.batch_stride != 0 ? p.batch * p.n : 0);
}

void check_matrix(const Argument& argument, int x_dtype, bool may_be_fp32) {
  const Matrix& matrix = argument.matrix;
  require(matrix.dtype == x_dtype || (may_be_fp32 && matrix.dtype == HOTGEMM_F32), argument.name,
          " must have x's dtype, ", dtype_name(x_dtype), may_be_fp32 ? ", or float32" : "", ", but has ",
          dtype_name(matrix.dtype));
  check_strides(argument.name, matrix, argument.sizes);
}

bool same_elements(const Matrix& a, const Matrix& b, const std::array<int64_t, 3>& sizes) {
  return a.data == b.data && a.dtype == b.dtype && (sizes[0] == 1 || a.batch_stride == b.batch_stride) &&
         (sizes[1] == 1 || a.row_stride == b.row_stride) && (sizes[2] == 1 || a.column_stride == b.column_stride);
}

}  // namespace

void check_size(const char* name, int64_t size, int64_t most) {
  require(size >= 0 && size <= most, name, " must be between 0 and ", most, ", but is ", size);
}

void check_strides(const char* name, const hotgemm_matrix& matrix, const std::array<int64_t, 3>& sizes) {
  require(std::min({matrix.batch_stride, matrix.row_stride, matrix.column_stride}) >= 0, name,
          " must have no negative stride, but has (", matrix.batch_stride, ", ", matrix.row_stride, ", ",
          matrix.column_stride, ")");
  const auto reach = [&](int i, int64_t stride) {
    return static_cast<double>(sizes.at(i) - 1) * static_cast<double>(stride);
  };
  require(reach(0, matrix.batch_stride) + reach(1, matrix.row_stride) + reach(2, matrix.column_stride) < 1e17, name,
          "'s strides reach beyond any memory");
}

const Format& check_quantization(const hotgemm_quantization& quantization, int64_t k) {
  const auto [code, group_size, reordered] = quantization;
  const Format* format = find_format(code);
  require(format != nullptr, "quantization.format must be a hotgemm_format, but is ", code);
  require(format->takes_group_size() || (group_size == 0 && reordered == 0), "format ", code,
          " takes no quantization.group_size and no quantization.reordered");
  require(group_size == 0 || group_size == 32 || group_size == 64 || group_size == 128,
          "quantization.group_size must be 32, 64, 128 or 0, but is ", group_size);
  constexpr int64_t kMaxIntegerK = 1 << 17;
  require(format->x != XType::kInt8 || k <= kMaxIntegerK, "k must be at most ", kMaxIntegerK,
          " for integer sums not to overflow, but is ", k);
  require(!format->is_quantized() || k > 0, "k must be positive for a quantized weight");
  return *format;
}

void check_activation(int activation, const hotgemm_clamp& clamp) {
  require(is_activation(activation), "activation must be a hotgemm_activation, but is ", activation);
  if (activation != HOTGEMM_CLAMPED_SWIGLU) return;
  require(clamp.limit > 0, "clamp.limit must be positive, but is ", clamp.limit);
  require(std::isfinite(clamp.alpha) && std::isfinite(clamp.offset), "clamp.alpha and clamp.offset must be finite");
}

void check_description(const hotgemm_problem& problem, const hotgemm_options& options) {
  const int dtype = problem.x.dtype;
  require(dtype >= HOTGEMM_F16 && dtype <= HOTGEMM_F32, "x.dtype must be a hotgemm_dtype, but is ", dtype);
  check_activation(problem.activation, problem.clamp);
  check_sizes(problem);
  check_quantization(problem.quantization, problem.k);
  const auto arguments = arguments_of(problem);
  for (int i = 0; i < kArguments; ++i) {
    if (arguments.at(i).used) check_matrix(arguments.at(i), dtype, i != kWeight);
  }
  if (problem.quantization.format != HOTGEMM_DENSE) {
    require(dtype != HOTGEMM_F32, "x must be float16 or bfloat16 for a quantized weight, but is float32");
    require(problem.batch <= 1, "batch must be 1 for a quantized weight, but is ", problem.batch);
  }
  require(!is_gated(problem.activation) || problem.n % 2 == 0, "n must be even for a gated activation, but is ",
          problem.n);
  require(problem.residual.data == nullptr || problem.beta == 0, "beta must be 0 with a residual, but is ",
          problem.beta);
  require(problem.norm_gain.data == nullptr || problem.norm_epsilon >= 0, "norm_epsilon must not be negative, but is ",
          problem.norm_epsilon);
  require(options.sm_limit >= 0, "sm_limit must not be negative, but is ", options.sm_limit);
}

void check_memory(const hotgemm_problem& problem, const void* scratch, int64_t scratch_bytes) {
  const auto arguments = arguments_of(problem);
  const Footprint out = arguments[kOut].footprint();
  const Footprint spare = Footprint::of_bytes(scratch, scratch_bytes);
  require(!out.overlaps_itself(), "out's elements overlap each other: its strides are (", problem.out.batch_stride,
          ", ", problem.out.row_stride, ", ", problem.out.column_stride, ")");

  const auto check = [&](const char* name, const void* data, int alignment, const Footprint& used, bool may_be_out) {
    if (used.empty()) return;
    require(data != nullptr, name, ".data is null");
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0, name, ".data must be aligned to ", alignment, " bytes");
    require(may_be_out || !used.overlaps(out), "out must not overlap ", name);
    require(!used.overlaps(spare), "scratch must not overlap ", name);
  };
  for (int i = 0; i < kArguments; ++i) {
    const Argument& argument = arguments.at(i);
    const bool is_out = i == kOut || (i == kResidual && same_elements(argument.matrix, problem.out, argument.sizes));
    if (argument.used) {
      check(argument.name, argument.matrix.data, bytes_of(argument.matrix.dtype), argument.footprint(), is_out);
    }
  }
  if (const hotgemm_quantization& how = problem.quantization; how.format != HOTGEMM_DENSE) {
    const int64_t bytes = packed_layout(*find_format(how.format), problem.n, problem.k, how).bytes;
    check("weight", problem.weight.data, 16, Footprint::of_bytes(problem.weight.data, bytes), false);
  }
}

}  // namespace hotgemm
