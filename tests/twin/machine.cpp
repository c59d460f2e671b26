#include "machine.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "memory.h"

namespace hotgemm::twin {
namespace {

constexpr int kRegistersPerSm = 65536;

// Thrown inside a thread to empty its stack, once the launch has failed.
struct Unwind : std::exception {};

void resume(Thread& thread) {
  running.thread = &thread;
  thread.fiber->resume();
  running.thread = nullptr;
}

void suspend() {
  this_thread().fiber->suspend();
  if (running.failure) throw Unwind{};
}

}  // namespace

void fail_with(const std::string& message) {
  const Thread* thread = running.thread;
  const std::string who = thread ? concat("block ", thread->block->index, ", thread ", thread->index, ": ") : "";
  throw Error(HOTGEMM_RUNTIME_ERROR, concat("twin: ", who, message));
}

void yield() {
  this_cluster().wake(this_thread());
  suspend();
}

void wait_for_work(const std::function<void()>& work) {
  this_cluster().later([&work, &thread = this_thread()] {
    work();
    this_cluster().wake(thread);
  });
  suspend();
}

void require_sm90(const char* instruction) {
  const Device& device = this_cluster().launch.device;
  if (device.capability < 90) fail(instruction, " traps on sm_", device.capability);
}

void require_hopper(const char* instruction) {
  const Device& device = this_cluster().launch.device;
  if (device.capability != 90) fail(instruction, " traps on sm_", device.capability);
}

void release_if_complete(NamedBarrier& barrier, int warps) {
  if (barrier.arrived < warps) return;
  barrier.arrived = 0;
  ++barrier.phase;
  barrier.sleepers.wake_all();
}

void Sleepers::sleep(const Reason& reason) {
  threads_.push_back(&this_thread());
  this_thread().asleep = &reason;
  suspend();
}

void Sleepers::wake_all() {
  for (Thread* thread : threads_) this_cluster().wake(*thread);
  threads_.clear();
}

Cluster::Cluster(const Launch& of, int first_block) : launch(of), blocks(of.grid.cluster) {
  const int threads = launch.grid.threads;
  const int warps = (threads + kWarpThreads - 1) / kWarpThreads;
  for (int rank = 0; Block& block : blocks) {
    block.index = first_block + rank;
    block.rank = rank++;
    block.shared.assign(launch.grid.shared_bytes, kPoison);
    block.accesses.resize(block.shared.size() / kChunkBytes + 1);
    block.threads.resize(threads);
    block.warps.resize(warps);
    block.warpgroups.resize(threads / kWarpgroupThreads);
    block.live_warps = warps;

    const uint64_t block_priority = launch.random() << 32;
    for (int index = 0; Thread& thread : block.threads) {
      Warp& warp = block.warps[index / kWarpThreads];
      thread.block = &block;
      thread.warp = &warp;
      thread.index = index++;
      thread.fiber = &Fiber::numbered(live_threads++, run_thread);
      if (thread.lane() == 0) {
        warp.lanes = &thread;
        warp.priority = block_priority | launch.random() >> 32;
        warp.registers = std::min(256, kRegistersPerSm / (warps * kWarpThreads) / 8 * 8);
      }
      warp.live |= 1U << thread.lane();
      wake(thread);
    }
  }
  missing_arrivals = live_threads;

  // Races hide under any one policy, so each cluster draws its own: from fair to strictly by priority, under which one
  // block runs far ahead, and from prompt asynchronous work to work that is put off for as long as it can be.
  contenders_ = std::array<size_t, 3>{1, 3, 64}[pick(3)];
  patience_ = std::array<size_t, 4>{4, 64, 0, 0}[pick(4)];
}

void Cluster::wake(Thread& thread) {
  thread.asleep = nullptr;
  if (thread.warp->ready == 0) ready_.push_back(thread.warp);
  thread.warp->ready |= 1U << thread.lane();
}

void Cluster::arrive() {
  if (--missing_arrivals > 0) return;
  missing_arrivals = live_threads;
  ++phase;
  barrier_sleepers.wake_all();
}

void Cluster::run() {
  running = {.cluster = this, .thread = nullptr, .failure = {}};
  try {
    schedule();
  } catch (const Error& error) {
    running.failure = error.what();
  }
  if (!running.failure) return;
  for (Block& block : blocks) {
    for (Thread& thread : block.threads) {
      if (thread.started && !thread.exited) resume(thread);
    }
  }
  throw Error(HOTGEMM_RUNTIME_ERROR, *running.failure);
}

void Cluster::schedule() {
  while (live_threads > 0 && !running.failure) {
    if (!pending_.empty() && (ready_.empty() || (patience_ != 0 && pick(patience_) == 0))) {
      finish_some_work();
    } else if (!ready_.empty()) {
      run_warp();
    } else if (!previous_grid_ended) {
      // Last of all, so that every access that does not truly follow the wait comes before it.
      previous_grid_ended = true;
      grid_sleepers.wake_all();
    } else {
      fail("deadlock", describe_sleepers());
    }
  }
}

void Cluster::finish_some_work() {
  std::swap(pending_[pick(pending_.size())], pending_.back());
  const std::function<void()> work = std::move(pending_.back());
  pending_.pop_back();
  work();
}

void Cluster::run_warp() {
  size_t chosen = pick(ready_.size());
  for (size_t i = 1; i < std::min(contenders_, 2 * ready_.size()); ++i) {
    const size_t rival = pick(ready_.size());
    if (ready_[rival]->priority > ready_[chosen]->priority) chosen = rival;
  }
  std::swap(ready_[chosen], ready_.back());
  Warp& warp = *ready_.back();
  ready_.pop_back();

  const int first_lane = static_cast<int>(pick(kWarpThreads));
  uint32_t lanes = std::rotr(std::exchange(warp.ready, 0), first_lane);
  for (; lanes != 0 && !running.failure; lanes &= lanes - 1) {
    resume(warp.lanes[(std::countr_zero(lanes) + first_lane) % kWarpThreads]);
  }
}

void Cluster::run_thread() {
  Thread& thread = this_thread();
  const Launch& launch = this_cluster().launch;
  thread.started = true;
  try {
    launch.kernel.call(launch.kernel.entry, launch.params);
    this_cluster().exit_thread(thread);
  } catch (const Error& error) {
    running.failure = error.what();
  } catch (const Unwind&) {  // NOLINT(bugprone-empty-catch): another thread has reported the failure
  }
  thread.exited = true;
}

void Cluster::exit_thread(Thread& thread) {
  Block& block = *thread.block;
  Warp& warp = *thread.warp;
  if (thread.copy_groups.finished < thread.copy_groups.issued) fail("exits with a cp.async in flight");
  if (thread.store_groups.finished < thread.store_groups.issued) fail("exits with a TMA store in flight");
  if (thread.wgmma_groups.finished < thread.wgmma_groups.issued) fail("exits with a wgmma in flight");
  if (!thread.tcgen05.queue.empty() || !thread.tcgen05.loads.empty()) fail("exits with tcgen05 work in flight");

  // Barriers among everyone stop counting on a thread that has gone.
  --live_threads;
  if (thread.cluster_arrivals <= phase) arrive();
  warp.live &= ~(1U << thread.lane());
  if (warp.gathered == warp.live) warp.sleepers.wake_all();
  if (warp.live != 0) return;
  release_if_complete(block.named_barriers[0], --block.live_warps);
  if (block.live_warps > 0) return;

  if (!block.tensor_memory.allocations.empty()) fail("the block exits without freeing its tensor memory");
  if (block.incoming_copies > 0) fail("the block exits with copies into its shared memory in flight");
  if (launch.grid.overlap && !block.waited_for_previous_grid) fail("the block exits without wait_for_previous_grid");
}

std::string Cluster::describe_sleepers() const {
  std::string text;
  for (const Block& block : blocks) {
    // A warp whose last lane waits for something on behalf of the others is listed as waiting for that.
    const auto reason_of = [](const Thread& thread) -> std::string {
      if (thread.exited) return "exited";
      return "waiting for " + (*(thread.warp->executor ? thread.warp->executor : &thread)->asleep)();
    };
    for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
      const std::string reason = reason_of(block.threads[first]);
      while (end < block.threads.size() && reason_of(block.threads[end]) == reason) ++end;
      text += concat("\n  block ", block.index, ", threads ", first, "-", end - 1, ": ", reason);
    }
  }
  return text;
}

}  // namespace hotgemm::twin
