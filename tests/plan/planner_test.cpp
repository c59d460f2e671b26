#include "plan/planner.h"

#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>

#include "formats/packed_layout.h"
#include "plan/error.h"
#include "plan/estimate.h"

namespace hotgemm {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const Device& h100() { return card_named("H100"); }

Shape product(int m, int n, int k, const Format* format = format_of<F16>()) {
  Shape shape{format, 1, m, n, k};
  shape.prepared = format->quantizes_x();
  if (!format->is_quantized() && !format->is_16_bit()) shape.output = Output::kGeneral;
  shape.entries_per_step = entries_per_step(*format, 128);
  return shape;
}

Shape random_shape(std::mt19937& random) {
  const auto size = [&] { return 1 + static_cast<int>(random() % (1U << random() % 17)); };
  Shape shape = product(size(), size(), size(), &kFormats.at(random() % kFormats.size()));
  if (!shape.format->is_quantized()) shape.weight_layout = static_cast<Layout>(random() % 3);
  shape.raw_x_regular = shape.prepared && random() % 2 == 0;
  if (!shape.prepared) shape.x_layout = static_cast<Layout>(random() % 3);
  if (!shape.format->is_quantized() && random() % 2 == 0) {
    shape.batch = 2 + static_cast<int>(random() % (1U << random() % 10));
    shape.weight_batched = random() % 4 != 0;
    shape.x_batched = random() % 4 != 0;
  }
  if (shape.output == Output::kPlain) shape.output = static_cast<Output>(random() % 4);
  shape.gated = shape.output == Output::kGated || (shape.output == Output::kGeneral && random() % 2 == 0);
  if (shape.gated) shape.n = round_up(shape.n, shape.output == Output::kGated ? 32 : 2);
  if (shape.format->takes_group_size()) shape.entries_per_step = std::array{0, 1, 2, 4}.at(random() % 4);
  return shape;
}

TEST(Planner, DecodingStreamsTheWeightThroughMostOfTheChip) {
  for (const int m : {1, 16, 64}) {
    const Plan plan = best_plan(product(m, 4096, 14336), h100());
    EXPECT_THAT(plan.info().family, testing::AnyOf(Family::kDirect, Family::kSwapped));
    EXPECT_GE(plan.blocks, 96);
    EXPECT_EQ(plan.scratch.bytes, 0);
  }
}

TEST(Planner, PrefillIsPersistent) {
  const Plan plan = best_plan(product(8192, 28672, 4096), h100());
  EXPECT_EQ(plan.info().family, Family::kWide);
  EXPECT_EQ(plan.blocks, h100().sms);
}

TEST(Planner, APrefillOfFp8InBlocksIsUprightUnlessItsEpilogueIsGeneral) {
  Shape shape = product(4096, 4096, 4096, format_of<Fp8Block>());
  EXPECT_EQ(best_plan(shape, h100()).info().family, Family::kUpright);
  shape.output = Output::kGeneral;
  EXPECT_EQ(best_plan(shape, h100()).info().family, Family::kWide);
}

TEST(Planner, OneAlignedTernaryTokenNeedsNoKernelAhead) {
  Shape shape = product(1, 4096, 14336, format_of<Ternary>());
  EXPECT_TRUE(best_plan(shape, h100()).scratch.prepared_x);
  shape.raw_x_regular = true;
  EXPECT_EQ(best_plan(shape, h100()).scratch.bytes, 0);
}

TEST(Planner, AWaveOfInt4BlocksWithAFusedPrologueHasNoRoomToDoubleUp) {
  Shape shape = product(1, 5120, 4096, format_of<Int4F16>());
  shape.prepared = shape.raw_x_regular = true;
  std::vector<int> warpgroups;
  for (const Plan& plan : ranked_plans(shape, h100())) {
    if (plan.info().family == Family::kNarrow && plan.fused_prologue != 0 && plan.blocks <= h100().sms)
      warpgroups.push_back(plan.epilogue_warpgroups * plan.row_groups());
  }
  EXPECT_THAT(warpgroups, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(testing::Ge(3))));
}

TEST(Planner, ALoneInt4TokenTakesTheGemvKernel) {
  for (const char* card : {"H100", "H200"}) {
    for (const int n : {16, 128, 896, 2560, 6144, 28672, 57344, 152064}) {
      for (const int k : {32, 256, 896, 4096, 14336}) {
        Shape shape = product(1, n, k, format_of<Int4Bf16>());
        shape.raw_x_regular = true;
        EXPECT_EQ(best_plan(shape, card_named(card)).info().family, Family::kGemv) << n << 'x' << k;
        shape.m = 8;
        shape.grouping = {64, 1, false, true};
        EXPECT_EQ(best_plan(shape, card_named(card)).info().family, Family::kGemv) << "experts of " << n << 'x' << k;
      }
    }
  }
}

TEST(Planner, ANarrowTileIsShortOnlyWhereThatEasesTheBusiestScheduler) {
  std::set<int> partitions;
  for (const Plan& plan : ranked_plans(product(16, 6144, 4096, format_of<Int4F16>()), h100())) {
    if (plan.narrow() && plan.rows == 48) partitions.insert(plan.k_partitions);
  }
  EXPECT_THAT(partitions, testing::ElementsAre(4));
}

TEST(Planner, ABlockThatQuantizesXHasNoShortTile) {
  Shape shape = product(1, 5120, 5120, format_of<Ternary>());
  shape.prepared = shape.raw_x_regular = true;
  std::set<int> fused_prologues;
  for (const Plan& plan : ranked_plans(shape, h100())) {
    if (plan.narrow() && plan.rows == 48) fused_prologues.insert(plan.fused_prologue);
  }
  EXPECT_THAT(fused_prologues, testing::ElementsAre(0));
}

TEST(Planner, InAFusedLayerOnlyALongGatedStreamOfFewTokensIsDirect) {
  const auto family = [](Shape shape, const char* card = "H100", int sm_limit = 0) {
    shape.gated = shape.prepared = true;
    shape.output = Output::kGated;
    shape.sm_limit = sm_limit;
    return best_plan(shape, card_named(card)).info().family;
  };
  EXPECT_EQ(family(product(1, 37888, 3584)), Family::kDirect);
  EXPECT_EQ(family(product(8, 25600, 5120, format_of<Bf16>())), Family::kDirect);
  EXPECT_EQ(family(product(9, 37888, 3584)), Family::kSwapped);
  EXPECT_EQ(family(product(1, 16384, 3072)), Family::kSwapped);
  EXPECT_EQ(family(product(1, 37888, 3584, format_of<Int8>())), Family::kSwapped);
  EXPECT_EQ(family(product(1, 37888, 3584), "H200"), Family::kSwapped);
  EXPECT_NE(family(product(1, 37888, 3584), "H100", 64), Family::kDirect);
}

TEST(Planner, PremiumsHideNoPlanFromTheTuner) {
  for (const char* card : {"H100", "H200"}) {
    Shape shape = product(1, 37888, 3584);
    shape.gated = shape.prepared = true;
    shape.output = Output::kGated;
    std::map<Family, int> plans;
    for (const Plan& plan : ranked_plans(shape, card_named(card))) ++plans[plan.info().family];
    EXPECT_GT(plans[Family::kDirect], 1);
    EXPECT_GT(plans[Family::kSwapped], 1);
  }
}

TEST(Planner, GatedWeightsInABatchStayOnWgmma) {
  for (const int m : {4, 64, 2048}) {
    Shape shape = product(m, 4096, 2048);
    shape.batch = 8;
    shape.weight_batched = shape.x_batched = shape.gated = true;
    shape.output = Output::kGated;
    const Plan plan = best_plan(shape, h100());
    EXPECT_NE(plan.info().family, Family::kPortable);
    EXPECT_EQ(plan.scratch.bytes, 0);
  }
}

TEST(Planner, XLeavesL2FirstOnlyIfFewClustersReadIt) {
  std::set<int> readers;
  for (const Plan& plan : ranked_plans(product(4000, 256, 12288), h100())) {
    if ((plan.read_once & 2) != 0) readers.insert(plan.row_units);
  }
  EXPECT_THAT(readers, testing::ElementsAre(1, 2));
}

TEST(Planner, ALongKDoesNotRestOnUnreliableMerging) {
  // Small tiles that start in order took half as long again as a cluster here.
  EXPECT_GT(best_plan(product(398, 2560, 15872), h100()).cluster(), 1);
}

TEST(Planner, ASmallWeightWithALongKIsSplit) { EXPECT_GE(best_plan(product(32, 256, 7168), h100()).split, 4); }

TEST(Planner, UnalignedPrefillStaysOnWgmma) {
  Shape shape = product(4095, 4097, 4099);
  shape.weight_layout = shape.x_layout = Layout::kIrregular;
  shape.output = Output::kGeneral;
  const Plan plan = best_plan(shape, h100());
  EXPECT_EQ(plan.info().family, Family::kWide);
  EXPECT_TRUE(plan.scratch.relaid_x && plan.scratch.relaid_weight);
}

TEST(Planner, TransposedOperandsAreReadInPlace) {
  for (const int m : {64, 4096}) {
    Shape shape = product(m, 4096, 4096);
    shape.weight_layout = shape.x_layout = Layout::kMnMajor;
    EXPECT_EQ(best_plan(shape, h100()).scratch.bytes, 0);
  }
}

TEST(Planner, EveryShapeHasAPlanThatFitsEveryCardAndLimit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 10000; ++i) {
    Shape shape = random_shape(random);
    shape.sm_limit = random() % 3 == 0 ? static_cast<int>(random() % 100) : 0;
    shape.batch_invariant = random() % 2 == 0;
    shape.portable = random() % 8 == 0;
    const Device& card = known_cards()[random() % known_cards().size()];
    const Plan plan = best_plan(shape, card);
    SCOPED_TRACE(concat(shape.m, 'x', shape.n, 'x', shape.k, " on ", card.name, ": ", to_text(plan)));
    EXPECT_LE(plan.shared_bytes, card.shared_bytes);
    EXPECT_GT(plan.predicted_us, 0);
    const Family family = plan.info().family;
    EXPECT_TRUE(card.has(kWgmma) || family == Family::kPortable || family == Family::kDirect ||
                (family == Family::kNarrow && card.has(kTma)));
    EXPECT_TRUE(shape.sm_limit == 0 || shape.sm_limit >= card.sms || plan.blocks <= shape.sm_limit);
    EXPECT_EQ(to_text(named_plan(to_text(plan), shape, card)), to_text(plan));
  }
}

TEST(Planner, BatchInvarianceTakesAttentionInDecoding) {
  Shape shape = product(1, 128, 4096);
  shape.batch = 128;
  shape.weight_batched = shape.x_batched = shape.batch_invariant = true;
  shape.weight_layout = Layout::kMnMajor;
  EXPECT_EQ(best_plan(shape, h100()).info().family, Family::kSwapped);
}

TEST(Planner, BatchInvarianceDividesKAlikeForEveryM) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 200; ++i) {
    Shape shape = random_shape(random);
    shape.batch_invariant = true;
    if (!suits_wgmma_families(shape, h100())) continue;
    std::set<int> splits;
    for (const int m : {1, 7, 100, 3000}) {
      shape.m = m;
      for (const Plan& plan : ranked_plans(shape, h100())) {
        splits.insert(plan.split);
        EXPECT_EQ(plan.k_partitions, 1);
        EXPECT_THAT(plan.info().family,
                    testing::AnyOf(Family::kNarrow, Family::kSwapped, Family::kWide, Family::kUpright));
      }
    }
    EXPECT_EQ(splits.size(), 1);
  }
}

TEST(Planner, RefusesWhatCannotRun) {
  const Shape shape = product(8, 512, 512);
  const auto refusal = [&](const char* text, const char* cause) {
    EXPECT_THAT([&] { named_plan(text, shape, h100()); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  refusal("fast", "kernel's name");
  refusal("swapped_bf16_8 rows=64 stages=2", "another format");
  refusal("swapped_f16_8 rows=64 stages=32", "shared memory");
  refusal("swapped_f16_8 rows=64 stages=two", "a number");
  refusal("swapped_f16_8 rows=64 stages=2 fused_prologue=1", "fused prologue");
  refusal("swapped_f16_8 rows=64 colour=2", "unknown field");

  Device turing = card_named("A100");
  turing.capability = 75;
  EXPECT_THAT([&] { best_plan(shape, turing); }, ThrowsMessage<Error>(HasSubstr("sm_75")));
}

Estimate estimate_of(std::string_view plan, const Shape& shape) {
  return estimate(named_plan(plan, shape, h100()), shape, h100());
}

TEST(Estimate, RegistersLimitTheBlocksOnAnSm) {
  // Shared memory has room for three, but seven warps of 88 registers fit only twice.
  EXPECT_EQ(estimate_of("swapped_int4f16_32 rows=64 stages=4", product(32, 4608, 3584, format_of<Int4F16>())).resident,
            2);
}

TEST(Estimate, AGeneralEpiloguePaysForItsEmptyPatches) {
  Shape shape = product(800, 128, 768);
  shape.output = Output::kGeneral;
  // Rounds of 8, 8 and 4 patches take five batches, and five rounds of 5 take ten.
  EXPECT_DOUBLE_EQ(estimate_of("wide_f16_128x200 rows=128 stages=5", shape).tail,
                   2 * estimate_of("wide_f16_128x160 rows=128 stages=5", shape).tail);
}

TEST(Cards, AreFoundAsPeopleWriteThem) {
  for (const char* name : {"h100", " H100 ", "NVIDIA H100 80GB HBM3"}) EXPECT_EQ(card_named(name).name, "H100");
  EXPECT_EQ(card_named("NVIDIA GeForce RTX-4090").capability, 89);
  EXPECT_THAT([] { card_named("V100"); }, ThrowsMessage<Error>(HasSubstr("H200")));
}

TEST(Cards, AreNotTakenForOthersWithLikeNames) {
  const std::map<const char*, const char*> cards{{"NVIDIA H100 PCIe", "H100 PCIe"},
                                                 {"h100-pcie-80gb", "H100 PCIe"},
                                                 {"H100 80GB PCIe", "H100 PCIe"},
                                                 {"NVIDIA H100 NVL", "H100 NVL"},
                                                 {"h100sxm", "H100"},
                                                 {"NVIDIA H20", "H20"},
                                                 {"NVIDIA H20-3e", "H20 3e"},
                                                 {"NVIDIA H200", "H200"},
                                                 {"NVIDIA H800", "H800"},
                                                 {"NVIDIA GH200 480GB", "GH200"},
                                                 {"NVIDIA A100-SXM4-80GB", "A100"},
                                                 {"nvidiageforcertx5090", "RTX 5090"}};
  for (const auto& [name, card] : cards) EXPECT_EQ(card_named(name).name, card) << name;
  for (const char* name : {"A1000", "NVIDIA RTX A1000", "H2000", "H10", "RTX 4090 Laptop GPU", ""}) {
    EXPECT_EQ(find_card(name), nullptr) << name;
  }
}

TEST(Cards, AnH20IsPricedAtItsOwnTensorRate) {
  const Shape shape = product(8192, 8192, 8192);
  const double teraflops = 2e-6 * 8192 * 8192 * 8192 / best_plan(shape, card_named("H20")).predicted_us;
  EXPECT_THAT(teraflops, testing::AllOf(testing::Gt(100), testing::Lt(170)));
}

}  // namespace
}  // namespace hotgemm
