// mbarriers. Their state is kept beside shared memory; the eight bytes hold its index, so overwriting them is noticed.
#include "memory.h"

namespace hotgemm::twin {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;
constexpr uint64_t kFirstHandle = 0xffffffff'ffba0000;

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
  barrier.sleepers.wake_all();
}

std::string describe(const Mbarrier& barrier) {
  return concat("the mbarrier at shared offset ", barrier.offset - kSharedStart, ", whose phase ", barrier.phase,
                " lacks ", barrier.missing_arrivals, " of ", barrier.arrivals, " arrivals and ", barrier.missing_bytes,
                " bytes");
}

}  // namespace

Mbarrier& Place::mbarrier() const {
  uint64_t handle = 0;
  std::memcpy(&handle, bytes(sizeof(handle), sizeof(handle)), sizeof(handle));
  if (handle - kFirstHandle >= block.mbarriers.size()) {
    fail("the mbarrier at shared offset ", offset - kSharedStart, " of block ", block.index,
         " has not been initialized, or has been overwritten");
  }
  Mbarrier& barrier = block.mbarriers[handle - kFirstHandle];
  if (running.thread && &block != &this_block() && this_block().cluster_waits <= barrier.cluster_phase) {
    fail("touches an mbarrier of block ", block.index, " with no cluster barrier after its init");
  }
  return barrier;
}

void Mbarrier::arrive() {
  if (missing_arrivals == 0) fail("one arrival too many at ", describe(*this));
  --missing_arrivals;
  end_phase_if_complete(*this);
}

void Mbarrier::count_bytes(int landed) {
  missing_bytes -= landed;
  end_phase_if_complete(*this);
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

using namespace twin;

void barrier_init(SharedAddress barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kMaxCount) fail("an mbarrier cannot count ", arrivals, " arrivals");
  const Place place = local(barrier);
  const uint64_t handle = kFirstHandle + place.block.mbarriers.size();
  std::memcpy(place.bytes(sizeof(handle), sizeof(handle)), &handle, sizeof(handle));
  Mbarrier& state = place.block.mbarriers.emplace_back();
  state.offset = place.offset;
  state.arrivals = state.missing_arrivals = arrivals;
  state.initializer = this_thread().warp;
  state.cluster_phase = this_thread().cluster_arrivals;
}

void fence_barrier_init() {
  require_sm90("fence.mbarrier_init");
  for (Mbarrier& barrier : this_block().mbarriers) barrier.fenced |= barrier.initializer == this_thread().warp;
}

void barrier_arrive(SharedAddress barrier) { local(barrier).mbarrier().arrive(); }

void barrier_arrive(ClusterAddress barrier) {
  require_sm90("mbarrier.arrive.shared::cluster");
  yield();  // gives the other block its chance to leave too early
  remote(barrier).mbarrier().arrive();
}

void barrier_expect(SharedAddress barrier, int bytes) {
  require_sm90("mbarrier.arrive.expect_tx");
  if (bytes < 0 || bytes > kMaxCount) fail("an mbarrier cannot expect ", bytes, " bytes");
  Mbarrier& state = local(barrier).mbarrier();
  state.missing_bytes += bytes;
  state.arrive();
}

void barrier_wait(SharedAddress barrier, int parity) {
  require_sm90("mbarrier.try_wait");
  if (parity != 0 && parity != 1) fail("a parity is 0 or 1, not ", parity);
  Mbarrier& state = local(barrier).mbarrier();
  state.sleepers.wait_until([&] { return state.phase % 2 != parity; }, [&] { return describe(state); });
}

}  // namespace hotgemm::ptx
