// The bytes that a strided matrix touches, for finding overlaps.
#pragma once

#include <hotgemm/hotgemm.h>

#include <array>

namespace hotgemm {

class Footprint {
 public:
  static Footprint of(const hotgemm_matrix& matrix, const std::array<int64_t, 3>& sizes);
  static Footprint of_bytes(const void* data, int64_t bytes);

  [[nodiscard]] bool empty() const { return bytes_ == 0; }

  // Both tests may report an overlap that is not there, but never for slices of one dense array, side by side or
  // interleaved.
  [[nodiscard]] bool overlaps_itself() const;
  [[nodiscard]] bool overlaps(const Footprint& other) const;

 private:
  struct Dimension {
    int64_t stride, last;  // in bytes, and the last index; both 0 where there is one entry
  };

  // How far the footprint reaches once all multiples of `period` are taken out of its strides.
  [[nodiscard]] int64_t width_within(int64_t period) const;

  int64_t begin_ = 0, bytes_ = 0, element_bytes_ = 0;
  std::array<Dimension, 3> dimensions_{};  // by ascending stride
};

}  // namespace hotgemm
