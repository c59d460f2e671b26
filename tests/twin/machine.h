// The state of one running cluster, and the scheduler that interleaves its warps with its asynchronous work.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <hotgemm/ptx.cuh>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "launch/driver.h"
#include "plan/error.h"
#include "stream.h"
#include "tensor_memory.h"

namespace hotgemm::twin {

struct Block;
struct Thread;
struct Warp;

// Ends the launch, naming the running thread if there is one.
[[noreturn]] void fail_with(const std::string& message);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  fail_with(concat(parts...));
}

// Says what a sleeping thread waits for, should it never wake.
using Reason = std::function<std::string()>;

// The threads that wait for one thing to change.
class Sleepers {
 public:
  template <class Done, class Describe>
  void wait_until(const Done& done, const Describe& describe) {
    while (!done()) sleep(std::cref(describe));
  }
  void wake_all();

 private:
  void sleep(const Reason& reason);
  std::vector<Thread*> threads_;
};

// Counts operations as they are issued, committed in groups and finished: cp.async, TMA stores and wgmma.
struct CommitGroups {
  void commit() { ends.push_back(issued); }
  // How many operations must have finished for at most `pending` groups to be left.
  [[nodiscard]] size_t due(size_t pending) const { return ends.size() > pending ? ends[ends.size() - 1 - pending] : 0; }

  size_t issued = 0, finished = 0;
  std::vector<size_t> ends;
};

struct Copy {
  SharedAddress to;
  const void* from;
  int bytes;
  int written = 16;  // zeros follow the bytes that are read
};

struct Thread {
  Block* block = nullptr;
  Warp* warp = nullptr;
  Fiber* fiber = nullptr;
  int index = 0;
  bool started = false, exited = false;
  const Reason* asleep = nullptr;

  int cluster_arrivals = 0, cluster_waits = 0;
  uint64_t proxy_fence = 0;              // when it last ran one
  std::vector<uint32_t> unfenced_reads;  // the chunks of shared memory that it has read since
  bool wgmma_fenced = false;
  CommitGroups copy_groups, store_groups, wgmma_groups;
  std::vector<Copy> copies;
  std::vector<std::function<void()>> stores;
  Tcgen05Work tcgen05;

  [[nodiscard]] int lane() const { return index % kWarpThreads; }
};

struct Warp {
  Thread* lanes = nullptr;
  uint32_t live = 0, ready = 0;  // masks of lanes
  uint64_t priority = 0;
  int registers = 0;

  // The warp-wide instruction that lanes are gathering at.
  const char* instruction = nullptr;
  uint32_t gathered = 0;
  std::array<void*, kWarpThreads> operands{};
  const Thread* executor = nullptr;
  int executed = 0;
  Sleepers sleepers;
};

struct Wgmma {
  WgmmaShape shape{};
  bool from_registers = false;
  int threads = 0;                    // that have issued it
  uint64_t proxy_fence = UINT64_MAX;  // the earliest of their latest ones
  std::array<void*, kWarpgroupThreads> d{};
  std::array<const uint4*, kWarpgroupThreads> a{};
  std::array<uint4, kWarpgroupThreads> a_at_issue{};
};

struct Warpgroup {
  std::deque<Wgmma> in_flight;
  size_t finished = 0;
  Sleepers sleepers;
};

struct NamedBarrier {
  int arrived = 0, expected = 0;  // in warps
  int phase = 0;
  Sleepers sleepers;
};

struct Mbarrier {
  void arrive();
  void count_bytes(int landed);

  uint32_t offset = 0;
  int arrivals = 0;
  int missing_arrivals = 0, missing_bytes = 0;
  int phase = 0;
  const Warp* initializer = nullptr;
  int cluster_phase = 0;  // the phase of the cluster barrier that shows it to other blocks
  bool fenced = false;
  Sleepers sleepers;
};

// The ordinary accesses to 16 bytes of shared memory. TMA and wgmma work through another proxy, so a proxy fence must
// come between: in the thread that made the access, or in the one of its block that starts the asynchronous work.
struct Accesses {
  int writer = -1;
  uint64_t written = 0, read = 0;  // when, at the latest
  int unfenced_reads = 0;
};

struct Block {
  int index = 0, rank = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  int live_warps = 0;

  std::vector<std::byte> shared;
  std::vector<Accesses> accesses;
  uint64_t clock = 0;  // counts accesses and proxy fences
  std::deque<Mbarrier> mbarriers;
  std::array<NamedBarrier, 16> named_barriers;
  int incoming_copies = 0;
  int cluster_waits = 0;  // the most that any of its threads has passed
  bool waited_for_previous_grid = false, triggered = false;
  TensorMemory tensor_memory;
  int free_registers = 0;  // for each lane of one warp
  Sleepers register_sleepers;
};

struct Launch {
  const Device& device;
  const driver::Kernel& kernel;
  const void* params;
  driver::Grid grid;
  std::mt19937_64& random;
  Stream& stream;
};

class Cluster {
 public:
  Cluster(const Launch& of, int first_block);

  // Returns when every thread has exited. Throws `Error` at the first broken rule, or a deadlock.
  void run();

  // Does `work` at some later time, often only when no thread can go on without it.
  void later(std::function<void()> work) { pending_.push_back(std::move(work)); }
  void wake(Thread& thread);
  void arrive();

  const Launch& launch;
  std::vector<Block> blocks;
  int live_threads = 0;

  int phase = 0, missing_arrivals = 0;  // of barrier.cluster
  Sleepers barrier_sleepers;
  bool previous_grid_ended = false;
  Sleepers grid_sleepers;

 private:
  static void run_thread();
  void exit_thread(Thread& thread);
  void schedule();
  void run_warp();
  void finish_some_work();
  [[nodiscard]] std::string describe_sleepers() const;
  size_t pick(size_t choices) { return launch.random() % choices; }

  std::vector<Warp*> ready_;
  std::vector<std::function<void()>> pending_;
  size_t contenders_ = 1, patience_ = 0;
};

// Launches take turns, so one thread of one cluster runs at a time.
struct Running {
  Cluster* cluster = nullptr;
  Thread* thread = nullptr;
  std::optional<std::string> failure;
};
inline Running running;

inline Cluster& this_cluster() { return *running.cluster; }
inline Thread& this_thread() { return *running.thread; }
inline Block& this_block() { return *running.thread->block; }

// Whether the running block knows that the previous grid has ended.
inline bool has_waited() { return !this_cluster().launch.grid.overlap || this_block().waited_for_previous_grid; }

// Lets other threads run first.
void yield();

// Sleeps until the scheduler has done `work`.
void wait_for_work(const std::function<void()>& work);

void require_sm90(const char* instruction);  // or any later card
void require_hopper(const char* instruction);
void release_if_complete(NamedBarrier& barrier, int warps);

// Gathers the live lanes of the warp, each with its operands. The last to come runs `execute` for them all.
template <class Operands, class Execute>
void converge(const char* instruction, Operands& operands, const Execute& execute) {
  Warp& warp = *this_thread().warp;
  if (warp.gathered != 0 && warp.instruction != instruction && std::strcmp(warp.instruction, instruction) != 0) {
    fail("reached ", instruction, " while other lanes of its warp are at ", warp.instruction);
  }
  warp.instruction = instruction;
  warp.gathered |= 1U << this_thread().lane();
  warp.operands[this_thread().lane()] = &operands;

  const int executed = warp.executed;
  warp.sleepers.wait_until([&] { return warp.executed != executed || (warp.gathered == warp.live && !warp.executor); },
                           [&] { return concat("the rest of the warp at ", instruction); });
  if (warp.executed != executed) return;

  warp.executor = &this_thread();
  execute([&](int lane) -> Operands& {
    if ((warp.live >> lane & 1) == 0) fail(instruction, " needs lane ", lane, ", which has exited");
    return *static_cast<Operands*>(warp.operands[lane]);
  });
  warp.executor = nullptr;
  warp.gathered = 0;
  ++warp.executed;
  warp.sleepers.wake_all();
  yield();
}

template <class Execute>
void converge(const char* instruction, const Execute& execute) {
  int nothing = 0;
  converge(instruction, nothing, [&](const auto& /*lanes*/) { execute(); });
}

}  // namespace hotgemm::twin
