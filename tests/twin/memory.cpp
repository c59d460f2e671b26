// Loads, stores, cp.async, st.async, ldmatrix and stmatrix.
#include "memory.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

namespace hotgemm::twin {
namespace {

constexpr uint32_t kOffsetMask = (1U << kRankShift) - 1;

// Records a write of at most one chunk by `thread`, which TMA and wgmma must not read before that thread's next fence.
std::byte* written_by(const Thread& thread, Place place, size_t bytes, size_t alignment) {
  std::byte* data = place.bytes(bytes, alignment);
  place.accesses().writer = thread.index;
  place.accesses().written = ++place.block.clock;
  return data;
}

// Records a read likewise, which TMA must not overwrite before a fence.
const std::byte* read_by(Thread& thread, Place place, size_t bytes, size_t alignment) {
  const std::byte* data = place.bytes(bytes, alignment);
  place.accesses().read = ++place.block.clock;
  ++place.accesses().unfenced_reads;
  thread.unfenced_reads.push_back(place.chunk());
  return data;
}

// Lets a thread's first `count` copies land.
void land_copies(Thread& thread, size_t count) {
  for (size_t& finished = thread.copy_groups.finished; finished < count; ++finished) {
    const Copy& copy = thread.copies[finished];
    std::byte* to = written_by(thread, {*thread.block, copy.to & kOffsetMask}, copy.written, copy.written);
    std::fill_n(to, copy.written, std::byte{0});
    std::copy_n(static_cast<const std::byte*>(copy.from), copy.bytes, to);
  }
}

void start_copy(const Copy& copy) {
  if (copy.bytes < 0 || copy.bytes > copy.written) fail("cp.async cannot read ", copy.bytes, " bytes");
  if (copy.bytes > 0) check_global(copy.from, copy.bytes, copy.written, Direction::kRead);
  std::fill_n(local(copy.to).bytes(copy.written, copy.written), copy.written, kPoison);
  this_thread().copies.push_back(copy);
  ++this_thread().copy_groups.issued;
}

// One lane's operands of ldmatrix or stmatrix.
struct MatrixLane {
  SharedAddress row;
  std::array<std::array<uint16_t, 2>, 4> pairs;
};

// The register half that holds `column` of the row whose address `lane` gave.
template <class Lanes>
uint16_t& matrix_element(const Lanes& lanes, int lane, int column, bool transpose) {
  int row = lane % 8;
  if (transpose) std::swap(row, column);
  return lanes(4 * row + column / 2).pairs[lane / 8][column % 2];
}

}  // namespace

Place local(SharedAddress address) {
  Block& block = this_block();
  if (std::cmp_not_equal(address >> kRankShift, block.rank)) fail("shared address ", address, " is out of bounds");
  return {block, address & kOffsetMask};
}

Place remote(ClusterAddress address) {
  const auto bits = static_cast<uint32_t>(address);
  std::vector<Block>& blocks = this_cluster().blocks;
  if (bits >> kRankShift >= blocks.size()) fail("a cluster of ", blocks.size(), " has no rank ", bits >> kRankShift);
  Block& block = blocks[bits >> kRankShift];
  if (block.live_warps == 0) fail("touches block ", block.index, ", which has exited");
  if (&block != &this_block() && this_block().cluster_waits == 0) {
    fail("touches block ", block.index, " before a cluster barrier has shown that it has started");
  }
  return {block, bits & kOffsetMask};
}

const std::byte* Place::async_chunk(const char* reader, uint64_t fence) const {
  const std::byte* data = bytes(kChunkBytes, kChunkBytes);
  const Accesses& last = accesses();
  if (last.writer >= 0 && std::max(block.threads[last.writer].proxy_fence, fence) < last.written) {
    fail(reader, " reads shared offset ", offset - kSharedStart, ", which thread ", last.writer, " of block ",
         block.index, " wrote with no fence_async_proxy after it");
  }
  return data;
}

void Place::check_async_overwrite(int count) const {
  const uint64_t fence = &block == &this_block() ? this_thread().proxy_fence : 0;
  for (uint32_t i = chunk(); i < chunk() + count / kChunkBytes; ++i) {
    if (block.accesses[i].unfenced_reads > 0 && fence < block.accesses[i].read) {
      fail("TMA overwrites shared offset ", i * kChunkBytes, " of block ", block.index,
           ", which was read with no fence_async_proxy after it");
    }
  }
}

void send(Place to, int bytes, Place barrier, std::function<void()> write) {
  if (&to.block != &barrier.block) fail("the data and its mbarrier are in different blocks");
  if (!barrier.mbarrier().fenced) fail("counts bytes on an mbarrier with no fence_barrier_init after its init");
  std::fill_n(to.bytes(bytes, kChunkBytes), bytes, kPoison);
  for (Accesses& last : std::span(&to.accesses(), bytes / kChunkBytes)) last.writer = -1;
  ++to.block.incoming_copies;
  this_cluster().later([=, write = std::move(write)] {
    write();
    --to.block.incoming_copies;
    barrier.mbarrier().count_bytes(bytes);
  });
}

void check_global(const void* address, size_t bytes, size_t alignment, Direction direction) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const bool write = direction == Direction::kWrite;
  const char* verb = write ? "writes " : "reads ";
  if ((begin & (alignment - 1)) != 0) fail(verb, "global address ", address, ", which is not aligned to ", alignment);

  bool allowed = declared_ranges.empty();
  bool constant = false;
  for (const Range& range : declared_ranges) {
    if (begin < range.begin || begin + bytes > range.end) continue;
    allowed |= !write || range.access == HOTGEMM_TWIN_OUTPUT;
    constant |= range.access == HOTGEMM_TWIN_CONSTANT;
  }
  if (!allowed) fail(verb, bytes, " bytes at ", address, ", outside every ", write ? "output" : "operand");
  Stream& stream = this_cluster().launch.stream;
  if (!has_waited() && !constant && (write || stream.may_be_unwritten(begin))) {
    fail(verb, "global memory before wait_for_previous_grid");
  }
  if (write) stream.note_write(begin);
}

void load_shared(void* value, SharedAddress from, size_t bytes, size_t alignment) {
  std::memcpy(value, read_by(this_thread(), local(from), bytes, alignment), bytes);
}

void store_shared(SharedAddress to, const void* value, size_t bytes, size_t alignment) {
  std::memcpy(written_by(this_thread(), local(to), bytes, alignment), value, bytes);
}

void load_global(void* value, const void* from, size_t bytes, size_t alignment) {
  check_global(from, bytes, alignment, Direction::kRead);
  std::memcpy(value, from, bytes);
}

void store_global(void* to, const void* value, size_t bytes, size_t alignment) {
  check_global(to, bytes, alignment, Direction::kWrite);
  std::memcpy(to, value, bytes);
}

void copy_wait(int pending) { land_copies(this_thread(), this_thread().copy_groups.due(pending)); }

uint4 load_matrices(SharedAddress row, bool transpose) {
  MatrixLane mine{row, {}};
  converge("ldmatrix", mine, [&](const auto& lanes) {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      std::array<uint16_t, 8> values;
      Thread& reader = this_thread().warp->lanes[lane];
      std::memcpy(values.data(), read_by(reader, local(lanes(lane).row), kChunkBytes, kChunkBytes), kChunkBytes);
      for (int column = 0; column < 8; ++column) matrix_element(lanes, lane, column, transpose) = values[column];
    }
  });
  return std::bit_cast<uint4>(mine.pairs);
}

void store_matrices(SharedAddress row, uint4 v, bool transpose) {
  require_sm90("stmatrix");
  MatrixLane mine{row, std::bit_cast<decltype(MatrixLane::pairs)>(v)};
  converge("stmatrix", mine, [&](const auto& lanes) {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      std::array<uint16_t, 8> values;
      for (int column = 0; column < 8; ++column) values[column] = matrix_element(lanes, lane, column, transpose);
      const Thread& writer = this_thread().warp->lanes[lane];
      std::memcpy(written_by(writer, local(lanes(lane).row), kChunkBytes, kChunkBytes), values.data(), kChunkBytes);
    }
  });
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

using namespace twin;

SharedAddress shared_base() { return this_block().rank << kRankShift | kSharedStart; }

ClusterAddress in_block(SharedAddress address, int rank) {
  require_sm90("mapa");
  return ClusterAddress{static_cast<uint32_t>(rank) << kRankShift | local(address).offset};
}

void store_async(ClusterAddress to, float4 value, ClusterAddress barrier) {
  require_sm90("st.async");
  if (this_cluster().blocks.size() == 1) fail("st.async is illegal in a block that has no cluster");
  const Place place = remote(to);
  send(place, sizeof(value), remote(barrier),
       [=] { std::memcpy(place.bytes(sizeof(value), sizeof(value)), &value, sizeof(value)); });
}

int atomic_add_shared(SharedAddress to, int value) {
  yield();  // other warps may come first
  const int before = load_shared<int>(to);
  store_shared(to, before + value);
  return before;
}

int atomic_add_global(void* to, int value) {
  const int before = load_global<int>(to);
  store_global(to, before + value);
  return before;
}

uint4 load_streaming(const void* from) { return load_global<uint4>(from); }

void copy_async(SharedAddress to, const void* from, int bytes) { start_copy({to, from, bytes}); }
void copy_word_async(SharedAddress to, const void* from) { start_copy({to, from, 4, 4}); }

void copy_arrive(SharedAddress barrier) {
  this_cluster().later([&thread = this_thread(), count = this_thread().copy_groups.issued, place = local(barrier)] {
    land_copies(thread, count);
    place.mbarrier().arrive();
  });
}

void copy_commit() { this_thread().copy_groups.commit(); }

uint32_t transpose_matrix(uint32_t pair) {
  MatrixLane mine{0, {std::bit_cast<std::array<uint16_t, 2>>(pair)}};
  converge("movmatrix", mine, [](const auto& lanes) {
    for (int row = 0; row < 8; ++row) {
      for (int column = 0; column < row; ++column) {
        std::swap(matrix_element(lanes, row, column, false), matrix_element(lanes, row, column, true));
      }
    }
  });
  return std::bit_cast<uint32_t>(mine.pairs[0]);
}

}  // namespace hotgemm::ptx
