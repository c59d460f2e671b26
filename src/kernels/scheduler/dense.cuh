// The scheduler of a product whose tiles follow from its sizes. No grid has more clusters than there are units.
#pragma once

#include "kernels/scheduler/scheduler.cuh"

namespace hotgemm {

template <int kCan>
class DenseScheduler : public ClusterPlace<kCan> {
 public:
  using ClusterPlace<kCan>::ClusterPlace;

  [[nodiscard]] HOTGEMM_DEVICE Tile first() const { return at(this->first_unit()); }

  // The same in fewer registers, where one tile of kRows holds all tokens and a unit is one tile.
  template <int kRows>
  [[nodiscard]] HOTGEMM_DEVICE Tile first() const {
    const auto [batch, along] = this->p_.raster.per_batch.divide(this->first_unit());
    return {batch, along * kRows, 0, this->p_.raster.tokens};
  }

  template <class F>
  HOTGEMM_DEVICE void for_each(F f) const {
    if constexpr ((kCan & kPersistent) == 0) {
      f(first(), true);
    } else {
      const int stride = this->clusters(), units = this->p_.raster.units;
      int unit = this->first_unit();
#pragma unroll 1
      do {
        f(at(unit), unit + stride >= units);
        unit += stride;
      } while (unit < units);
    }
  }

 private:
  [[nodiscard]] HOTGEMM_DEVICE Tile at(int unit) const { return this->p_.raster.at(unit, member_); }

  const Member member_ = this->multicast().member;
};

}  // namespace hotgemm
