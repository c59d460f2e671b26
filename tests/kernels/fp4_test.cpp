// Every FP4 code under every scale, by each way of dequantizing.
#include <cmath>
#include <set>

#include "product.h"
#include "quantized.h"

namespace hotgemm::test {
namespace {

constexpr int kColumns = 64;

// x is the identity, so that each result is one weight. Each run of 16 columns has all codes.
Values every_code(const Case& c, std::vector<uint8_t> block_scales, float (*value_of)(int)) {
  Values values;
  const int64_t block = c.n * kColumns / std::ssize(block_scales);
  for (int i = 0; i < kColumns * kColumns; ++i) values.x.push_back(i / kColumns == i % kColumns ? 1 : 0);
  for (int i = 0; i < c.n * kColumns; ++i) {
    const int code = (i + i / kColumns) % 16;
    values.weight.push_back(e2m1_value(code) * value_of(block_scales[i / block]));
    if (i % 2 == 0) values.plain_weight.codes.push_back(code | (code + 1) % 16 << 4);
  }
  values.out.assign(c.m * c.n, NAN);
  values.plain_weight.block_scales = std::move(block_scales);
  return values;
}

void expect_exact(const Case& c, const Values& values) {
  Product product(c, values);
  std::set<std::string> seen;
  for (const Plan& plan : plans_of(c)) {
    const std::string way = plan.family + (plan.tile[1] <= 24 ? ", narrow" : "");
    if (!seen.insert(way).second) continue;
    EXPECT_TRUE(product.is_right(plan.text));
  }
}

class Fp4 : public DeviceTest, public testing::WithParamInterface<hotgemm_dtype> {
 protected:
  [[nodiscard]] static Case case_of(int format, int64_t rows) {
    return {.m = kColumns,
            .n = rows,
            .k = kColumns,
            .dtype = GetParam(),
            .out_dtype = HOTGEMM_F32,
            .quantization = {format, 0, 0}};
  }
};

// A row's second block lies up to 2^24 below its first. Larger scales than these overflow fp32.
TEST_P(Fp4, EveryMxfp4Scale) {
  const Case c = case_of(HOTGEMM_MXFP4, 253);
  std::vector<uint8_t> scales(2 * c.n);
  for (int row = 0; row < c.n; ++row) {
    scales[2 * row] = row;
    scales[2 * row + 1] = row - row % 25;
  }
  const Values values = every_code(c, scales, [](int byte) { return std::ldexp(1.0F, byte - 127); });
  expect_exact(c, values);
  EXPECT_EQ(unpack(c, pack(c, values.plain_weight), values.plain_weight), values.plain_weight);
}

TEST_P(Fp4, EveryNvfp4Scale) {
  const Case c = case_of(HOTGEMM_NVFP4, 64);
  std::vector<uint8_t> scales(256);
  for (int byte = 0; byte < 256; ++byte) scales[byte] = byte % 128 == 127 ? 0 : byte;  // those two are NaN
  Values values = every_code(c, scales, e4m3_value);
  values.plain_weight.scales.assign(c.n, 1);
  expect_exact(c, values);
}

TEST_P(Fp4, ANanScaleSpoilsItsRowAlone) {
  for (const int format : {HOTGEMM_MXFP4, HOTGEMM_NVFP4}) {
    const Case c = case_of(format, 8);
    Values values = draw_values(c);
    values.plain_weight.block_scales[1] = 0xFF;
    values.weight[0] = NAN;
    expect_exact(c, values);
  }
}

INSTANTIATE_TEST_SUITE_P(X, Fp4, testing::Values(HOTGEMM_F16, HOTGEMM_BF16));

}  // namespace
}  // namespace hotgemm::test
