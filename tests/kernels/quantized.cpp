#include "quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>

namespace hotgemm::test {
namespace {

constexpr int64_t kScaleBlock = 128;

struct Code {
  float value;
  int bits;
};

Code draw_code(int format, Random& random) {
  const auto integer = [&](int least, int most) {
    const int value = random.between(least, most);
    return Code{static_cast<float>(value), value};
  };
  switch (format) {
    case HOTGEMM_INT4:
      return integer(0, 15);
    case HOTGEMM_INT8_WEIGHT_ONLY:
      return integer(0, 255);
    case HOTGEMM_INT8:
      return integer(-31, 31);
    case HOTGEMM_TERNARY:
      return integer(-1, 1);
    case HOTGEMM_MXFP4:
    case HOTGEMM_NVFP4: {
      const int bits = random.between(0, 15);
      return {e2m1_value(bits), bits};
    }
    default: {
      const auto value = static_cast<float>(random.between(-3, 3));
      return {value, e4m3_bits(value)};
    }
  }
}

int bits_of(int format) {
  if (format == HOTGEMM_INT4 || format == HOTGEMM_MXFP4 || format == HOTGEMM_NVFP4) return 4;
  return format == HOTGEMM_TERNARY ? 2 : 8;
}

// Appends a row's block scales to the plain form, and returns the factor for each of its columns.
std::vector<float> draw_block_scales(const Case& c, Random& random, PlainWeight& plain) {
  const int format = c.quantization.format;
  std::vector<float> factors;
  while (std::ssize(factors) < c.k) {
    if (format == HOTGEMM_MXFP4) {
      const int exponent = random.between(-4, -1);
      plain.block_scales.push_back(127 + exponent);
      factors.insert(factors.end(), 32, std::ldexp(1.0F, exponent));
    } else if (format == HOTGEMM_NVFP4) {
      const float scale = static_cast<float>(random.between(0, 5)) / 2;
      plain.block_scales.push_back(e4m3_bits(scale));
      factors.insert(factors.end(), 16, scale);
    } else {
      factors.assign(c.k, 1);
    }
  }
  return factors;
}

std::vector<int32_t> draw_order(int64_t k, Random& random) {
  std::vector<int32_t> order(k);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < k; ++i) std::swap(order[i], order[random.between(0, i)]);
  return order;
}

void draw_weight(const Case& c, Random& random, Values& values) {
  const auto [format, group_size, reordered] = c.quantization;
  const int bits = bits_of(format);
  const int64_t row_bytes = ceil_div(c.k * bits, 8);
  const int64_t group_rows = format == HOTGEMM_FP8_BLOCK ? kScaleBlock : 1;
  const int64_t group_columns = format == HOTGEMM_FP8_BLOCK ? kScaleBlock : group_size != 0 ? group_size : c.k;
  const int64_t groups_across = ceil_div(c.k, group_columns);

  PlainWeight& plain = values.plain_weight;
  if (reordered != 0) plain.order = draw_order(c.k, random);
  for (int64_t i = 0; i < ceil_div(c.n, group_rows) * groups_across && format != HOTGEMM_MXFP4; ++i) {
    const float unit = format == HOTGEMM_INT8 || format == HOTGEMM_INT8_WEIGHT_ONLY ? 0.125F : 1.0F;
    plain.scales.push_back(std::ldexp(unit, random.between(-4, -2)));
    if (c.has_zero_points()) plain.zero_points.push_back(random.between(0, bits == 4 ? 16 : 255));
  }
  plain.codes.resize(c.n * row_bytes);
  for (int64_t row = 0; row < c.n; ++row) {
    const std::vector<float> factors = draw_block_scales(c, random, plain);
    for (int64_t k = 0; k < c.k; ++k) {
      const Code code = draw_code(format, random);
      const int64_t group = row / group_rows * groups_across + k / group_columns;
      const float steps = code.value - static_cast<float>(c.has_zero_points() ? plain.zero_points[group] : 0);
      const float scale = plain.scales.empty() ? 1 : plain.scales[group];
      plain.codes[row * row_bytes + k * bits / 8] |= (code.bits & ((1 << bits) - 1)) << k * bits % 8;
      values.weight[row * c.k + (reordered != 0 ? plain.order[k] : k)] = scale * factors[k] * steps;
    }
  }
}

void make_x_exact(const Case& c, Random& random, Values& values) {
  const int format = c.quantization.format;
  const float largest_code = format == HOTGEMM_TERNARY || format == HOTGEMM_INT8 ? 127 : 448;
  const int64_t group = format == HOTGEMM_FP8_BLOCK ? kScaleBlock : c.k;
  values.x_codes = values.x;
  values.x_scales.resize(c.m * ceil_div(c.k, group));
  for (int64_t first = 0; first < c.k; first += group) {
    const int64_t end = std::min(first + group, c.k);
    const int64_t peak = random.between(static_cast<int>(first), static_cast<int>(end) - 1);
    if (c.norm_gain) values.norm_gain[peak] = 1;
    for (int64_t row = 0; row < c.m; ++row) {
      values.x_codes[row * c.k + peak] = random.among({largest_code, -largest_code});
      const float scale = std::ldexp(1.0F, random.between(-5, -3));
      values.x_scales[row * ceil_div(c.k, group) + first / group] = scale;
      for (int64_t k = first; k < end; ++k) values.x[row * c.k + k] = values.x_codes[row * c.k + k] * scale;
    }
  }
}

void check(const Case& c, hotgemm_status status) {
  const auto complaint = status != HOTGEMM_OK ? hotgemm_last_error() : backend::finish();
  if (complaint) throw std::runtime_error((std::ostringstream() << *complaint << "\nproblem: " << c).str());
}

// A plain weight's arrays on the device. As outputs they start as guard bytes.
class Arrays {
 public:
  Arrays(const Case& c, const PlainWeight& weight, Access access) : access_(access) {
    view.codes = place(weight.codes);
    view.scales = place(weight.scales);
    view.zero_points = place(weight.zero_points);
    view.order = place(weight.order);
    view.block_scales = place(weight.block_scales);
    view.n = c.n;
    view.k = c.k;
    view.quantization = c.quantization;
  }

  [[nodiscard]] PlainWeight download() const {
    return {fetch<uint8_t>(0), fetch<float>(1), fetch<uint8_t>(2), fetch<int32_t>(3), fetch<uint8_t>(4)};
  }

  hotgemm_plain_weight view = HOTGEMM_PLAIN_WEIGHT_INIT;

 private:
  template <class T>
  T* place(const std::vector<T>& array) {
    Buffer& buffer = buffers_.emplace_back(array.size() * sizeof(T));
    if (access_ != Access::kOutput) std::ranges::copy(std::as_bytes(std::span(array)), buffer.host());
    buffer.upload(access_);
    return array.empty() ? nullptr : reinterpret_cast<T*>(buffer.device());
  }

  template <class T>
  [[nodiscard]] std::vector<T> fetch(int index) const {
    const auto bytes = buffers_[index].download();
    if (!bytes) throw std::runtime_error("hotgemm_unpack wrote outside an array");
    std::vector<T> array(bytes->size() / sizeof(T));
    std::ranges::copy(*bytes, std::as_writable_bytes(std::span(array)).begin());
    return array;
  }

  Access access_;
  std::vector<Buffer> buffers_;
};

}  // namespace

float e2m1_value(int bits) {
  return std::array{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F}[bits & 7] * (bits < 8 ? 1 : -1);
}

void draw_quantized(const Case& c, Random& random, Values& values) {
  draw_weight(c, random, values);
  if (c.quantizes_x()) make_x_exact(c, random, values);
}

Buffer pack(const Case& c, const PlainWeight& weight, int64_t experts) {
  backend::begin(c.card, c.seed);
  Arrays arrays(c, weight, Access::kInput);
  arrays.view.experts = experts;
  size_t bytes = 0;
  check(c, hotgemm_packed_bytes(&arrays.view, &bytes));
  Buffer packed(bytes);
  packed.upload(Access::kOutput);
  check(c, hotgemm_pack(&arrays.view, packed.device(), nullptr));
  const auto contents = packed.download();
  if (!contents) throw std::runtime_error("hotgemm_pack wrote outside the packed weight");
  std::ranges::copy(*contents, packed.host());
  return packed;
}

PlainWeight unpack(const Case& c, const Buffer& packed, const PlainWeight& like) {
  backend::begin(c.card, c.seed);
  packed.upload(Access::kInput);
  const Arrays arrays(c, like, Access::kOutput);
  check(c, hotgemm_unpack(packed.device(), &arrays.view, nullptr));
  return arrays.download();
}

}  // namespace hotgemm::test
