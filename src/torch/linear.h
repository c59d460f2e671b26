// The operators behind `linear`: one that allocates its result, one that writes `out`, and one that explains.
#pragma once

#include <string>

#include "stack.h"
#include "tensors.h"

namespace hotgemm::binding {

enum class Storage : uint8_t { kDense, kPacked };

// The arguments that the three share. They follow `out`, which follows `card`.
std::string linear_arguments(Storage storage);

template <Storage kStorage>
struct Linear {
  static Tensor returning(Stack& stack);
  static void writing(Stack& stack);
  static std::string explaining(Stack& stack);
};

extern template struct Linear<Storage::kDense>;
extern template struct Linear<Storage::kPacked>;

}  // namespace hotgemm::binding
