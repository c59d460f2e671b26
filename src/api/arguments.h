// The checks that every matrix of a call goes through. Each function throws `Error`.
#pragma once

#include <hotgemm/hotgemm.h>

#include <array>
#include <initializer_list>

#include "api/footprint.h"

namespace hotgemm {

// A set of hotgemm_dtypes.
class Dtypes {
 public:
  constexpr Dtypes(std::initializer_list<int> dtypes) {
    for (const int dtype : dtypes) bits_ |= bit(dtype);
  }

  [[nodiscard]] constexpr bool has(int dtype) const { return (bits_ & bit(dtype)) != 0; }

 private:
  static constexpr unsigned bit(int dtype) { return dtype > 0 && dtype <= HOTGEMM_E4M3 ? 1U << dtype : 0; }

  unsigned bits_ = 0;
};

constexpr Dtypes kFloats{HOTGEMM_F16, HOTGEMM_BF16, HOTGEMM_F32}, kHalves{HOTGEMM_F16, HOTGEMM_BF16};
constexpr Dtypes kIndices{HOTGEMM_I32, HOTGEMM_I64};

enum class Use : uint8_t {
  kRead,
  kOptional,  // read, unless its data is null
  kResidual,  // optional, and may be the output itself
  kWritten
};

struct Argument {
  const char* name;
  const hotgemm_matrix& matrix;
  std::array<int64_t, 3> sizes;
  Dtypes dtypes;
  Use use = Use::kRead;
  int64_t packed_bytes = -1;  // of a quantized weight, of whose matrix only the data counts

  [[nodiscard]] bool is_packed() const { return packed_bytes >= 0; }
  [[nodiscard]] bool is_absent() const {
    return (use == Use::kOptional || use == Use::kResidual) && matrix.data == nullptr;
  }
  [[nodiscard]] Footprint footprint() const;
};

// A view of a call's arguments.
struct Arguments {
  template <size_t kCount>
  Arguments(const std::array<Argument, kCount>& all)  // NOLINT(misc-explicit-constructor)
      : first(all.data()), last(all.data() + kCount) {}

  [[nodiscard]] const Argument* begin() const { return first; }
  [[nodiscard]] const Argument* end() const { return last; }

  const Argument *first, *last;
};

// A weight, or a stack of them, whose quantization has been checked.
Argument weight_argument(const char* name, const hotgemm_matrix& weight, const hotgemm_quantization& quantization,
                         const std::array<int64_t, 3>& sizes, int dtype, bool stacked);

void check_strides(const char* name, const hotgemm_matrix& matrix, const std::array<int64_t, 3>& sizes);

// Dtypes and strides, which is all that planning relies on.
void check_layouts(Arguments arguments);

// Null, misaligned and overlapping memory, and that there is the scratch that is `needed`.
void check_memory(Arguments arguments, const void* scratch, size_t scratch_bytes, int64_t needed);

}  // namespace hotgemm
