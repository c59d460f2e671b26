// A product to test, without its data, and ways to draw one at random.
#pragma once

#include <initializer_list>
#include <ostream>
#include <random>

#include "matrix.h"

namespace hotgemm::test {

inline int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// A bias or a gain.
struct Vector {
  hotgemm_dtype dtype;
  Layout layout{};
};

struct Case {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  hotgemm_dtype dtype = HOTGEMM_F16, out_dtype = dtype;
  float alpha = 1, beta = 0;
  hotgemm_activation activation = HOTGEMM_IDENTITY;
  hotgemm_clamp clamp{1.5F, 1.702F, 1};
  Layout x{}, weight{}, out{};
  std::optional<Vector> bias{}, norm_gain{};
  std::optional<Layout> residual{};
  bool residual_is_out = false;
  hotgemm_quantization quantization{};
  std::optional<Layout> x_scales{};  // if x is given as codes

  int sm_limit = 0;
  bool portable = false, constant_weight = false, allow_tf32 = false, batch_invariant = false;
  Card card{};
  uint64_t seed = 0;  // of the operands and of the twin's scheduler

  [[nodiscard]] bool is_quantized() const { return quantization.format != HOTGEMM_DENSE; }
  [[nodiscard]] bool quantizes_x() const {
    return quantization.format >= HOTGEMM_TERNARY && quantization.format <= HOTGEMM_FP8_BLOCK;
  }
  [[nodiscard]] bool has_zero_points() const {
    return quantization.format == HOTGEMM_INT4 || quantization.format == HOTGEMM_INT8_WEIGHT_ONLY;
  }
  [[nodiscard]] bool is_gated() const { return activation >= HOTGEMM_SWIGLU && activation != HOTGEMM_RELU2; }
  [[nodiscard]] int64_t out_columns() const { return is_gated() ? n / 2 : n; }
};

std::ostream& operator<<(std::ostream& out, const Case& c);

// The standard's distributions differ between libraries, and a seed must mean the same case everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(std::mt19937_64(seed)()) {}

  uint32_t bits() { return engine_(); }
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }
  bool one_in(int n) { return bits() % n == 0; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }
  // Up to `most`, of any magnitude, and often at or next to a tile's edge.
  int size(int most);

 private:
  std::minstd_rand engine_;
};

// Each of these draws one aspect of a case. The epilogue and the weight's format come after the sizes and dtypes.
void draw_dtypes(Random& random, Case& c);
void draw_aligned_layouts(Random& random, Case& c);
void draw_any_layouts(Random& random, Case& c);
void draw_linear_epilogue(Random& random, Case& c);
void draw_fused_epilogue(Random& random, Case& c);
void draw_weight_format(Random& random, Case& c);
void draw_options(Random& random, Case& c);
void draw_other_card(Random& random, Case& c);

}  // namespace hotgemm::test
