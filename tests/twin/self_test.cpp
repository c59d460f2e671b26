// The twin's own checks, each tripped by a small kernel, beside a right kernel that trips none.
#include <gmock/gmock.h>
#include <hotgemm_twin.h>

#include <array>
#include <functional>
#include <hotgemm/ptx.cuh>

#include "launch/driver.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

using namespace ptx;
using testing::AllOf;
using testing::HasSubstr;
using Body = std::function<void()>;

constexpr driver::Grid kWarp{.blocks = 1, .threads = 32, .cluster = 1, .shared_bytes = 32768, .overlap = false};
constexpr driver::Grid kWarpgroup{.blocks = 1, .threads = 128, .cluster = 1, .shared_bytes = 32768, .overlap = false};
constexpr driver::Grid kPair{.blocks = 2, .threads = 32, .cluster = 2, .shared_bytes = 1024, .overlap = false};
constexpr driver::Grid kOverlapped{.blocks = 1, .threads = 64, .cluster = 1, .shared_bytes = 0, .overlap = true};

// The twin's complaint, or nothing.
std::string complaint_of(const Body& host_code) {
  try {
    host_code();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::string run(const driver::Grid& grid, const Body& body) {
  const Body* params = &body;
  return complaint_of([&] {
    driver::launch(+[](const Body* kernel) { (*kernel)(); }, static_cast<const void*>(&params), grid, nullptr);
  });
}

class Twin : public testing::Test {
 protected:
  Twin() {
    hotgemm_twin_set_device(90, 132, 227 << 10, nullptr);
    hotgemm_twin_set_seed(1);
    hotgemm_twin_forget_ranges();
  }

  alignas(16) std::array<uint32_t, 4> word{};
};

TEST_F(Twin, SharedMemoryStartsAsNan) {
  EXPECT_EQ(run(kWarp, [] { EXPECT_TRUE(std::isnan(load_shared<float>(shared_base() + 4 * thread_index()))); }), "");
}

TEST_F(Twin, ChecksAddresses) {
  EXPECT_THAT(run(kWarp, [] { load_shared<float>(shared_base() + 32768); }), HasSubstr("out of bounds"));
  EXPECT_THAT(run(kWarp, [] { store_shared(shared_base() + 8, uint4{}); }), HasSubstr("not aligned"));
  EXPECT_THAT(run(kWarp, [&] { load_global<uint2>(&word[1]); }), HasSubstr("not aligned"));
  hotgemm_twin_declare(word.data(), 8, HOTGEMM_TWIN_INPUT);
  EXPECT_EQ(run(kWarp, [&] { load_global<int>(&word[1]); }), "");
  EXPECT_THAT(run(kWarp, [&] { load_global<int>(&word[2]); }), HasSubstr("outside every operand"));
  EXPECT_THAT(run(kWarp, [&] { store_global(&word[1], 0); }), HasSubstr("outside every output"));
}

TEST_F(Twin, SaysWhoWaitsForWhatInADeadlock) {
  const auto kernel = [] {
    if (thread_index() == 0) barrier_init(shared_base(), 1);
    sync_block();
    if (thread_index() < 32) barrier_wait(shared_base(), 0);
    if (thread_index() >= 64) sync_threads(3, 96);
  };
  EXPECT_THAT(run(kWarpgroup, kernel),
              AllOf(HasSubstr("deadlock"), HasSubstr("threads 0-31: waiting for the mbarrier at shared offset 0"),
                    HasSubstr("threads 32-63: exited"), HasSubstr("threads 64-127: waiting for named barrier 3")));
}

TEST_F(Twin, BarriersDoNotWaitForThreadsThatHaveExited) {
  const auto kernel = [] {
    if (thread_index() >= 40) return;
    sync_block();
    cluster_arrive();
    cluster_wait();
  };
  EXPECT_EQ(run(kWarpgroup, kernel), "");
}

TEST_F(Twin, CopiesLandOnlyAtTheirWait) {
  word = {1, 2, 3, 4};
  const auto kernel = [&] {
    const SharedAddress mine = shared_base() + 16 * thread_index();
    copy_async(mine, word.data(), 8);
    copy_commit();
    copy_wait<1>();
    EXPECT_TRUE(std::isnan(load_shared<float>(mine)));
    copy_wait<0>();
    EXPECT_EQ(load_shared<uint4>(mine).y, 2);
    EXPECT_EQ(load_shared<uint4>(mine).z, 0);
  };
  EXPECT_EQ(run(kWarp, kernel), "");
  EXPECT_THAT(run(kWarp, [&] { copy_async(shared_base(), word.data(), 16); }), HasSubstr("in flight"));
}

TEST_F(Twin, GuardsAnotherBlocksMemory) {
  const auto send = [](bool sync_first) {
    return run(kPair, [=] {
      const SharedAddress barrier = shared_base();
      if (thread_index() != 0) return;
      barrier_init(barrier, 1);
      fence_barrier_init();
      cluster_arrive();
      if (sync_first) cluster_wait();
      if (block_index() == 0) store_async(in_block(barrier + 16, 1), {1, 2, 3, 4}, in_block(barrier, 1));
      if (block_index() == 0) return;
      barrier_expect(barrier, 16);
      barrier_wait(barrier, 0);
      EXPECT_EQ(load_shared<float>(barrier + 28), 4);
    });
  };
  EXPECT_EQ(send(true), "");
  EXPECT_THAT(send(false), HasSubstr("before a cluster barrier"));

  const auto send_to_itself = [] { store_async(in_block(shared_base() + 16, 0), {}, in_block(shared_base(), 0)); };
  EXPECT_THAT(run(kWarp, send_to_itself), HasSubstr("has no cluster"));

  const auto touch_a_block_that_left = [] {
    if (block_index() == 1) return;
    cluster_arrive();
    cluster_wait();
    barrier_arrive(in_block(shared_base(), 1));
  };
  EXPECT_THAT(run(kPair, touch_a_block_that_left), HasSubstr("has exited"));
}

TEST_F(Twin, EnforcesTheDependentLaunchRule) {
  const auto read_after_warp_0 = [&](bool follow) {
    return run(kOverlapped, [&] {
      if (thread_index() < 32) wait_for_previous_grid();
      if (follow) sync_block();
      load_global<int>(word.data());
    });
  };
  EXPECT_THAT(read_after_warp_0(false), HasSubstr("before wait_for_previous_grid"));
  EXPECT_EQ(read_after_warp_0(true), "");
  EXPECT_THAT(run(kOverlapped, [] {}), HasSubstr("exits without wait_for_previous_grid"));
  hotgemm_twin_forget_ranges();
  hotgemm_twin_declare(word.data(), sizeof(word), HOTGEMM_TWIN_CONSTANT);
  EXPECT_EQ(read_after_warp_0(false), "");
}

TEST_F(Twin, CountsRegisters) {
  const driver::Grid grid{.blocks = 1, .threads = 384, .cluster = 1, .shared_bytes = 0, .overlap = false};
  EXPECT_EQ(run(grid, [] { thread_index() < 128 ? shrink_registers<40>() : grow_registers<232>(); }), "");
  EXPECT_THAT(run(grid, [] { thread_index() < 128 ? shrink_registers<40>() : grow_registers<240>(); }),
              HasSubstr("setmaxnreg"));
}

TEST_F(Twin, HasTheDevicesLimits) {
  const auto launch = [](int blocks, int threads, int cluster, int shared_bytes) {
    return run({blocks, threads, cluster, shared_bytes, false}, [] {});
  };
  EXPECT_THAT(launch(1, 1025, 1, 0), HasSubstr("1025 threads"));
  EXPECT_THAT(launch(3, 32, 2, 0), HasSubstr("3 blocks in clusters of 2"));
  EXPECT_THAT(launch(9, 32, 9, 0), HasSubstr("clusters of 9"));
  EXPECT_EQ(launch(2, 32, 2, 100 << 10), "");
  hotgemm_twin_set_device(86, 84, 99 << 10, nullptr);
  EXPECT_THAT(launch(1, 32, 1, 100 << 10), HasSubstr("shared memory"));
  EXPECT_THAT(launch(2, 32, 2, 0), HasSubstr("clusters of 2"));
  EXPECT_THAT(run(kWarp, [] { elect_one(); }), HasSubstr("traps on sm_86"));
}

TEST_F(Twin, HasTheTensorMapsLimits) {
  const auto encode = [&](const auto& change) {
    driver::TensorLayout layout{CU_TENSOR_MAP_DATA_TYPE_FLOAT16, word.data(), {64, 8, 1}, {128, 1024}, {64, 8, 1},
                                CU_TENSOR_MAP_SWIZZLE_128B};
    change(layout);
    return complaint_of([&] { driver::tensor_map(layout); });
  };
  EXPECT_EQ(encode([](auto&) {}), "");
  EXPECT_THAT(encode([&](auto& layout) { layout.data = &word[2]; }), HasSubstr("aligned"));
  EXPECT_THAT(encode([](auto& layout) { layout.sizes[1] = 0; }), HasSubstr("size 0"));
  EXPECT_THAT(encode([](auto& layout) { layout.pitches[0] = 136; }), HasSubstr("pitch 136"));
  EXPECT_THAT(encode([](auto& layout) { layout.box[1] = 257; }), HasSubstr("box side 257"));
  EXPECT_THAT(encode([](auto& layout) { layout.box[0] = 128; }), HasSubstr("swizzle"));
}

TEST_F(Twin, ATmaStoreNeedsItsFenceAndItsWait) {
  const CUtensorMap map = driver::tensor_map(
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, word.data(), {3, 1, 1}, {16, 16}, {4, 1, 1}, CU_TENSOR_MAP_SWIZZLE_NONE});
  const auto store = [&](bool fence, bool overwrite) {
    return run(kWarp, [&] {
      if (!elect_one()) return;
      store_shared(shared_base(), uint4{5, 6, 7, 8});
      if (fence) fence_async_proxy();
      tma_store(map, {0, 0, 0}, shared_base());
      tma_store_commit();
      if (overwrite) store_shared(shared_base(), 0);
      fence_async_proxy();
      tma_store_wait<0>();
    });
  };
  EXPECT_THAT(store(false, false), HasSubstr("no fence_async_proxy"));
  EXPECT_THAT(store(true, true), HasSubstr("changed while"));
  EXPECT_EQ(store(true, false), "");
  EXPECT_THAT(word, testing::ElementsAre(5, 6, 7, 0));
}

TEST_F(Twin, TmaOverwritesWhatWasReadOnlyAfterAFence) {
  const CUtensorMap map = driver::tensor_map(
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, word.data(), {4, 1, 1}, {16, 16}, {4, 1, 1}, CU_TENSOR_MAP_SWIZZLE_NONE});
  const auto overwrite = [&](int fencing_thread, bool fences_too_soon = false) {
    return run(kWarp, [&] {
      const SharedAddress barrier = shared_base() + 128;
      if (fences_too_soon) fence_async_proxy();
      sync_warp();
      if (thread_index() == 1) load_shared<float>(shared_base());
      sync_warp();
      if (thread_index() == fencing_thread) fence_async_proxy();
      sync_warp();
      if (thread_index() != 0) return;
      barrier_init(barrier, 1);
      fence_barrier_init();
      barrier_expect(barrier, 16);
      tma_load(shared_base(), map, int3{}, barrier, Eviction::kNormal);
      barrier_wait(barrier, 0);
    });
  };
  EXPECT_EQ(overwrite(0), "");
  EXPECT_EQ(overwrite(1), "");
  EXPECT_THAT(overwrite(2), HasSubstr("read with no fence_async_proxy"));
  EXPECT_THAT(overwrite(2, true), HasSubstr("read with no fence_async_proxy"));
}

TEST_F(Twin, KnowsWhichKernelsMayStillRun) {
  const auto read_early_two_kernels_after_the_write = [&](bool early_trigger) {
    hotgemm_twin_forget_ranges();
    EXPECT_EQ(run(kOverlapped, [&] { wait_for_previous_grid(), store_global(word.data(), 1); }), "");
    EXPECT_EQ(run(kOverlapped, [&] { early_trigger ? let_next_grid_start() : void(), wait_for_previous_grid(); }), "");
    EXPECT_EQ(hotgemm_twin_triggered_early() != 0, early_trigger);
    return run(kOverlapped, [&] { load_global<int>(word.data()), wait_for_previous_grid(); });
  };
  EXPECT_EQ(read_early_two_kernels_after_the_write(false), "");
  EXPECT_THAT(read_early_two_kernels_after_the_write(true), HasSubstr("before wait_for_previous_grid"));
}

// The product's kernels, which also run on a GPU, vouch for the layouts that they use. This covers 8-bit operands and
// every swizzle: TMA and wgmma must agree, and so must registers and descriptors.
TEST_F(Twin, WgmmaReadsWhatTmaWroteInEverySwizzle) {
  constexpr int kRows = 64;
  alignas(16) std::array<std::array<int8_t, 32>, kRows> matrix{};
  for (int i = 0; i < kRows * 32; ++i) matrix[i / 32][i % 32] = static_cast<int8_t>(i * i / 7);

  for (const auto swizzle : {CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B}) {
    const uint32_t span = 16U << swizzle;
    const CUtensorMap map = driver::tensor_map(
        {CU_TENSOR_MAP_DATA_TYPE_UINT8, matrix.data(), {32, kRows, 1}, {32, 0}, {span, kRows, 1}, swizzle});
    const auto kernel = [&] {
      const SharedAddress barrier = shared_base();
      const SharedAddress tile = barrier + 1024;
      if (thread_index() == 0) {
        barrier_init(barrier, 1);
        fence_barrier_init();
        barrier_expect(barrier, static_cast<int>(kRows * span));
        tma_load(tile, map, int3{}, barrier, Eviction::kNormal);
      }
      sync_block();
      barrier_wait(barrier, 0);

      const int row = thread_index() / 32 * 16 + thread_index() % 32 / 4;
      const int quad = thread_index() % 4;
      const auto bytes_at = [&](int r, int k) { return load_global<uint32_t>(&matrix[r][k + 4 * quad]); };
      const uint4 a{bytes_at(row, 0), bytes_at(row + 8, 0), bytes_at(row, 16), bytes_at(row + 8, 16)};
      const uint64_t descriptor = tile >> 4 | uint64_t{8 * span >> 4} << 32 | (4ULL - swizzle) << 62;
      int d[2][4] = {};
      wgmma_fence();
      wgmma<int8_t>(d, descriptor, descriptor, false);
      wgmma<int8_t>(d, a, descriptor, true);
      wgmma_commit();
      EXPECT_EQ(d[1][3], 0);
      wgmma_wait<0>();
      for (int i = 0; i < 8; ++i) {
        int sum = 0;
        for (int k = 0; k < 32; ++k) sum += matrix[row + i / 2 % 2 * 8][k] * matrix[i / 4 * 8 + 2 * quad + i % 2][k];
        EXPECT_EQ(d[i / 4][i % 4], 2 * sum);
      }
    };
    EXPECT_EQ(run(kWarpgroup, kernel), "");
  }
}

TEST_F(Twin, WgmmaKeepsItsRegistersUntilTheWait) {
  const auto kernel = [] {
    float d[1][4] = {};
    uint4 a{};
    wgmma_fence();
    wgmma<f16>(d, a, shared_base() >> 4, false);
    wgmma_commit();
    a.x = 1;
    wgmma_wait<0>();
  };
  EXPECT_THAT(run(kWarpgroup, kernel), HasSubstr("A registers"));
}

TEST_F(Twin, Tf32MmaIgnoresTheLowBits) {
  const auto kernel = [] {
    const uint32_t almost_one = bits_of(1) | 0x1fff;
    float d[4] = {};
    mma<tf32>(d, {almost_one, almost_one, almost_one, almost_one}, {almost_one, almost_one});
    EXPECT_EQ(d[2], 8);
  };
  EXPECT_EQ(run(kWarp, kernel), "");
}

}  // namespace
}  // namespace hotgemm
