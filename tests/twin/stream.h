// The kernels that may still be running when another starts early, and what they write. The twin runs each to its end,
// so this is all that it knows of their overlap.
#pragma once

#include <cstdint>
#include <unordered_set>

namespace hotgemm::twin {

class Stream {
 public:
  // A kernel that triggered only after its wait leaves no earlier one running.
  void begin_kernel(bool overlaps) {
    if (!overlaps || !triggered_early_) {
      unknown_kernel_runs_ = false;
      unfinished_writes_.clear();
    }
    if (overlaps) unfinished_writes_.merge(writes_);
    writes_.clear();
    triggered_early_ = false;
  }

  void note_write(uintptr_t address) { writes_.insert(address / kGranule); }
  void note_early_trigger() { triggered_early_ = true; }

  [[nodiscard]] bool triggered_early() const { return triggered_early_; }
  [[nodiscard]] bool may_be_unwritten(uintptr_t address) const {
    return unknown_kernel_runs_ || unfinished_writes_.contains(address / kGranule);
  }

 private:
  static constexpr uintptr_t kGranule = 16;

  // A stream starts behind somebody else's kernel, which may be writing anything.
  bool unknown_kernel_runs_ = true, triggered_early_ = true;
  std::unordered_set<uintptr_t> writes_, unfinished_writes_;
};

}  // namespace hotgemm::twin
