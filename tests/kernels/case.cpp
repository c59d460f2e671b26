#include "case.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace hotgemm::test {
namespace {

const char* name_of(hotgemm_dtype dtype) { return std::array{"f16", "bf16", "f32"}[dtype - HOTGEMM_F16]; }

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  out << (layout.transposed ? "columns" : "rows") << " padded to " << layout.pitch_unit;
  if (layout.gap != 0) out << ", gap " << layout.gap;
  if (layout.offset != 0) out << ", offset " << layout.offset;
  if (layout.step != 1) out << ", step " << layout.step;
  return out << (layout.one_matrix ? ", batch stride 0" : "") << (layout.one_row ? ", row stride 0" : "");
}

Layout aligned_layout(Random& random) {
  return {.transposed = random.one_in(4), .offset = 8 * random.between(0, 3), .gap = random.between(0, 2)};
}

Layout any_layout(Random& random) {
  if (random.one_in(3)) return aligned_layout(random);
  return {.transposed = random.one_in(3),
          .offset = random.among({0, 0, 1, 2, 4}),
          .step = random.among({1, 1, 1, 2, 3}),
          .pitch_unit = random.among({1, 1, 2, 4, 8}),
          .gap = random.between(0, 2)};
}

Vector any_vector(Random& random, const Case& c) {
  return {random.among({c.dtype, HOTGEMM_F32}), random.one_in(3) ? any_layout(random) : Layout{}};
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Case& c) {
  out << "batch " << c.batch << ", m " << c.m << ", n " << c.n << ", k " << c.k << ", " << name_of(c.dtype) << " to "
      << name_of(c.out_dtype) << ", alpha " << c.alpha << ", beta " << c.beta << ", activation " << c.activation;
  out << "\n  x: " << c.x << "\n  weight: " << c.weight << "\n  out: " << c.out;
  if (const auto [format, group_size, reordered] = c.quantization; c.is_quantized()) {
    out << "\n  quantization: format " << format << ", group_size " << group_size << ", reordered " << reordered;
  }
  if (c.x_scales) out << "\n  x_scales: " << *c.x_scales;
  if (c.bias) out << "\n  bias: " << name_of(c.bias->dtype) << ", " << c.bias->layout;
  if (c.norm_gain) out << "\n  norm_gain: " << name_of(c.norm_gain->dtype) << ", " << c.norm_gain->layout;
  if (c.residual) out << "\n  residual: " << *c.residual;
  if (c.residual_is_out) out << "\n  residual: out";
  out << "\n  options: sm_limit " << c.sm_limit << (c.portable ? ", portable" : "")
      << (c.constant_weight ? ", constant_weight" : "") << (c.allow_tf32 ? ", allow_tf32" : "")
      << (c.batch_invariant ? ", batch_invariant" : "");
  return out << "\n  twin: sm_" << c.card.capability << ", " << c.card.sms << " SMs, seed " << c.seed;
}

int Random::size(int most) {
  const int magnitude = std::min(most, 4 << between(0, static_cast<int>(std::bit_width(most / 2U))));
  const int any = between(1, magnitude);
  if (one_in(2)) return any;
  const int tile = among({8, 16, 64, 128});
  const int edge = (any + tile - 1) / tile * tile;
  return std::min(most, edge + among({-1, 0, 0, 1}));
}

void draw_dtypes(Random& random, Case& c) {
  c.dtype = random.among({HOTGEMM_F16, HOTGEMM_BF16, HOTGEMM_F32});
  c.out_dtype = random.among({c.dtype, c.dtype, HOTGEMM_F32});
  c.allow_tf32 = random.one_in(2);
}

void draw_aligned_layouts(Random& random, Case& c) {
  for (Layout* layout : {&c.x, &c.weight, &c.out}) *layout = aligned_layout(random);
  c.weight.one_matrix = random.one_in(3);
}

void draw_any_layouts(Random& random, Case& c) {
  for (Layout* layout : {&c.x, &c.weight, &c.out}) *layout = any_layout(random);
  for (Layout* input : {&c.x, &c.weight}) {
    input->one_matrix = random.one_in(4);
    input->one_row = random.one_in(12);
  }
}

void draw_linear_epilogue(Random& random, Case& c) {
  c.alpha = random.among({1.0F, 1.0F, -2.0F, 0.5F});
  if (random.one_in(2)) c.bias = any_vector(random, c);
  switch (random.between(0, 4)) {
    case 0:
      c.beta = random.among({1.0F, -0.5F, 3.0F});
      break;
    case 1:
      c.residual = random.one_in(2) ? any_layout(random) : Layout{};
      break;
    case 2:
      c.residual_is_out = true;
      break;
    default:
      break;
  }
}

void draw_fused_epilogue(Random& random, Case& c) {
  draw_linear_epilogue(random, c);
  c.activation = static_cast<hotgemm_activation>(random.between(HOTGEMM_IDENTITY, HOTGEMM_CLAMPED_SWIGLU));
  if (c.is_gated()) c.n += c.n % 2;
  if (random.one_in(2)) c.norm_gain = any_vector(random, c);
  // A power of two that brings the sums to where activations bend.
  c.alpha = std::exp2(-std::ceil(std::log2(static_cast<float>(c.k + 1)) / 2));
}

void draw_weight_format(Random& random, Case& c) {
  if (c.dtype == HOTGEMM_F32 || c.batch != 1 || random.one_in(3)) return;
  c.quantization.format = random.one_in(8) ? HOTGEMM_INT4 : random.between(HOTGEMM_INT4, HOTGEMM_INT8_WEIGHT_ONLY);
  if (!c.has_zero_points()) return;
  c.quantization.group_size = random.among({0, 32, 64, 128});
  c.quantization.reordered = random.one_in(4);
}

void draw_options(Random& random, Case& c) {
  c.card.sms = random.among({132, 132, 114, 16, 7, 2});
  c.sm_limit = random.among({0, 0, 0, 1, 4, 9, 100});
  c.constant_weight = random.one_in(2);
  c.batch_invariant = random.one_in(8);
}

void draw_other_card(Random& random, Case& c) {
  c.card = random.among<Card>({{80, 108, 163 << 10}, {89, 128, 99 << 10}, {100, 148, 227 << 10}, {120, 170, 99 << 10}});
  if (random.one_in(3)) c.card.sms = 10;
}

}  // namespace hotgemm::test
