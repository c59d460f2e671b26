// Tensor memory and the tcgen05 instructions of single blocks, from section 9.7.16 of the PTX ISA.
#include <algorithm>
#include <bit>
#include <hotgemm/ptx/tcgen05.cuh>
#include <span>
#include <utility>

#include "memory.h"
#include "tensor_core.h"

namespace hotgemm::twin {
namespace {

constexpr int kLanes = TensorMemory::kLanes;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tcgen05Work& this_work() {
  const int capability = this_cluster().launch.device.capability;
  if (capability / 10 != 10) fail("tcgen05 traps on sm_", capability);
  return this_thread().tcgen05;
}

// An instruction that every lane of a warp must give with the same operands. The last to come runs `execute`.
template <class Execute>
void as_a_warp(const char* instruction, std::array<uint32_t, 2> operands, const Execute& execute) {
  this_work();
  converge(instruction, operands, [&](const auto& lanes) {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      if (lanes(lane) != operands) fail("the lanes of a warp disagree on the operands of ", instruction);
    }
    execute(this_block().tensor_memory);
  });
}

std::span<TensorMemory::Column> allocated(const char* instruction, int first, int count) {
  TensorMemory& memory = this_block().tensor_memory;
  const auto holds = [&](const auto& each) { return each.first <= first && first + count <= each.first + each.second; };
  if (std::ranges::none_of(memory.allocations, holds)) {
    fail(instruction, " touches columns ", first, " to ", first + count - 1,
         " of tensor memory, which are not allocated");
  }
  return std::span(memory.columns).subspan(first, count);
}

void require_no_readers(const char* instruction, const TensorMemory::Column& column) {
  if (column.readers > 0) {
    fail(instruction, " takes columns that were loaded with no wait and tcgen05_fence_before_sync after it");
  }
}

// Table 42 of the ISA, as far as the library uses it.
struct Instruction {
  explicit Instruction(uint32_t bits)
      : type((bits >> 7 & 7) == 0 ? Type::kF16 : Type::kBf16), n(static_cast<int>(bits >> 17 & 63) * 8) {
    const uint32_t a_type = bits >> 7 & 7, b_type = bits >> 10 & 7, m = (bits >> 24 & 31) * 16;
    if ((bits & 0xE081'E04F) != 0) fail("an instruction descriptor has reserved or unmodelled bits set");
    if ((bits >> 4 & 3) != 1 || a_type > 1 || a_type != b_type)
      fail("an instruction descriptor has types that are not modelled");
    // The ISA allows any multiple of 8 here, but DeepGEMM demands 16.
    if (m != kLanes || n < 16 || n > 256 || n % 16 != 0) fail("there is no tcgen05.mma of ", m, " by ", n, " here");
  }

  Type type;
  int n;
};

// Table 40. Without its version, and in the swizzles that both have, it is a descriptor of wgmma.
uint64_t as_for_wgmma(uint64_t descriptor) {
  if ((descriptor >> 46 & 7) != 1) fail("a tcgen05 descriptor lacks its fixed bits");
  const uint64_t bits = descriptor & ~(uint64_t{1} << 46);
  if ((bits & ~0xc0003fff'3fff3fffULL) != 0) fail("a tcgen05 descriptor has reserved or unmodelled bits set");
  return bits;
}

void enqueue(std::function<void()> work) {
  this_work().queue.push_back(std::move(work));
  ++this_work().issued;
}

}  // namespace

void load_tensor_memory(uint32_t address, const std::vector<TensorMemoryRead>& reads) {
  as_a_warp("tcgen05.ld", {address, 0}, [](TensorMemory& /*memory*/) {});
  Tcgen05Work& work = this_work();
  const int warp = this_thread().index / kWarpThreads;
  for (const TensorMemoryRead& read : reads) {
    const int lane = static_cast<int>(address >> 16) + read.lane,
              column = static_cast<int>(address & 0xffff) + read.column;
    if (lane / kWarpThreads != warp % 4) fail("warp ", warp, " cannot reach lane ", lane, " of tensor memory");
    TensorMemory::Column& state = allocated("tcgen05.ld", column, 1)[0];
    if (state.running_mmas > 0) fail("tcgen05.ld reads a column that a tcgen05.mma is still writing");
    if (work.fence_after_sync < state.written)
      fail("tcgen05.ld has no tcgen05_fence_after_sync since the sums were done");
    ++state.readers;
    work.loading.push_back(column);
    *read.to = kNan;
    work.loads.emplace_back(
        [to = read.to, from = &this_block().tensor_memory.cells[column * kLanes + lane]] { *to = *from; });
  }
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

using namespace twin;

// The columns lie anywhere, as they would beside another block's.
void tmem_allocate(SharedAddress result, int columns) {
  const auto size = static_cast<uint32_t>(columns);
  as_a_warp("tcgen05.alloc", {result, size}, [&](TensorMemory& memory) {
    if (columns < 32 || !std::has_single_bit(size) || columns > memory.latest_size) {
      fail("tcgen05.alloc takes a power of two from 32 to ", memory.latest_size, " columns, not ", columns);
    }
    if (memory.relinquished) fail("tcgen05.alloc follows tcgen05.relinquish_alloc_permit");
    if (this_block().triggered)
      fail("tcgen05.alloc follows let_next_grid_start, so the next kernel may hold the columns");
    std::vector<int> places;
    for (int first = 0; first < TensorMemory::kColumns; first += columns) {
      const auto overlaps = [&](const auto& each) { return each.first <= first && first < each.first + each.second; };
      if (std::ranges::none_of(memory.allocations, overlaps)) places.push_back(first);
    }
    if (places.empty()) fail("tcgen05.alloc waits for columns that its own block holds");
    const int first = places[this_cluster().launch.random() % places.size()];
    memory.cells.resize(size_t{kLanes} * TensorMemory::kColumns, kNan);
    memory.columns.resize(TensorMemory::kColumns);
    memory.allocations[first] = memory.latest_size = columns;
    store_shared(result, first);
  });
}

void tmem_relinquish() {
  as_a_warp("tcgen05.relinquish_alloc_permit", {}, [](TensorMemory& memory) { memory.relinquished = true; });
}

void tmem_free(uint32_t address, int columns) {
  as_a_warp("tcgen05.dealloc", {address, static_cast<uint32_t>(columns)}, [&](TensorMemory& memory) {
    const auto found = memory.allocations.find(static_cast<int>(address));
    if (found == memory.allocations.end() || found->second != columns) fail("tcgen05.dealloc names no allocation");
    for (const TensorMemory::Column& column : allocated("tcgen05.dealloc", found->first, columns)) {
      if (column.running_mmas > 0) fail("tcgen05.dealloc frees a column that a tcgen05.mma is still writing");
      require_no_readers("tcgen05.dealloc", column);
    }
    std::ranges::fill(std::span(memory.cells).subspan(address * kLanes, columns * kLanes), kNan);
    memory.allocations.erase(found);
  });
}

// Only notes the operands. Nothing is read or written until a commit after it finishes.
void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  const uint64_t fence_after_sync = this_work().fence_after_sync;
  const Instruction decoded(instruction);
  const WgmmaShape shape{decoded.type, decoded.n, as_for_wgmma(a), as_for_wgmma(b), false, false, accumulate};
  if (d >> 16 != 0) fail("a tcgen05.mma of 128 rows starts at lane 0");
  const std::span columns = allocated("tcgen05.mma", static_cast<int>(d), decoded.n);
  for (TensorMemory::Column& column : columns) {
    require_no_readers("tcgen05.mma", column);
    if (fence_after_sync < column.released)
      fail("tcgen05.mma has no tcgen05_fence_after_sync since its columns were loaded");
    ++column.running_mmas;
  }
  enqueue([=, &block = this_block(), proxy_fence = this_thread().proxy_fence] {
    multiply_into_columns(block, shape, proxy_fence, kLanes, &block.tensor_memory.cells[d * kLanes]);
    ++block.clock;
    for (TensorMemory::Column& column : columns) {
      --column.running_mmas;
      column.written = block.clock;
    }
  });
}

void tcgen05_commit(SharedAddress barrier) {
  enqueue([place = local(barrier)] { place.mbarrier().arrive(); });
  this_cluster().later([&work = this_work(), due = this_work().issued] {
    for (; work.finished < due; ++work.finished, work.queue.pop_front()) work.queue.front()();
  });
}

void tcgen05_fence_before_sync() {
  Block& block = this_block();
  for (const int index : std::exchange(this_work().loaded, {})) {
    TensorMemory::Column& column = block.tensor_memory.columns[index];
    --column.readers;
    column.released = ++block.clock;
  }
}

void tcgen05_fence_after_sync() { this_work().fence_after_sync = ++this_block().clock; }

void tmem_load(float (&d)[2][4], uint32_t address) {
  const int lane = this_thread().lane();
  std::vector<TensorMemoryRead> reads(8);
  for (int i = 0; i < 8; ++i) reads[i] = {&d[i / 4][i % 4], lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2};
  load_tensor_memory(address, reads);
}

void tmem_load_wait() {
  as_a_warp("tcgen05.wait::ld", {}, [](TensorMemory& /*memory*/) {});
  Tcgen05Work& work = this_work();
  for (const auto& load : std::exchange(work.loads, {})) load();
  for (const int column : std::exchange(work.loading, {})) work.loaded.push_back(column);
}

}  // namespace hotgemm::ptx
