// The scheduler of a persistent grouped product. Its tiles differ in length, so each goes to whichever cluster falls
// free. One thread of the cluster claims units from a counter in global memory, and sends every block its tile:
//
//     counter --atomic--> weight's producer of rank 0 --DSMEM--> each block's queue --> all of its warps
//
// That thread claims a tile once it has asked for the last of the previous one, while the ring is full.
#pragma once

#include <hotgemm/tile/ring.cuh>

#include "kernels/scheduler/grouped.cuh"
#include "kernels/sizes.h"

namespace hotgemm {

// A ring whose stages hold a tile each. Nobody waits for one to be empty: the sender is never more than the mainloop's
// stages ahead of any reader, and the queue has more than that.
class TileQueue {
 public:
  static constexpr Tile kEnd{-1};  // follows the last tile

  // The block's first `warps` warps call it, as they do Ring::initialize.
  HOTGEMM_DEVICE void initialize(int warps) const { ring_.initialize(1, 1, warps); }

  // One thread of each block but the first calls it for every tile.
  HOTGEMM_DEVICE void expect() const { ptx::barrier_expect(ring_.full(), sizeof(Tile)); }

  // From the first block. st.async is illegal in a block that has no cluster, so its own tile takes a plain store.
  HOTGEMM_DEVICE void send(const Tile& tile, int rank) const {
    const float4 bits{ptx::float_of(tile.batch), ptx::float_of(tile.row), ptx::float_of(tile.token),
                      ptx::float_of(tile.token_end)};
    if (rank > 0) return ptx::store_async(ptx::in_block(ring_.stage(), rank), bits, ptx::in_block(ring_.full(), rank));
    ptx::store_shared(ring_.stage(), bits);
    ptx::barrier_arrive(ring_.full());
  }

  [[nodiscard]] HOTGEMM_DEVICE Tile receive() {
    ring_.wait_until_full();
    const auto fields = ptx::load_shared<int4>(ring_.stage());
    ring_.advance();
    return {fields.x, fields.y, fields.z, fields.w};
  }

 private:
  Ring ring_{ptx::shared_base() + kTileQueueOffset,
             ptx::shared_base() + kTileQueueOffset + kQueuedTiles * Ring::kBarrierBytes, kQueuedTiles, sizeof(Tile)};
};

// The weight's producer has the one with kLeads, which also fills the queue. Only it needs the counter.
template <int kTokens, int kRun, bool kLeads>
class DynamicScheduler : public GroupedTiles<kMulticast, kTokens, kRun> {
 public:
  HOTGEMM_DEVICE explicit DynamicScheduler(const SchedulerParams& p, int* claimed = nullptr)
      : GroupedTiles<kMulticast, kTokens, kRun>(p), claimed_(claimed) {}

  template <class F>
  HOTGEMM_DEVICE void for_each(F f) const {
    this->wait_for_routing();
    TileQueue queue;
    int unit = -1;
#pragma unroll 1
    while (true) {
      if constexpr (kLeads) this->multicast().member.token == 0 ? deal(queue, unit) : queue.expect();
      const Tile tile = queue.receive();
      if (tile.batch == TileQueue::kEnd.batch) return;
      f(tile, false);
    }
  }

 private:
  // Moves on to the next unit that has tokens, and sends out its tiles.
  HOTGEMM_DEVICE void deal(const TileQueue& queue, int& unit) const {
    const Raster& raster = this->p_.raster;
    TokenTile entry{};
#pragma unroll 1
    do {
      unit = after(unit);
      if (unit >= raster.units) break;
      entry = this->fetch(unit);
    } while (entry.band_tokens() == 0 && this->p_.routing.table == nullptr);
    const int row_tile = raster.per_batch.divide(unit).remainder;
#pragma unroll 1
    for (int member = 0; member < this->multicast().count; ++member) {
      queue.send(entry.band_tokens() != 0 ? this->tile_of(entry, row_tile, member) : TileQueue::kEnd, member);
    }
  }

  // A lone token has no sort to clear a counter, and its tiles are all alike.
  [[nodiscard]] HOTGEMM_DEVICE int after(int unit) const {
    if (unit < 0) return this->first_unit();
    if (claimed_ == nullptr) return unit + this->clusters();
    ptx::wait_for_previous_grid();
    return this->clusters() + ptx::atomic_add_global(claimed_, 1);
  }

  int* const claimed_;
};

}  // namespace hotgemm
