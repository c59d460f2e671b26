// The portable family: cp.async, ldmatrix and mma.sync, for every GPU from sm_80 on and for operands at any strides.
//
//     A square tile: warps divide rows and tokens.      A narrow one: they take turns along K.
//              +--------+--------+                               +---+---+---+---+---+---+
//     64 rows  | warp 0 | warp 2 |                      32 rows  | 0 | 1 | 2 | 3 | 0 | 1 | ...
//     64 rows  | warp 1 | warp 3 |                               +---+---+---+---+---+---+
//              +--------+--------+
#pragma once

#include "kernels/epilogue/generic.cuh"
#include "kernels/pipeline/warp_mainloop.cuh"
#include "kernels/scheduler/grouped.cuh"

namespace hotgemm {

// Sixteen bytes of a row, an element at a time. Kept out of line, since it is long and seldom runs.
template <class Element>
__device__ __noinline__ void gather(SharedAddress to, const uint8_t* from, int64_t stride, int count) {
  constexpr int kPerWord = 4 / sizeof(Element);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (i < count) words[i / kPerWord] |= uint32_t{ptx::load_global<Element>(from + i * stride)} << i % kPerWord * 16;
  }
  ptx::store_shared(to, uint4{words[0], words[1], words[2], words[3]});
}

// One of kThreads threads that copy kRows rows of an operand, step by step. Rows past its end repeat the last or
// are skipped, and columns past its end are zero.
template <class F, int kRows, int kSlabs, int kRowBytes, int kThreads>
class Copier {
 public:
  // start_of(i) is where the tile's i-th row starts, of which `rows` exist.
  template <class StartOf>
  HOTGEMM_DEVICE Copier(const Operand& operand, int rows, StartOf start_of)
      : operand_(operand), rows_left_(rows - row()) {
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) from_[lap] = kept(start_of(lap * kLapRows + row()) + byte());
  }

  // kRegular is the caller's promise that the operand is regular, which leaves out the code for any other.
  template <bool kRegular>
  HOTGEMM_DEVICE void copy(SharedAddress to, int step) const {
    using Element = std::conditional_t<F::format().x == XType::kTf32, uint32_t, uint16_t>;
    constexpr int kBytes = sizeof(Element);
    const int64_t start = int64_t{step} * kSlabs * kRowBytes;
    if (kRegular && start + kSlabs * kRowBytes <= operand_.row_bytes) {
      return for_each_run(to, [&](SharedAddress place, const uint8_t* from, int offset) {
        ptx::copy_async(place, from + start + offset, 16);
      });
    }
    for_each_run(to, [&](SharedAddress place, const uint8_t* from, int offset) {
      const int64_t first = start + offset + byte();
      const auto bytes = static_cast<int>(lesser<int64_t>(greater<int64_t>(operand_.row_bytes - first, 0), 16));
      if (kRegular || operand_.regular) {
        ptx::copy_async(place, from - byte() + (bytes > 0 ? first : 0), bytes);
      } else {
        const int64_t stride = operand_.column_stride;
        gather<Element>(place, from - byte() + first / kBytes * stride, stride, bytes / kBytes);
      }
    });
  }

 private:
  static constexpr int kLapRows = kThreads * 16 / kRowBytes;
  static constexpr int kLaps = kRows / kLapRows;
  // A narrow tile's x skips the tokens that don't exist. Otherwise every block would ask L2 for the last one sixteen
  // times.
  static constexpr bool kSkipsSpareRows = kRows <= 16;

  static HOTGEMM_DEVICE int row() { return ptx::thread_index() % kThreads * 16 / kRowBytes; }
  static HOTGEMM_DEVICE int byte() { return ptx::thread_index() * 16 % kRowBytes; }

  template <class Function>
  HOTGEMM_DEVICE void for_each_run(SharedAddress to, Function f) const {
#pragma unroll
    for (int i = 0; i < kSlabs * kLaps; ++i) {
      const int slab = i / kLaps, lap = i % kLaps;
      if (kSkipsSpareRows && lap * kLapRows >= rows_left_) continue;
      f(Slab<kRowBytes>{to + slab * kRows * kRowBytes}.at(row() + lap * kLapRows, byte()), from_[lap],
        slab * kRowBytes);
    }
  }

  const Operand& operand_;
  const int rows_left_;
  const uint8_t* from_[kLaps];
};

template <class F, int kRows, int kTokens>
__global__ void __launch_bounds__(portable_shape(F::format(), kRows, kTokens).threads(), 1)
    portable(const __grid_constant__ PortableParams p) {
  static constexpr PortableShape kShape = portable_shape(F::format(), kRows, kTokens);
  static constexpr Geometry kStep = F::format().step();
  constexpr int kWarpRows = kRows / kShape.row_warps;
  constexpr int kWarpTokens = kTokens / kShape.token_warps;
  constexpr int kPartitionThreads = kShape.threads() / kShape.k_partitions;
  constexpr int kXOffset = kRows * kStep.weight_bytes();
  constexpr bool kMayGather = F::format().is_16_bit() || F::format().x == XType::kTf32;
  constexpr int kRowGroups = ceil_div(kRows, kGroupRows);
  constexpr int kFragmentBytes =
      kRowGroups * kShape.k_partitions * kPatchBytes;  // patches lie as [fragment][row group][partition of K]
  static_assert(kShape.stages >= 2 && kTokens / 8 * kFragmentBytes <= kShape.shared_bytes());

  const int warp = warp_index(), steps = p.scheduler.steps;
  const int row = warp % kShape.row_warps * kWarpRows;
  const int token = warp / kShape.row_warps % kShape.token_warps * kWarpTokens;
  const int k_partition = warp * kWarpThreads / kPartitionThreads;
  const SharedAddress first_slot = ptx::shared_base() + k_partition * kShape.step_bytes;
  const SharedAddress last_slot = first_slot + (kShape.stages - 1) * kShape.k_partitions * kShape.step_bytes;
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();

  SchedulerFor<F, kPersistent, kTokens>(p.scheduler).for_each([&](const Tile& tile, bool /*last*/) {
    WarpMainloop<F, kWarpRows, kWarpTokens> mainloop(p, tile.shifted(row, token));

    const Copier<F, kRows, kStep.weight_slabs, kStep.weight_row_bytes, kPartitionThreads> weight(
        p.weight, p.epilogue.rows.count - tile.row,
        [&](int i) { return p.weight.row(tile.batch, p.epilogue.rows.in_weight(tile.row + i)); });
    const Copier<F, kTokens, kStep.x_slabs, kSlabRowBytes, kPartitionThreads> x(
        p.x, tile.token_end - tile.token, [&](int i) {
          return p.x.row(tile.batch, row_of_x<F>(p.epilogue.source, lesser(tile.token + i, tile.token_end - 1)));
        });

    const auto multiply_all = [&](auto regular) {
      constexpr int kAhead = (kShape.stages - 1) * kShape.k_partitions;
      SharedAddress filling = first_slot;
#pragma unroll 1
      for (int first = -kAhead; first < steps; first += kShape.k_partitions) {
        ptx::copy_wait<kShape.stages - 2>();
        ptx::sync_block();
        const int step = first + k_partition;
        if (step + kAhead < steps) {
          weight.template copy<regular.value>(filling, step + kAhead);
          x.template copy<regular.value>(filling + kXOffset, step + kAhead);
        }
        ptx::copy_commit();
        // The slot that the next lap refills holds the oldest step, which is the one to multiply now.
        filling = filling == last_slot ? first_slot : filling + kShape.k_partitions * kShape.step_bytes;
        if (step >= 0 && step < steps) {
          mainloop.multiply({filling + row * kStep.weight_row_bytes, filling + kXOffset + token * kSlabRowBytes,
                             kRows * kStep.weight_row_bytes, kTokens * kSlabRowBytes, step});
        }
      }
    };
    if (kMayGather && !(p.weight.regular && p.x.regular)) {
      multiply_all(std::bool_constant<!kMayGather>{});
    } else {
      multiply_all(std::true_type{});
    }
    ptx::copy_wait<0>();
    ptx::sync_block();

    const SharedAddress patches = ptx::shared_base() + token / 8 * kFragmentBytes +
                                  (row / kGroupRows * kShape.k_partitions + k_partition) * kPatchBytes;
#pragma unroll
    for (int t = 0; t < kWarpRows / 16; ++t) {
#pragma unroll
      for (int fragment = 0; fragment < kWarpTokens / 8; ++fragment) {
        ptx::store_shared(patches + fragment * kFragmentBytes + fragment_offset(row % kGroupRows + 16 * t),
                          mainloop.sums(t, fragment));
      }
    }
    ptx::sync_block();

    // The row groups, cut into parts along the tokens if they are fewer than the warpgroups.
    constexpr int kWarpgroups = kShape.threads() / kWarpgroupThreads;
    constexpr int kParts = ceil_div(kWarpgroups, kRowGroups);
#pragma unroll 1
    for (int job = warp / 4; job < kRowGroups * kParts; job += kWarpgroups) {
      const int group = job % kRowGroups;
      const int part = job / kRowGroups;
      const GenericEpilogue<F, 2> epilogue(p.epilogue, tile.shifted(group * kGroupRows), lesser(kRows, kGroupRows));
      epilogue.finish({ptx::shared_base() + part * kFragmentBytes + group * kShape.k_partitions * kPatchBytes,
                       kTokens / 8 / kParts, kParts * kFragmentBytes, kShape.k_partitions, tile.token + 8 * part,
                       8 * kParts});
    }
  });
}

}  // namespace hotgemm
