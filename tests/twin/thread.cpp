// Thread indices, shuffles, named and cluster barriers, dependent launch and setmaxnreg.
#include <algorithm>
#include <bit>

#include "machine.h"

namespace hotgemm::twin {
namespace {

template <class T>
T exchange(const char* instruction, T value, int source) {
  struct {
    T sent, received;
    int source;
  } mine{value, value, source % kWarpThreads};
  converge(instruction, mine, [&](const auto& lanes) {
    for (uint32_t live = this_thread().warp->live; live != 0; live &= live - 1) {
      const int lane = std::countr_zero(live);
      lanes(lane).received = lanes(lanes(lane).source).sent;
    }
  });
  return mine.received;
}

int warps_at_barrier(int id, int threads) {
  if (id < 1 || id > 15) fail("there is no named barrier ", id);
  if (threads <= 0 || threads % kWarpThreads != 0) {
    fail("a named barrier counts whole warps, not ", threads, " threads");
  }
  return threads / kWarpThreads;
}

// No count of warps means all that have not exited.
void sync_named(int id, std::optional<int> warps, bool waits = true) {
  converge(waits ? "bar.sync" : "bar.arrive", [&] {
    Block& block = this_block();
    NamedBarrier& barrier = block.named_barriers[id];
    const int expected = warps.value_or(0);
    if (barrier.arrived++ > 0 && barrier.expected != expected) fail("warps disagree on the size of barrier ", id);
    barrier.expected = expected;
    const int phase = barrier.phase;
    release_if_complete(barrier, warps.value_or(block.live_warps));
    barrier.sleepers.wait_until([&] { return !waits || barrier.phase != phase; },
                                [&] {
                                  return concat("named barrier ", id, ", which has ", barrier.arrived, " of ",
                                                warps.value_or(block.live_warps), " warps");
                                });
  });
}

}  // namespace

void set_registers(int registers, bool grow) {
  require_hopper("setmaxnreg");
  if (registers < 24 || registers > 256 || registers % 8 != 0) fail("setmaxnreg cannot set ", registers, " registers");
  converge("setmaxnreg", [&] {
    Block& block = this_block();
    Warp& warp = *this_thread().warp;
    const int more = registers - warp.registers;
    if (grow ? more < 0 : more > 0) {
      fail("setmaxnreg cannot ", grow ? "grow" : "shrink", " from ", warp.registers, " to ", registers, " registers");
    }
    block.register_sleepers.wait_until([&] { return more <= block.free_registers; },
                                       [&] { return concat("setmaxnreg to find ", registers, " registers"); });
    block.free_registers -= more;
    warp.registers = registers;
    block.register_sleepers.wake_all();
  });
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

using namespace twin;

int thread_index() { return this_thread().index; }
int block_threads() { return this_cluster().launch.grid.threads; }
int block_index() { return this_block().index; }
int grid_blocks() { return this_cluster().launch.grid.blocks; }

int warp_uniform(int value) { return exchange("shfl.idx", value, 0); }
float shuffle(float value, int lane) { return exchange("shfl.idx", value, lane); }
float shuffle_xor(float value, int lane_mask) { return exchange("shfl.bfly", value, this_thread().lane() ^ lane_mask); }

int shuffle_int(int value, int lane) { return exchange("shfl.idx", value, lane); }

uint32_t warp_max(uint32_t value) {
  converge("redux.sync", value, [](const auto& lanes) {
    uint32_t largest = 0;
    for (int lane = 0; lane < kWarpThreads; ++lane) largest = std::max(largest, lanes(lane));
    for (int lane = 0; lane < kWarpThreads; ++lane) lanes(lane) = largest;
  });
  return value;
}

bool elect_one() {
  require_sm90("elect.sync");
  bool elected = false;
  converge("elect.sync", elected, [](const auto& lanes) { lanes(std::countr_zero(this_thread().warp->live)) = true; });
  return elected;
}

void sync_warp() {
  converge("bar.warp.sync", [] {});
}

void sync_block() { sync_named(0, std::nullopt); }

void sync_threads(int id, int threads) { sync_named(id, warps_at_barrier(id, threads)); }
void arrive_threads(int id, int threads) { sync_named(id, warps_at_barrier(id, threads), false); }

void cluster_arrive() {
  require_sm90("barrier.cluster");
  Thread& thread = this_thread();
  if (thread.cluster_arrivals++ != thread.cluster_waits) fail("arrives at the cluster barrier twice without waiting");
  this_cluster().arrive();
}

void cluster_wait() {
  require_sm90("barrier.cluster");
  Thread& thread = this_thread();
  Cluster& cluster = this_cluster();
  if (++thread.cluster_waits != thread.cluster_arrivals) fail("waits at the cluster barrier without having arrived");
  cluster.barrier_sleepers.wait_until(
      [&] { return cluster.phase >= thread.cluster_waits; },
      [&] { return concat("the cluster barrier, which lacks ", cluster.missing_arrivals, " threads"); });
  thread.block->cluster_waits = std::max(thread.block->cluster_waits, thread.cluster_waits);
}

void wait_for_previous_grid() {
  Cluster& cluster = this_cluster();
  if (!cluster.launch.grid.overlap) return;
  cluster.grid_sleepers.wait_until([&] { return cluster.previous_grid_ended; },
                                   [] { return std::string("the previous grid"); });
  this_block().waited_for_previous_grid = true;
}

void let_next_grid_start() {
  this_block().triggered = true;
  if (!has_waited()) this_cluster().launch.stream.note_early_trigger();
}

}  // namespace hotgemm::ptx
