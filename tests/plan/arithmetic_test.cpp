#include <gtest/gtest.h>

#include <climits>
#include <random>
#include <set>

#include "api/footprint.h"
#include "formats/all.h"
#include "formats/packed_layout.h"

namespace hotgemm {
namespace {

TEST(Divisor, AgreesWithDivisionUpToTheLargestInt) {
  for (const int divisor : {1, 2, 3, 7, 132, 4096, 65537, (1 << 30) + 1, INT_MAX}) {
    for (const int dividend : {0, 1, divisor - 1, divisor, INT_MAX / divisor * divisor - 1, INT_MAX}) {
      const auto [quotient, remainder] = Divisor(divisor).divide(dividend);
      EXPECT_EQ(quotient, dividend / divisor);
      EXPECT_EQ(remainder, dividend % divisor);
    }
  }
}

TEST(PackedLayout, CodesFillARowWithoutCollisions) {
  for (const Format& format : kFormats) {
    std::set<int64_t> starts;
    for (int k = 0; k < 512; ++k) starts.insert(code_bit(format, k));
    EXPECT_EQ(starts.size(), 512);
    EXPECT_EQ(*starts.rbegin(), 511 * format.weight.bits);
  }
}

TEST(Footprint, NeverMissesAnOverlap) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  std::array<uint16_t, 256> memory{};
  int proved_apart = 0;
  for (int i = 0; i < 20000; ++i) {
    std::array<Footprint, 2> footprints;
    std::array<std::multiset<const uint16_t*>, 2> elements;
    for (int side = 0; side < 2; ++side) {
      const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
      const uint16_t* first = &memory.at(below(24));
      const hotgemm_matrix m{const_cast<uint16_t*>(first), HOTGEMM_F16, 12 * below(3), below(13), below(4)};
      const std::array<int64_t, 3> sizes{1 + below(2), 1 + below(3), 1 + below(4)};
      footprints.at(side) = Footprint::of(m, sizes);
      for (int64_t e = 0; e < sizes[0] * sizes[1] * sizes[2]; ++e) {
        elements.at(side).insert(first + e / sizes[2] / sizes[1] * m.batch_stride +
                                 e / sizes[2] % sizes[1] * m.row_stride + e % sizes[2] * m.column_stride);
      }
    }
    for (const uint16_t* element : elements[0]) {
      ASSERT_TRUE(elements[0].count(element) == 1 || footprints[0].overlaps_itself());
      ASSERT_TRUE(!elements[1].contains(element) || footprints[0].overlaps(footprints[1]));
    }
    proved_apart += footprints[0].overlaps(footprints[1]) ? 0 : 1;
  }
  EXPECT_GT(proved_apart, 5000);
}

TEST(Footprint, SlicesOfOneArrayAreApart) {
  std::array<uint16_t, 800> memory{};
  const auto columns = [&](int first, int count, int stride) {
    return Footprint::of({&memory.at(first), HOTGEMM_F16, 0, 100, stride}, {1, 8, count});
  };
  EXPECT_FALSE(columns(0, 60, 1).overlaps(columns(60, 40, 1)));
  EXPECT_TRUE(columns(0, 61, 1).overlaps(columns(60, 40, 1)));
  EXPECT_FALSE(columns(0, 50, 2).overlaps(columns(1, 50, 2)));
}

}  // namespace
}  // namespace hotgemm
