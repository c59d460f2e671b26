// The end of the gemv kernel. Every warp sends its partial sums to the cluster's first block, where a thread for each
// row adds them in order and stores the result. The next product waits for just this, and a lone warp runs at its
// instructions' latency. So all addresses are worked out before the wait for the previous kernel, and the bias and the
// addend are loaded before the mainloop.
#pragma once

#include "kernels/element.cuh"
#include "kernels/epilogue/activation.cuh"
#include "kernels/pipeline/gemv_steps.cuh"
#include "kernels/prologue/norm_quant.cuh"

namespace hotgemm {

// The buffer is laid out as [slice][partition of K][16 rows][row % 8][row / 8 % 2] of partial sums.
class GemvReduction {
 public:
  // `row` is the first of the warp's.
  HOTGEMM_DEVICE GemvReduction(const GemvParams& p, int slice, int k_partition, int row)
      : p_(p),
        slice_(slice),
        to_(kept(place(row + lane_index() / 4) + (slice * p.k_partitions + k_partition) * source_bytes(p))),
        from_(kept(place(ptx::thread_index()))) {}

  // One thread of the first block calls it, before the cluster barrier that every sender passes.
  static HOTGEMM_DEVICE void open(const GemvParams& p) {
    ptx::barrier_init(barrier(), 1);
    ptx::barrier_expect(barrier(), (p.scheduler.split.value() - 1) * p.k_partitions * source_bytes(p));
    ptx::fence_barrier_init();
  }

  HOTGEMM_DEVICE void send(GemvSums sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.rows[i % 2] += ptx::shuffle_xor(sums.rows[i % 2], 1 + i / 2);
    const float4 both{sums.rows[0], sums.squares, sums.rows[1], sums.squares};
    if (lane_index() % 4 != 0) return;
    slice_ == 0 ? ptx::store_shared(to_, both)
                : ptx::store_async(ptx::in_block(to_, 0), both, ptx::in_block(barrier(), 0));
  }

  // The sum of this thread's row, and of the squares of x. The block's own partial sums need a barrier first.
  [[nodiscard]] HOTGEMM_DEVICE float2 receive() const {
    if (p_.scheduler.split.value() > 1) ptx::barrier_wait(barrier(), 0);
    float2 total{};
    SharedAddress from = from_;
    int left = p_.scheduler.split.value() * p_.k_partitions;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < 4; ++i, from += source_bytes(p_)) {
        const float2 part = i < left ? ptx::load_shared<float2>(from) : float2{};
        total = {total.x + part.x, total.y + part.y};
      }
    } while ((left -= 4) > 0);
    return total;
  }

 private:
  static HOTGEMM_DEVICE SharedAddress barrier() { return ptx::shared_base() + kReductionBarrierOffset; }
  static HOTGEMM_DEVICE int source_bytes(const GemvParams& p) {
    return p.scheduler.raster.tile_rows * kGemvPartialBytes;
  }
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress place(int row) const {
    return ptx::shared_base() + p_.reduction_offset + (row / 16 * 16 + row % 8 * 2 + row / 8 % 2) * kGemvPartialBytes;
  }

  const GemvParams& p_;
  const int slice_;
  const SharedAddress to_, from_;
};

// An element that is loaded early and widened late, since widening would wait for the load.
class PendingElement {
 public:
  HOTGEMM_DEVICE PendingElement(const Matrix& matrix, bool wanted, int batch, int row, int column)
      : dtype_(matrix.dtype),
        from_(kept(wanted && matrix.data != nullptr ? address_of(matrix, batch, row, column) : nullptr)) {
    if (from_ != nullptr) ptx::prefetch_l2(from_);
  }

  HOTGEMM_DEVICE void load() {
    if (from_ != nullptr) bits_ = load_bits(from_, dtype_);
  }

  // Zero if there is none.
  [[nodiscard]] HOTGEMM_DEVICE float value() const { return widen_bits(bits_, dtype_); }

 private:
  const int dtype_;
  const uint8_t* const from_;
  uint32_t bits_ = 0;
};

// A thread's row of the tile. Under a gate, even threads have the gates and get their partners from the next lane.
class GemvEpilogue {
 public:
  // It may come before the wait. Only the block that receives the sums is `wanted`.
  HOTGEMM_DEVICE GemvEpilogue(const GemvParams& p, const Tile& tile, bool wanted)
      : GemvEpilogue(
            p, tile, tile.row + ptx::thread_index(),
            wanted && ptx::thread_index() < lesser(p.scheduler.raster.tile_rows, p.epilogue.rows.count - tile.row)) {}

  HOTGEMM_DEVICE void load() {
    bias_.load();
    addend_.load();
  }

  // Whole warps call it, with what GemvReduction received.
  HOTGEMM_DEVICE void finish(float sum, float squares) const {
    const EpilogueParams& e = p_.epilogue;
    const float norm = norm_factor(p_.raw, squares);
    float value = fmaf(sum * norm, e.alpha, bias_.value());
    if (e.activation.code != HOTGEMM_IDENTITY) {
      const float partner = ptx::shuffle_xor(value, 1);
      with_activation<false>(e.activation, [&](auto f) { value = f(value, e.rows.gated ? partner : 1); });
    }
    if (e.addend.data != nullptr) value = fmaf(e.beta, addend_.value(), value);
    if (out_ != nullptr) store_element(out_, e.out.dtype, value);
  }

 private:
  HOTGEMM_DEVICE GemvEpilogue(const GemvParams& p, const Tile& tile, int row, bool exists)
      : p_(p),
        column_(p.epilogue.rows.gated ? row / 2 : row),
        stores_(exists && (!p.epilogue.rows.gated || row % 2 == 0)),
        bias_(p.epilogue.bias, exists, tile.batch, 0, p.epilogue.rows.in_weight(row)),
        addend_(p.epilogue.addend, stores_, tile.batch, tile.token, column_),
        out_(kept(stores_ ? address_of(p.epilogue.out, tile.batch, tile.token, column_) : nullptr)) {}

  const GemvParams& p_;
  const int column_;
  const bool stores_;
  PendingElement bias_, addend_;
  uint8_t* const out_;  // null if the thread stores nothing
};

}  // namespace hotgemm
