// Quantizing and packing: which bytes they touch, and what they refuse. The Python tests check the rounding.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>

#include "case.h"

namespace hotgemm::test {
namespace {

using testing::HasSubstr;
using Plain = hotgemm_plain_weight;

constexpr int64_t kRows = 3, kColumns = 139;

struct Kind {
  const char* name;
  hotgemm_quantization how;
  int bits, scales, block_scales = 0;
};

void PrintTo(const Kind& kind, std::ostream* out) { *out << kind.name; }

constexpr Kind kKinds[] = {{"Int4", {HOTGEMM_INT4, 32, 0}, 4, 15},
                           {"Int4Rows", {HOTGEMM_INT4, 0, 0}, 4, 3},
                           {"Ternary", {HOTGEMM_TERNARY, 0, 0}, 2, 3},
                           {"Int8", {HOTGEMM_INT8, 0, 0}, 8, 3},
                           {"Fp8", {HOTGEMM_FP8, 0, 0}, 8, 3},
                           {"Fp8Block", {HOTGEMM_FP8_BLOCK, 0, 0}, 8, 2},
                           {"Mxfp4", {HOTGEMM_MXFP4, 0, 0}, 4, 0, 15},
                           {"Nvfp4", {HOTGEMM_NVFP4, 0, 0}, 4, 3, 27},
                           {"Int8WeightOnly", {HOTGEMM_INT8_WEIGHT_ONLY, 64, 0}, 8, 9}};

void fill(Buffer& buffer, int byte) {
  std::memset(buffer.host(), byte, buffer.size());
  buffer.upload(Access::kOutput);
}

std::vector<std::byte> contents(const Buffer& buffer) {
  const auto bytes = buffer.download();
  if (!bytes) throw std::runtime_error("a kernel wrote outside its buffer");
  return *bytes;
}

// A matrix at odd strides, with room for its plain form and its packed form.
struct Weight {
  Weight(const Kind& kind, int byte)
      : codes(kRows * ((kColumns * kind.bits + 7) / 8)),
        scales(kind.scales * sizeof(float)),
        zero_points(kind.scales),
        block_scales(kind.block_scales),
        order(kColumns * sizeof(int32_t)) {
    backend::begin({}, 0);
    matrix.upload(Access::kInput);
    for (Buffer* buffer : {&codes, &scales, &zero_points, &block_scales, &order, &packed}) fill(*buffer, byte);
    plain = {
        sizeof(Plain),
        kRows,
        kColumns,
        kind.how,
        reinterpret_cast<uint8_t*>(codes.device()),
        kind.scales != 0 ? reinterpret_cast<float*>(scales.device()) : nullptr,
        Case{.quantization = kind.how}.has_zero_points() ? reinterpret_cast<uint8_t*>(zero_points.device()) : nullptr,
        nullptr,
        kind.block_scales != 0 ? reinterpret_cast<uint8_t*>(block_scales.device()) : nullptr};
  }

  static std::vector<float> values() {
    std::vector<float> all(kRows * kColumns);
    std::ranges::generate(all, [i = 0]() mutable { return static_cast<float>(i++ * 37 % 101 - 50); });
    return all;
  }

  Matrix matrix{{1, kRows, kColumns}, HOTGEMM_BF16, {.transposed = true, .offset = 1, .step = 2}, values()};
  Buffer codes, scales, zero_points, block_scales, order, packed{4096};
  Plain plain{};
};

class Weights : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override {
    if (const auto why = backend::unavailable()) GTEST_SKIP() << *why;
  }
};

TEST_P(Weights, EveryByteIsWrittenAndNoOther) {
  const auto packed_over = [](int byte) {
    const Weight w(GetParam(), byte);
    size_t bytes = 0;
    EXPECT_EQ(hotgemm_packed_bytes(&w.plain, &bytes), HOTGEMM_OK) << hotgemm_last_error();
    Buffer packed(bytes);
    fill(packed, byte);
    EXPECT_EQ(hotgemm_quantize(&w.matrix.view(), &w.plain, nullptr), HOTGEMM_OK) << hotgemm_last_error();
    EXPECT_EQ(hotgemm_pack(&w.plain, packed.device(), nullptr), HOTGEMM_OK) << hotgemm_last_error();
    EXPECT_EQ(backend::finish(), std::nullopt);
    EXPECT_EQ(w.zero_points.is_unchanged(), w.plain.zero_points == nullptr);
    return std::vector{contents(w.codes), contents(w.scales), contents(w.block_scales), contents(packed)};
  };
  EXPECT_EQ(packed_over(0x00), packed_over(0xFF));
}

INSTANTIATE_TEST_SUITE_P(Format, Weights, testing::ValuesIn(kKinds), testing::PrintToStringParamName());

TEST_F(Weights, NoZeroPointsMeanEightAndAWrongOrderStaysWithinK) {
  Weight w(kKinds[0], 0xFF);
  w.plain.quantization.reordered = 1;
  w.plain.order = reinterpret_cast<int32_t*>(w.order.device());
  Plain symmetric = w.plain;
  symmetric.zero_points = nullptr;
  ASSERT_EQ(hotgemm_pack(&symmetric, w.packed.device(), nullptr), HOTGEMM_OK) << hotgemm_last_error();
  ASSERT_EQ(hotgemm_unpack(w.packed.device(), &w.plain, nullptr), HOTGEMM_OK) << hotgemm_last_error();
  ASSERT_EQ(backend::finish(), std::nullopt);
  EXPECT_THAT(contents(w.zero_points), testing::Each(std::byte{8}));
  std::vector<int32_t> order(kColumns);
  std::memcpy(order.data(), contents(w.order).data(), w.order.size());
  EXPECT_THAT(order, testing::Each(kColumns - 1));
}

TEST_F(Weights, AWrongPlainFormIsRefusedByEveryFunction) {
  const std::pair<const char*, void (*)(Plain&)> mistakes[] = {
      {"size", [](Plain& p) { p.size = 8; }},
      {"n must be", [](Plain& p) { p.n = -1; }},
      {"k must be", [](Plain& p) { p.k = 0; }},
      {"HOTGEMM_DENSE", [](Plain& p) { p.quantization = {}; }},
      {"group_size", [](Plain& p) { p.quantization.group_size = 48; }},
      {"codes is null", [](Plain& p) { p.codes = nullptr; }},
      {"scales must be aligned", [](Plain& p) { p.scales = reinterpret_cast<float*>(p.zero_points + 1); }},
      {"zero_points must not overlap codes", [](Plain& p) { p.zero_points = p.codes + 1; }},
      {"has no zero_points", [](Plain& p) { p.quantization = {HOTGEMM_INT8, 0, 0}; }},
      {"has no block_scales", [](Plain& p) { p.block_scales = p.zero_points; }},
      {"order must be null", [](Plain& p) { p.order = reinterpret_cast<int32_t*>(p.scales); }},
      {"order", [](Plain& p) { p.quantization.reordered = 1; }},
  };
  const Weight w(kKinds[0], 0xFF);
  const auto expect_refusal = [](hotgemm_status status, const char* cause) {
    EXPECT_EQ(status, HOTGEMM_INVALID_ARGUMENT) << cause;
    EXPECT_THAT(hotgemm_last_error(), HasSubstr(cause));
  };
  for (const auto& [cause, make] : mistakes) {
    Plain wrong = w.plain;
    make(wrong);
    expect_refusal(hotgemm_quantize(&w.matrix.view(), &wrong, nullptr), cause);
    expect_refusal(hotgemm_pack(&wrong, w.packed.device(), nullptr), cause);
    expect_refusal(hotgemm_unpack(w.packed.device(), &wrong, nullptr), cause);
  }
  hotgemm_matrix backwards = w.matrix.view();
  backwards.row_stride = -1;
  expect_refusal(hotgemm_quantize(&backwards, &w.plain, nullptr), "negative stride");
  expect_refusal(hotgemm_quantize(nullptr, &w.plain, nullptr), "matrix is null");
  expect_refusal(hotgemm_pack(nullptr, w.packed.device(), nullptr), "plain_weight is null");
  expect_refusal(hotgemm_pack(&w.plain, w.packed.device() + 8, nullptr), "packed must be aligned to 16");
  expect_refusal(hotgemm_packed_bytes(&w.plain, nullptr), "bytes is null");
  EXPECT_TRUE(w.codes.is_unchanged() && w.scales.is_unchanged() && w.packed.is_unchanged());
}

}  // namespace
}  // namespace hotgemm::test
