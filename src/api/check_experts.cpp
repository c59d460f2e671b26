// check.h for layers of experts, grouped products and routing.
#include "api/arguments.h"
#include "api/check.h"
#include "kernels/params.h"

namespace hotgemm {
namespace {

constexpr int64_t kMaxWidth = 1 << 28;  // of x or an expert, so that a row's bytes fit an int

void check_count(const char* name, int64_t count, int64_t most) {
  require(count >= 1 && count <= most, name, " must be between 1 and ", most, ", but is ", count);
}

// A later version may give the field a meaning, which this one must not ignore in silence.
void check_reserved(int32_t reserved) { require(reserved == 0, "reserved must be 0, but is ", reserved); }

std::array<Argument, 10> arguments_of(const hotgemm_experts_problem& p) {
  const int64_t rows = p.intermediate * (is_gated(p.activation) ? 2 : 1);
  const std::array<int64_t, 3> tokens{1, p.tokens, p.hidden}, slots{1, p.tokens, p.top_k};
  const Dtypes wider{p.x.dtype, HOTGEMM_F32};
  return {{{"x", p.x, tokens, kHalves},
           {"ids", p.ids, slots, kIndices},
           {"weights", p.weights, slots, wider},
           {"out", p.out, tokens, wider, Use::kWritten},
           weight_argument("gate_up", p.gate_up, p.gate_up_quantization, {p.experts, rows, p.hidden}, p.x.dtype, true),
           weight_argument("down", p.down, p.down_quantization, {p.experts, p.hidden, p.intermediate}, p.x.dtype, true),
           {"gate_up_bias", p.gate_up_bias, {1, p.experts, rows}, wider, Use::kOptional},
           {"down_bias", p.down_bias, {1, p.experts, p.hidden}, wider, Use::kOptional},
           {"residual", p.residual, tokens, wider, Use::kResidual},
           {"norm_gain", p.norm_gain, {1, 1, p.hidden}, wider, Use::kOptional}}};
}

std::array<Argument, 5> arguments_of(const hotgemm_grouped_problem& p) {
  const Dtypes wider{p.x.dtype, HOTGEMM_F32};
  return {{{"x", p.x, {1, p.m, p.k}, kHalves},
           weight_argument("weight", p.weight, p.quantization, {p.groups, p.n, p.k}, p.x.dtype, true),
           {"offsets", p.offsets, {1, 1, p.groups}, kIndices},
           {"bias", p.bias, {1, p.groups, p.n}, wider, Use::kOptional},
           {"out", p.out, {1, p.m, is_gated(p.activation) ? p.n / 2 : p.n}, wider, Use::kWritten}}};
}

std::array<Argument, 4> arguments_of(const hotgemm_route_problem& p) {
  return {{{"logits", p.logits, {1, p.tokens, p.experts}, kFloats},
           {"bias", p.bias, {1, 1, p.experts}, kFloats, Use::kOptional},
           {"ids", p.ids, {1, p.tokens, p.top_k}, {HOTGEMM_I32}, Use::kWritten},
           {"weights", p.weights, {1, p.tokens, p.top_k}, {HOTGEMM_F32}, Use::kWritten}}};
}

}  // namespace

void check_description(const hotgemm_experts_problem& layer) {
  check_size("tokens", layer.tokens);
  check_count("top_k", layer.top_k, HOTGEMM_MAX_TOP_K);
  check_count("experts", layer.experts, HOTGEMM_MAX_EXPERTS);
  check_size("tokens * top_k", layer.tokens * layer.top_k);
  check_size("hidden", layer.hidden, kMaxWidth);
  check_count("intermediate", layer.intermediate, kMaxWidth);
  check_size("hidden * intermediate", layer.hidden * layer.intermediate, int64_t{1} << 40);
  check_activation(layer.activation, layer.clamp);
  require(layer.interleaved == 0 || is_gated(layer.activation), "interleaved needs a gated activation");
  check_norm(layer.norm_gain, layer.norm_epsilon);
  check_quantization(layer.gate_up_quantization, layer.hidden);
  check_quantization(layer.down_quantization, layer.intermediate);
  check_layouts(arguments_of(layer));
}

void check_description(const hotgemm_grouped_problem& problem) {
  check_reserved(problem.reserved);
  check_count("groups", problem.groups, HOTGEMM_MAX_EXPERTS);
  check_size("m", problem.m);
  check_size("n", problem.n, kMaxWidth);
  check_size("k", problem.k, kMaxWidth);
  check_size("n * k", problem.n * problem.k, int64_t{1} << 40);
  check_activation(problem.activation, problem.clamp);
  require(!is_gated(problem.activation) || problem.n % 2 == 0, "n must be even for a gated activation, but is ",
          problem.n);
  check_quantization(problem.quantization, problem.k);
  check_layouts(arguments_of(problem));
}

void check_description(const hotgemm_route_problem& problem) {
  check_reserved(problem.reserved);
  check_size("tokens", problem.tokens);
  check_count("experts", problem.experts, HOTGEMM_MAX_EXPERTS);
  check_count("top_k", problem.top_k, std::min<int64_t>(problem.experts, HOTGEMM_MAX_TOP_K));
  require(problem.score == HOTGEMM_SOFTMAX || problem.score == HOTGEMM_SIGMOID,
          "score must be a hotgemm_score, but is ", problem.score);
  check_size("groups", problem.groups, kWarpThreads);
  if (problem.groups != 0) {
    require(problem.experts % problem.groups == 0, problem.experts, " experts do not make ", problem.groups,
            " equal groups");
    check_count("kept_groups", problem.kept_groups, problem.groups);
    const int64_t kept = problem.experts / problem.groups * problem.kept_groups;
    require(problem.top_k <= kept, "top_k is ", problem.top_k, ", but the kept groups have only ", kept, " experts");
  }
  check_layouts(arguments_of(problem));
}

void check_memory(const hotgemm_experts_problem& layer, const void* scratch, size_t scratch_bytes, int64_t needed) {
  check_memory(arguments_of(layer), scratch, scratch_bytes, needed);
}

void check_memory(const hotgemm_grouped_problem& problem, const void* scratch, size_t scratch_bytes, int64_t needed) {
  check_memory(arguments_of(problem), scratch, scratch_bytes, needed);
}

void check_memory(const hotgemm_route_problem& problem) { check_memory(arguments_of(problem), nullptr, 0, 0); }

}  // namespace hotgemm
