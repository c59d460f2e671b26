// The twin's tensor memory: a small right kernel, and the same with one fault at a time.
#include <gmock/gmock.h>
#include <hotgemm_twin.h>

#include <hotgemm/ptx/tcgen05.cuh>
#include <hotgemm/tile/slab.cuh>

#include "kernels/sm100/tcgen05.h"
#include "launch/driver.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

using namespace ptx;
using testing::HasSubstr;

enum class Fault : uint8_t {
  kNone,
  kTriggersBeforeAllocating,
  kAllocatesTooFew,
  kAllocatesAfterRelinquishing,
  kWgmmasDescriptor,
  kNoProxyFence,
  kAccumulatesAtFirst,
  kNoWaitForSums,
  kNoFenceAfterSync,
  kAnotherWarpsLanes,
  kNoLoadWait,
  kNoFenceBeforeSync,
  kNeverFrees,
};

constexpr int kTokens = 48;

float weight_at(int row, int k) { return static_cast<float>((row * 7 + k * k) % 9 - 4); }
float x_at(int token, int k) { return static_cast<float>((token * token + 3 * k) % 7 - 3); }

void multiply(Fault fault) {
  const SharedAddress barrier = shared_base(), address = barrier + 8, weight = barrier + 1024, x = weight + 128 * 128;
  const int thread = thread_index(), warp = thread / 32, columns = fault == Fault::kAllocatesTooFew ? 32 : 64;
  for (int k = 0; k < 16; k += 2) {
    store_shared(Slab<>{weight}.at(thread, 2 * k), round_pair<f16>(weight_at(thread, k), weight_at(thread, k + 1)));
    store_shared(Slab<>{x}.at(thread, 2 * k), round_pair<f16>(x_at(thread, k), x_at(thread, k + 1)));
  }
  if (fault != Fault::kNoProxyFence) fence_async_proxy();
  if (thread == 0) barrier_init(barrier, 1);
  if (fault == Fault::kTriggersBeforeAllocating) let_next_grid_start();
  if (warp == 0 && fault == Fault::kAllocatesAfterRelinquishing) tmem_relinquish();
  if (warp == 0) tmem_allocate(address, columns);
  sync_block();
  const auto sums = load_shared<uint32_t>(address);
  if (thread == 0) {
    const uint64_t version = fault == Fault::kWgmmasDescriptor ? 0 : kTcgen05Descriptor;
    tcgen05_mma(sums, Descriptor<>(weight)[0] | version, Descriptor<>(x)[0] | version,
                tcgen05_instruction(XType::kF16, kTokens), fault == Fault::kAccumulatesAtFirst);
    tcgen05_commit(barrier);
  }
  fault == Fault::kNoWaitForSums ? sync_block() : barrier_wait(barrier, 0);
  if (fault != Fault::kNoFenceAfterSync) tcgen05_fence_after_sync();

  const int row = (fault == Fault::kAnotherWarpsLanes ? 16 : 32) * warp + 16;
  float d[2][4] = {};
  tmem_load(d, sums + (row << 16) + 32);
  if (fault != Fault::kNoLoadWait) tmem_load_wait();
  for (int i = 0; i < 8; ++i) {
    float sum = 0;
    for (int k = 0; k < 16; ++k) {
      sum += weight_at(row + thread % 32 / 4 + i / 2 % 2 * 8, k) * x_at(32 + i / 4 * 8 + thread % 4 * 2 + i % 2, k);
    }
    require(d[i / 4][i % 4] == sum, "a wrong sum");
  }
  if (fault != Fault::kNoFenceBeforeSync) tcgen05_fence_before_sync();
  sync_block();
  if (warp == 0 && fault != Fault::kNeverFrees) tmem_free(sums, columns);
}

// The first complaint under any of a few schedules, or nothing.
std::string complaint_about(Fault fault, int capability = 100) {
  hotgemm_twin_set_device(capability, 148, 227 << 10, nullptr);
  try {
    for (int seed = 0; seed < 8; ++seed) {
      hotgemm_twin_set_seed(seed);
      driver::launch(&multiply, &fault, {1, 128, 1, 33 << 10, false}, nullptr);
    }
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(TensorMemory, HoldsTheProductOnSm100AndSm103Alone) {
  EXPECT_EQ(complaint_about(Fault::kNone), "");
  EXPECT_EQ(complaint_about(Fault::kNone, 103), "");
  EXPECT_THAT(complaint_about(Fault::kNone, 90), HasSubstr("traps on sm_90"));
  EXPECT_THAT(complaint_about(Fault::kNone, 120), HasSubstr("traps on sm_120"));
}

TEST(TensorMemory, KeepsTheRulesOfAllocation) {
  EXPECT_THAT(complaint_about(Fault::kTriggersBeforeAllocating), HasSubstr("follows let_next_grid_start"));
  EXPECT_THAT(complaint_about(Fault::kAllocatesTooFew), HasSubstr("not allocated"));
  EXPECT_THAT(complaint_about(Fault::kAllocatesAfterRelinquishing), HasSubstr("follows tcgen05.relinquish"));
  EXPECT_THAT(complaint_about(Fault::kAnotherWarpsLanes), HasSubstr("cannot reach lane"));
  EXPECT_THAT(complaint_about(Fault::kNeverFrees), HasSubstr("without freeing"));
}

TEST(TensorMemory, NeedsEveryWaitAndFence) {
  EXPECT_THAT(complaint_about(Fault::kNoProxyFence), HasSubstr("no fence_async_proxy"));
  EXPECT_THAT(complaint_about(Fault::kNoWaitForSums), HasSubstr("still writing"));
  EXPECT_THAT(complaint_about(Fault::kNoFenceAfterSync), HasSubstr("no tcgen05_fence_after_sync"));
  EXPECT_THAT(complaint_about(Fault::kNoLoadWait), HasSubstr("a wrong sum"));
  EXPECT_THAT(complaint_about(Fault::kNoFenceBeforeSync), HasSubstr("no wait and tcgen05_fence_before_sync"));
}

TEST(TensorMemory, StartsAsNanAndTakesOnlyItsOwnDescriptors) {
  EXPECT_THAT(complaint_about(Fault::kAccumulatesAtFirst), HasSubstr("a wrong sum"));
  EXPECT_THAT(complaint_about(Fault::kWgmmasDescriptor), HasSubstr("lacks its fixed bits"));
}

// The kernel and the twin could share a misreading of the ISA. These values come from CUTLASS's InstrDescriptor and
// SmemDescriptor, in cute/arch/mma_sm100_desc.hpp.
TEST(TensorMemory, DescriptorsAreThoseOfCutlass) {
  EXPECT_EQ(tcgen05_instruction(XType::kF16, 16), 0x08040010);
  EXPECT_EQ(tcgen05_instruction(XType::kBf16, 48), 0x080C0490);
  EXPECT_EQ(tcgen05_instruction(XType::kBf16, 256), 0x08400490);
  EXPECT_EQ(Descriptor<>(0)[0] | kTcgen05Descriptor, 0x4000404000010000);
  EXPECT_EQ(Descriptor<>(0x8400)[3] | kTcgen05Descriptor, 0x4000404000010846);
}

}  // namespace
}  // namespace hotgemm
