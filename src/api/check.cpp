#include "api/check.h"

#include <array>
#include <cmath>

#include "api/arguments.h"
#include "formats/all.h"
#include "kernels/params.h"

namespace hotgemm {
namespace {

std::array<Argument, 7> arguments_of(const hotgemm_problem& p) {
  const std::array<int64_t, 3> out{p.batch, p.m, is_gated(p.activation) ? p.n / 2 : p.n};
  const Format& format = *find_format(p.quantization.format);
  const bool quantized = p.x_scales.data != nullptr;
  const Dtypes wider{quantized ? p.out.dtype : p.x.dtype, HOTGEMM_F32},
      codes{format.is_fp8() ? HOTGEMM_E4M3 : HOTGEMM_I8};
  return {{{"x", p.x, {p.batch, p.m, p.k}, quantized ? codes : kFloats},
           {"out", p.out, out, quantized ? kFloats : wider, Use::kWritten},
           weight_argument("weight", p.weight, p.quantization, {p.batch, p.n, p.k}, p.x.dtype, false),
           {"bias", p.bias, {1, 1, p.n}, wider, Use::kOptional},
           {"residual", p.residual, out, wider, Use::kResidual},
           {"norm_gain", p.norm_gain, {1, 1, p.k}, wider, Use::kOptional},
           {"x_scales",
            p.x_scales,
            {1, p.m, format.has_blocks() ? ceil_div(p.k, kScaleBlock) : 1},
            {HOTGEMM_F32},
            Use::kOptional}}};
}

void check_sizes(const hotgemm_problem& p) {
  check_size("batch", p.batch);
  check_size("m", p.m);
  check_size("n", p.n);
  check_size("k", p.k, p.x.dtype == HOTGEMM_F32 ? kMaxSize / 3 : kMaxSize);
  check_size("batch * m", p.batch * p.m);
  check_size("batch * n", p.weight.batch_stride != 0 ? p.batch * p.n : 0);
}

}  // namespace

void check_size(const char* name, int64_t size, int64_t most) {
  require(size >= 0 && size <= most, name, " must be between 0 and ", most, ", but is ", size);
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

void check_norm(const hotgemm_matrix& gain, float epsilon) {
  require(gain.data == nullptr || epsilon >= 0, "norm_epsilon must not be negative, but is ", epsilon);
}

hotgemm_options read_options(const hotgemm_options* given) {
  const hotgemm_options options = given != nullptr ? read_sized(given, sizeof(size_t), "options") : hotgemm_options{};
  require(options.sm_limit >= 0, "sm_limit must not be negative, but is ", options.sm_limit);
  return options;
}

void check_description(const hotgemm_problem& problem) {
  const int dtype = problem.x.dtype;
  const bool quantized_x = problem.x_scales.data != nullptr;
  require(quantized_x || (dtype != HOTGEMM_I8 && dtype != HOTGEMM_E4M3), "an x of 8 bits needs x_scales");
  require(quantized_x || (dtype >= HOTGEMM_F16 && dtype <= HOTGEMM_F32), "x.dtype must be a hotgemm_dtype, but is ",
          dtype);
  check_activation(problem.activation, problem.clamp);
  check_sizes(problem);
  const Format& format = check_quantization(problem.quantization, problem.k);
  require(!quantized_x || format.quantizes_x(), "x_scales needs a weight in int8, ternary, fp8 or fp8_block");
  require(!quantized_x || problem.norm_gain.data == nullptr, "an x with x_scales cannot be normed");
  check_layouts(arguments_of(problem));
  if (problem.quantization.format != HOTGEMM_DENSE) {
    require(dtype != HOTGEMM_F32, "x must be float16 or bfloat16 for a quantized weight, but is float32");
    require(problem.batch <= 1, "batch must be 1 for a quantized weight, but is ", problem.batch);
  }
  require(!is_gated(problem.activation) || problem.n % 2 == 0, "n must be even for a gated activation, but is ",
          problem.n);
  require(problem.residual.data == nullptr || problem.beta == 0, "beta must be 0 with a residual, but is ",
          problem.beta);
  check_norm(problem.norm_gain, problem.norm_epsilon);
}

void check_memory(const hotgemm_problem& problem, const void* scratch, size_t scratch_bytes, int64_t needed) {
  check_memory(arguments_of(problem), scratch, scratch_bytes, needed);
}

}  // namespace hotgemm
