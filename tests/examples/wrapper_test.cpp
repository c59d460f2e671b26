// The parts of the C++ wrapper that the example does not reach, on the twin.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <gmock/gmock.h>

#include <hotgemm/hotgemm.hpp>
#include <vector>

namespace {

using testing::AllOf;
using testing::Field;
using testing::HasSubstr;
using testing::Property;
using testing::Throws;

TEST(Wrapper, TakesTheDtypeFromThePointer) {
  EXPECT_EQ(hotgemm::matrix(static_cast<__half*>(nullptr), 1).dtype, HOTGEMM_F16);
  EXPECT_EQ(hotgemm::matrix(static_cast<const __nv_bfloat16*>(nullptr), 1).dtype, HOTGEMM_BF16);
}

TEST(Wrapper, ThrowsTheStatusAndTheMessage) {
  EXPECT_THAT([] { return hotgemm::scratch_bytes(hotgemm::Problem(8, 8, 8)); },
              Throws<hotgemm::Error>(AllOf(Field(&hotgemm::Error::status, HOTGEMM_INVALID_ARGUMENT),
                                           Property(&hotgemm::Error::what, HasSubstr("x.dtype")))));
}

TEST(Wrapper, MultipliesGroups) {
  const std::vector<__half> x{1.0F, 2.0F, 3.0F, 4.0F}, weight{10.0F, 100.0F};
  const std::vector<int64_t> offsets{1, 3};
  std::vector<float> out(4, -1);
  hotgemm::GroupedProblem problem(2, 4, 1, 1);
  problem.x = hotgemm::matrix(x.data(), 1);
  problem.weight = hotgemm::matrix(weight.data(), 1, 1, 1);
  problem.offsets = hotgemm::matrix(offsets.data(), 2);
  problem.out = hotgemm::matrix(out.data(), 1);
  EXPECT_THAT(hotgemm::explain(problem), HasSubstr("grouped"));
  std::vector<uint8_t> scratch(hotgemm::scratch_bytes(problem));
  hotgemm::grouped(problem, scratch.data(), scratch.size(), nullptr);
  EXPECT_THAT(out, testing::ElementsAre(10, 200, 300, 0));
}

TEST(Wrapper, QuantizesPacksAndUnpacks) {
  const std::vector<float> weight{127, -3, 0, 5};
  std::vector<uint8_t> codes(4);
  float scale = 0;
  hotgemm::PlainWeight plain(1, 4, HOTGEMM_INT8);
  plain.codes = codes.data();
  plain.scales = &scale;
  hotgemm::quantize(hotgemm::matrix(weight.data(), 4), plain, nullptr);
  std::vector<uint8_t> packed(hotgemm::packed_bytes(plain));
  hotgemm::pack(plain, packed.data(), nullptr);
  codes.assign(4, 0);
  scale = 0;
  hotgemm::unpack(packed.data(), plain, nullptr);
  EXPECT_THAT(codes, testing::ElementsAre(127, 256 - 3, 0, 5));
  EXPECT_EQ(scale, 1);
}

}  // namespace
