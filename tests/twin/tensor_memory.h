// A block's tensor memory, and the tcgen05 work that a thread has under way.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <vector>

namespace hotgemm::twin {

struct TensorMemory {
  static constexpr int kLanes = 128, kColumns = 512;

  // Times are those of the block's clock.
  struct Column {
    int running_mmas = 0;
    int readers = 0;  // threads that have loaded from it, and not yet waited and fenced
    uint64_t written = 0, released = 0;
  };

  std::vector<float> cells;  // as [column][lane], from the first allocation on
  std::vector<Column> columns;
  std::map<int, int> allocations;  // their columns, by the first
  int latest_size = kColumns;
  bool relinquished = false;
};

struct Tcgen05Work {
  std::list<std::function<void()>> queue;  // multiplications and commits, which finish in this order
  size_t issued = 0, finished = 0;
  std::vector<std::function<void()>> loads;  // that have not been waited for
  std::vector<int> loading, loaded;          // their columns, and those of the others since the last fence
  uint64_t fence_after_sync = 0;
};

// A warp starts to load from tensor memory at `address`. Each lane says where its registers lie, relative to that.
struct TensorMemoryRead {
  float* to;
  int lane, column;
};
void load_tensor_memory(uint32_t address, const std::vector<TensorMemoryRead>& reads);

}  // namespace hotgemm::twin
