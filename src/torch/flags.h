// A call's switches travel as one integer, because each argument of an operator costs host time.
#pragma once

#include <hotgemm/hotgemm.h>

#include <cstdint>

#include "tensors.h"

namespace hotgemm::binding {

// python/hotgemm/_options.py sets the same bits.
class Flags {
 public:
  explicit Flags(int64_t bits) : bits_(static_cast<uint64_t>(bits)) {}

  [[nodiscard]] Dtype result_dtype(Dtype input) const {
    if (has(kFloatResult)) return Dtype::Float;
    if (has(kHalfResult)) return Dtype::Half;
    return has(kBfloatResult) ? Dtype::BFloat16 : input;
  }

  [[nodiscard]] bool interleaved() const { return has(kInterleaved); }

  [[nodiscard]] hotgemm_options options() const {
    hotgemm_options options = HOTGEMM_OPTIONS_INIT;
    options.sm_limit = static_cast<int32_t>(bits_ >> kSmLimitShift);
    options.portable = has(kPortable) ? 1 : 0;
    options.batch_invariant = has(kBatchInvariant) ? 1 : 0;
    options.constant_weight = has(kConstantWeight) ? 1 : 0;
    options.allow_tf32 = has(kAllowTf32) ? 1 : 0;
    return options;
  }

 private:
  static constexpr uint64_t kPortable = 1, kBatchInvariant = 2, kConstantWeight = 4, kAllowTf32 = 8, kFloatResult = 16,
                            kInterleaved = 32, kHalfResult = 64, kBfloatResult = 128;
  static constexpr unsigned kSmLimitShift = 8;

  [[nodiscard]] bool has(uint64_t bit) const { return (bits_ & bit) != 0; }

  uint64_t bits_;
};

}  // namespace hotgemm::binding
