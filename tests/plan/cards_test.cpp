// Plans for the cards that have no wgmma.
#include <gmock/gmock.h>

#include "formats/packed_layout.h"
#include "kernels/sm100/tcgen05.h"
#include "plan/outlook.h"
#include "plan/planner.h"

namespace hotgemm {
namespace {

Shape product(int m, int n, int k, const Format* format = format_of<Bf16>()) {
  Shape shape{format, 1, m, n, k};
  shape.entries_per_step = entries_per_step(*format, 128);
  return shape;
}

Device unproven_b200() {
  Device device = card_named("B200");
  device.usable |= kUnproven;
  return device;
}

bool is_left_to_cublas(const Shape& shape, const Device& device) {
  return why_cublas_is_faster(best_plan(shape, device), shape, device) != nullptr;
}

TEST(OtherCards, LeaveADenseProductToCublasUnlessItIsAStreamOfWeights) {
  for (const char* name : {"A100", "RTX 4090", "B200", "RTX 5090"}) {
    SCOPED_TRACE(name);
    const Device& card = card_named(name);
    EXPECT_FALSE(is_left_to_cublas(product(1, 4096, 14336), card));
    EXPECT_FALSE(is_left_to_cublas(product(8, 28672, 4096), card));
    EXPECT_EQ(is_left_to_cublas(product(16, 28672, 4096), card), card.capability < 90);
    EXPECT_TRUE(is_left_to_cublas(product(17, 4096, 14336), card));
    EXPECT_TRUE(is_left_to_cublas(product(1, 4096, 4096, format_of<F32>()), card));
    EXPECT_FALSE(is_left_to_cublas(product(4096, 4096, 4096, format_of<Int4F16>()), card));
    Shape transposed = product(1, 4096, 4096);
    transposed.weight_layout = Layout::kMnMajor;
    EXPECT_TRUE(is_left_to_cublas(transposed, card));
  }
  EXPECT_FALSE(is_left_to_cublas(product(4096, 4096, 4096), card_named("H100")));
}

TEST(OtherCards, SplitKInAClusterOnlyIfTheyHaveClusters) {
  EXPECT_GT(best_plan(product(1, 256, 16384), card_named("RTX 5090")).cluster(), 1);
  EXPECT_TRUE(is_left_to_cublas(product(1, 256, 16384), card_named("A100")));
  const Plan plan = best_plan(product(64, 4096, 14336, format_of<Int4F16>()), card_named("A100"));
  EXPECT_TRUE(plan.splits_through_scratch());
  EXPECT_EQ(plan.cluster(), 1);
  EXPECT_EQ(plan.scratch.bytes, int64_t{plan.split} * 64 * 4096 * 4);
}

TEST(OtherCards, HaveTcgen05OnlyWhenAskedAndUpTo256Tokens) {
  EXPECT_FALSE(card_named("B200").has(kTcgen05));
  for (const int m : {17, 100, 256}) {
    EXPECT_EQ(best_plan(product(m, 4096, 14336), unproven_b200()).info().family, Family::kTcgen05);
    EXPECT_FALSE(is_left_to_cublas(product(m, 28672, 4096), unproven_b200()));
  }
  EXPECT_TRUE(is_left_to_cublas(product(257, 4096, 14336), unproven_b200()));
}

TEST(OtherCards, NeverHoldMoreTcgen05BlocksOnAnSmThanTensorMemoryHasRoomFor) {
  const Device card = unproven_b200();
  for (int m = 1; m <= 256; m += 15) {
    for (const Plan& plan : ranked_plans(product(m, 200, 256), card)) {
      if (plan.info().family != Family::kTcgen05) continue;
      const int blocks = (card.shared_bytes + 1024) / (plan.shared_bytes + 1024);
      EXPECT_LE(blocks * tensor_memory_columns(plan.info().tokens), kTensorMemoryColumns) << to_text(plan);
    }
  }
}

TEST(OtherCards, APoseTakesAwayAndAddsNothing) {
  const Device posing = posing_as(card_named("H100"), card_named("RTX 5090"));
  EXPECT_EQ(posing.usable, kTma | kClusters | kDependentLaunch);
  EXPECT_EQ(posing.shared_bytes, 99 * 1024);
  EXPECT_EQ(posing.sms, 132);
  EXPECT_EQ(posing_as(card_named("H100"), card_named("A100")).clusters[2], 0);
  EXPECT_EQ(posing_as(card_named("A100"), card_named("H100")).key(), card_named("A100").key());
}

}  // namespace
}  // namespace hotgemm
