// The tiles of a grouped product, which only the device knows, and a scheduler whose clusters take them in turn. The
// grid is sized for the most that there can be, so some clusters may get none.
//
//                 rows ->
//     expert 2    0  2  4      a band of two tiles of tokens
//                 1  3  5
//     expert 7    6  7  8      experts without tokens have no tiles
#pragma once

#include "kernels/element.cuh"
#include "kernels/scheduler/dense.cuh"
#include "kernels/sizes.h"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// Blocks that multicast share the weight, and divide an entry of the table among them. A wide tile takes as long as its
// tokens, in runs of kRun.
template <int kCan, int kTokens, int kRun = kWideGranule>
class GroupedTiles : public ClusterPlace<kCan> {
 public:
  using ClusterPlace<kCan>::ClusterPlace;

 protected:
  HOTGEMM_DEVICE void wait_for_routing() const {
    warm_params(this->p_, this->p_.routing.table);
    if (!this->p_.routing.settled) ptx::wait_for_previous_grid();
  }

  [[nodiscard]] HOTGEMM_DEVICE TokenTile fetch(int unit) const {
    const Routing& routing = this->p_.routing;
    const int index = this->p_.raster.per_batch.divide(unit).quotient;
    if (routing.table == nullptr) {
      const int expert = load_expert(routing.ids, 0, index, routing.experts);
      return expert >= 0 ? TokenTile::of(index, 1, 0, expert) : TokenTile{};
    }
    const auto bits = ptx::load_coherent<int2>(routing.table + index);
    return {bits.x, bits.y};
  }

  // Within a band, the tokens vary fastest. A nearly empty wide tile would still wait for all of its weight, so those
  // get equal shares of the band, of which the last may be empty.
  [[nodiscard]] HOTGEMM_DEVICE Tile tile_of(const TokenTile& entry, int row_tile, int member) const {
    const Raster& raster = this->p_.raster;
    const int members = this->multicast().count;
    const uint32_t tokens = entry.band_tokens(), entries = ceil_div(ceil_div(tokens, kTokens), members);
    uint32_t place = 0;
    if (entries > 1) {
      const uint32_t in_band = entry.place_in_band() * raster.row_units + row_tile;
      row_tile = static_cast<int>(in_band / entries);
      place = in_band % entries;
    }
    uint32_t begin = place * kTokens, end = tokens;
    if constexpr (kTokens > 64) {
      const uint32_t runs = ceil_div(tokens, kRun), tiles = entries * members, tile = place * members + member;
      const auto start_of = [&](uint32_t i) {
        return lesser(kRun * (i * (runs / tiles) + lesser(i, runs % tiles)), tokens);
      };
      begin = start_of(tile);
      end = start_of(tile + 1);
    }
    return {entry.expert(), row_tile * raster.tile_rows, entry.band_start + static_cast<int>(begin),
            entry.band_start + static_cast<int>(end)};
  }
};

template <int kCan, int kTokens>
class GroupedScheduler : public GroupedTiles<kCan, kTokens> {
 public:
  using GroupedTiles<kCan, kTokens>::GroupedTiles;

  template <class F>
  HOTGEMM_DEVICE void for_each(F f) const {
    const Raster& raster = this->p_.raster;
    this->wait_for_routing();
    int unit = this->first_unit();
    TokenTile next = this->fetch(unit);
#pragma unroll 1
    do {
      const TokenTile entry = next;
      const int row_tile = raster.per_batch.divide(unit).remainder;
      unit += this->clusters();
      if (kGoesOn && unit < raster.units) next = this->fetch(unit);  // a tile ahead, which hides the trip to L2
      if (entry.band_tokens() != 0) {
        f(this->tile_of(entry, row_tile, 0), false);
      } else if (this->p_.routing.table != nullptr) {
        break;
      }
    } while (kGoesOn && unit < raster.units);
  }

 private:
  static constexpr bool kGoesOn = (kCan & kOneTile) == 0;
};

template <class F, int kCan, int kTokens>
using SchedulerFor =
    std::conditional_t<kIsStacked<F>, GroupedScheduler<kCan&(kSplitK | kOneTile), kTokens>, DenseScheduler<kCan>>;

}  // namespace hotgemm
