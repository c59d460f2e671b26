// Checked access to shared memory, its mbarriers, and global memory.
#pragma once

#include <hotgemm_twin.h>

#include "machine.h"

namespace hotgemm::twin {

// As on a GPU, a shared address has its block's rank in the top byte, and the first kilobyte is the system's.
constexpr uint32_t kRankShift = 24;
constexpr uint32_t kSharedStart = 1024;
constexpr uint32_t kChunkBytes = 16;

// Bytes of all ones are a NaN in every floating type.
constexpr std::byte kPoison{0xff};

// A place in some block's shared memory. The offset counts from the system's kilobyte, as swizzling does.
struct Place {
  Block& block;
  uint32_t offset;

  [[nodiscard]] std::byte* bytes(size_t count, size_t alignment) const {
    if (offset < kSharedStart || offset - kSharedStart + count > block.shared.size()) {
      fail(count, " bytes at shared offset ", int64_t{offset} - kSharedStart, " are out of bounds: the block has ",
           block.shared.size());
    }
    if ((offset & (alignment - 1)) != 0)
      fail("shared offset ", offset - kSharedStart, " is not aligned to ", alignment);
    return &block.shared[offset - kSharedStart];
  }

  [[nodiscard]] uint32_t chunk() const { return (offset - kSharedStart) / kChunkBytes; }
  [[nodiscard]] Accesses& accesses() const { return block.accesses[chunk()]; }

  // The 16 bytes here, for TMA or wgmma to read, started by threads that last ran a proxy fence at `fence`.
  [[nodiscard]] const std::byte* async_chunk(const char* reader, uint64_t fence) const;

  // Fails unless the running thread may have TMA overwrite `count` bytes from here on.
  void check_async_overwrite(int count) const;

  [[nodiscard]] Mbarrier& mbarrier() const;
};

Place local(SharedAddress address);
Place remote(ClusterAddress address);

// Moves each 16-byte chunk within its row of `span` bytes, by the bits of its address above 128.
constexpr uint32_t swizzled(uint32_t offset, uint32_t span) { return offset ^ (offset >> 3 & (span - kChunkBytes)); }

// Starts an asynchronous write of `bytes` to a block: they are NaN until `write` runs, and then count on the barrier.
void send(Place to, int bytes, Place barrier, std::function<void()> write);

struct Range {
  uintptr_t begin, end;
  hotgemm_twin_access access;
};
inline std::vector<Range> declared_ranges;

enum class Direction : uint8_t { kRead, kWrite };

// Fails unless the running thread may touch these bytes of global memory now.
void check_global(const void* address, size_t bytes, size_t alignment, Direction direction);

}  // namespace hotgemm::twin
