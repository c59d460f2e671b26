#include "api/footprint.h"

#include <algorithm>

#include "kernels/params.h"

namespace hotgemm {

Footprint Footprint::of(const hotgemm_matrix& matrix, const std::array<int64_t, 3>& sizes) {
  if (std::min({sizes[0], sizes[1], sizes[2]}) == 0) return {};
  Footprint footprint = of_bytes(matrix.data, bytes_of_any(matrix.dtype));
  const std::array<int64_t, 3> strides{matrix.batch_stride, matrix.row_stride, matrix.column_stride};
  for (int i = 0; i < 3; ++i) {
    if (sizes.at(i) == 1) continue;
    const Dimension dimension{strides.at(i) * footprint.element_bytes_, sizes.at(i) - 1};
    footprint.dimensions_.at(i) = dimension;
    footprint.bytes_ += dimension.stride * dimension.last;
  }
  std::sort(footprint.dimensions_.begin(), footprint.dimensions_.end(),
            [](const Dimension& a, const Dimension& b) { return a.stride < b.stride; });
  return footprint;
}

Footprint Footprint::of_bytes(const void* data, int64_t bytes) {
  Footprint footprint;
  footprint.begin_ = reinterpret_cast<intptr_t>(data);
  footprint.bytes_ = footprint.element_bytes_ = bytes;
  return footprint;
}

bool Footprint::overlaps_itself() const {
  int64_t inner_bytes = element_bytes_;
  for (const auto& [stride, last] : dimensions_) {
    if (last > 0 && stride < inner_bytes) return true;
    inner_bytes += stride * last;
  }
  return false;
}

int64_t Footprint::width_within(int64_t period) const {
  int64_t width = element_bytes_;
  for (const auto& [stride, last] : dimensions_) width += stride % period * last;
  return width;
}

bool Footprint::overlaps(const Footprint& other) const {
  if (empty() || other.empty() || begin_ + bytes_ <= other.begin_ || other.begin_ + other.bytes_ <= begin_)
    return false;
  // Two footprints are apart if they keep to different parts of some period, as columns of one array do.
  const auto apart_within = [&](const Dimension& dimension) {
    const int64_t period = dimension.stride;
    if (period == 0) return false;
    const int64_t distance = ((other.begin_ - begin_) % period + period) % period;
    return distance >= width_within(period) && distance + other.width_within(period) <= period;
  };
  return std::none_of(dimensions_.begin(), dimensions_.end(), apart_within) &&
         std::none_of(other.dimensions_.begin(), other.dimensions_.end(), apart_within);
}

}  // namespace hotgemm
