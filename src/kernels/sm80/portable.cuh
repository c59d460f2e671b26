// The portable family: cp.async, ldmatrix and mma.sync, for every GPU from sm_80 on and for operands at any strides.
//
//     Eight warps divide rows and tokens.               In the thin tile, four take turns along K.
//              +--------+--------+                               +---+---+---+---+---+---+
//              | warp 0 | warp 4 |                      32 rows  | 0 | 1 | 2 | 3 | 0 | 1 | ...
//              |  ...   |  ...   |                               +---+---+---+---+---+---+
//              | warp 3 | warp 7 |
//              +--------+--------+
//
// Under a split, blocks take slices of K as if they were a batch, and sum_slices.cuh finishes the product.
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
template <class F, int kRows, int kSlabs, int kRowBytes, int kThreads, bool kSkipsSpareRows>
class Copier {
 public:
  // start_of(i) is where the tile's i-th row starts, of which `rows` exist. Steps from `end` on are not copied.
  template <class StartOf>
  HOTGEMM_DEVICE Copier(const Operand& operand, int rows, int end, StartOf start_of)
      : operand_(operand),
        rows_left_(rows - row()),
        end_(end),
        whole_end_(operand.regular ? static_cast<int>(lesser<int64_t>(operand.row_bytes / kStepBytes, end)) : 0) {
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) from_[lap] = kept(start_of(lap * kLapRows + row()) + byte());
  }

  // These copies mingle with multiplications, so they have no branch and no arithmetic on sizes.
  HOTGEMM_DEVICE void copy_if_whole(SharedAddress to, int step) const {
    const int64_t start = int64_t{step} * kStepBytes;
    for_each_run(to, step < whole_end_, [&](SharedAddress place, const uint8_t* from, int offset) {
      ptx::copy_async(place, from + start + offset, 16);
    });
  }

  // For a ragged last step, and for every step of an operand that is not regular.
  template <bool kGathers>
  HOTGEMM_DEVICE void copy_unless_whole(SharedAddress to, int step) const {
    using Element = std::conditional_t<F::format().x == XType::kTf32, uint32_t, uint16_t>;
    constexpr int kBytes = sizeof(Element);
    if (step < whole_end_ || step >= end_) return;
    const int64_t start = int64_t{step} * kStepBytes;
    const int left = static_cast<int>(lesser<int64_t>(operand_.row_bytes - start, kStepBytes)) - byte();
    for_each_run(to, true, [&](SharedAddress place, const uint8_t* from, int offset) {
      const int bytes = lesser(greater(left - offset, 0), 16);
      if (!kGathers || operand_.regular) {
        ptx::copy_async(place, from + start + offset, bytes);
      } else {
        const int64_t stride = operand_.column_stride;
        gather<Element>(place, from - byte() + (start + offset + byte()) / kBytes * stride, stride, bytes / kBytes);
      }
    });
  }

 private:
  static constexpr int kStepBytes = kSlabs * kRowBytes;
  static constexpr int kLapRows = kThreads * 16 / kRowBytes;
  static constexpr int kLaps = kRows / kLapRows;

  static HOTGEMM_DEVICE int row() { return ptx::thread_index() % kThreads * 16 / kRowBytes; }
  static HOTGEMM_DEVICE int byte() { return ptx::thread_index() * 16 % kRowBytes; }

  template <class Function>
  HOTGEMM_DEVICE void for_each_run(SharedAddress to, bool wanted, Function f) const {
#pragma unroll
    for (int i = 0; i < kSlabs * kLaps; ++i) {
      const int slab = i / kLaps, lap = i % kLaps;
      if (!wanted || (kSkipsSpareRows && lap * kLapRows >= rows_left_)) continue;
      f(Slab<kRowBytes>{to + slab * kRows * kRowBytes}.at(row() + lap * kLapRows, byte()), from_[lap],
        slab * kRowBytes);
    }
  }

  const Operand& operand_;
  const int rows_left_, end_, whole_end_;
  const uint8_t* from_[kLaps];
};

// One of kThreads threads that copy a tile's inner scales, step by step.
template <class F, int kRows, int kTokens, int kThreads>
class ScaleCopier {
 public:
  HOTGEMM_DEVICE ScaleCopier(const PortableParams& p, const Tile& tile)
      : scales_(p.scales), of_row_(p.scales.entries + (kIsStacked<F> ? tile.batch * p.scales.expert_words : 0)) {
    const int row = p.epilogue.rows.in_weight(tile.row + index() % kRows);
    if constexpr (F::format().has_groups()) of_row_ += row;
    if constexpr (F::format().has_blocks()) {
      of_row_ += row / kScaleBlock * p.scales.entry_pitch;
      of_token_ = p.scales.x + row_of_x<F>(p.epilogue.source, lesser(tile.token + index(), tile.token_end - 1));
    }
  }

  HOTGEMM_DEVICE void copy(SharedAddress to, int step) const {
    to += 4 * index();
    if constexpr (F::format().has_blocks()) {
      if (index() < kRows) ptx::copy_word_async(to, of_row_ + step);
      if (index() < kTokens) ptx::copy_word_async(to + 4 * kRows, of_token_ + int64_t{step} * scales_.x_pitch);
    } else if constexpr (F::format().has_groups()) {
#pragma unroll
      for (int first = 0; first < most_entries(F::format()); first += kThreads / kRows) {
        const int entry = first + index() / kRows;
        const uint32_t* from = of_row_ + int64_t{step * scales_.entries_per_step + entry} * scales_.entry_pitch;
        if (entry < greater(scales_.entries_per_step, 1)) ptx::copy_word_async(to + 4 * first * kRows, from);
      }
    }
  }

 private:
  static HOTGEMM_DEVICE int index() { return ptx::thread_index() % kThreads; }

  const InnerScaleParams& scales_;
  const uint32_t* of_row_;
  const float* of_token_ = nullptr;
};

template <class F>
HOTGEMM_DEVICE StepRange portable_steps(const SchedulerParams& p, const Tile& tile) {
  if (kIsStacked<F> || p.split.value() == 1) return {0, p.steps};
  return {p.split.divide(p.steps * tile.batch).quotient, p.split.divide(p.steps * (tile.batch + 1)).quotient};
}

// While the previous kernel still runs, each thread asks L2 for a line of the first tile's weight.
template <class F, int kRows>
HOTGEMM_DEVICE void prefetch_first_lines(const PortableParams& p) {
  const Tile tile = DenseScheduler<kPersistent>(p.scheduler).first();
  const int64_t byte = int64_t{portable_steps<F>(p.scheduler, tile).begin} * F::format().step().weight_bytes() +
                       ptx::thread_index() / kRows * 128;
  if (!p.weight.regular || byte >= p.weight.row_bytes) return;
  ptx::prefetch_l2(p.weight.row(tile.batch, p.epilogue.rows.in_weight(tile.row + ptx::thread_index() % kRows)) + byte);
}

template <class F, int kRows, int kTokens>
__global__ void __launch_bounds__(portable_shape(F::format(), kRows, kTokens).threads(), 1)
    portable(const __grid_constant__ PortableParams p) {
  static constexpr PortableShape kShape = portable_shape(F::format(), kRows, kTokens);
  static constexpr Geometry kStep = F::format().step();
  constexpr int kStages = kShape.stages(), kSlotStride = kShape.k_partitions * kShape.step_bytes;
  constexpr int kRowBytes = kSlabRowBytes / kShape.parts, kWeightRowBytes = kStep.weight_row_bytes / kShape.parts;
  constexpr int kWarpRows = kRows / kShape.row_warps;
  constexpr int kWarpTokens = kTokens / kShape.token_warps;
  constexpr int kPartitionThreads = kShape.threads() / kShape.k_partitions;
  constexpr int kRowGroups = ceil_div(kRows, kGroupRows);
  // Patches lie as [fragment][row group][partition of K]. The largest tile's take two rounds to pass through.
  constexpr int kFragmentBytes = kRowGroups * kShape.k_partitions * kPatchBytes;
  constexpr int kRoundTokens = kTokens / ceil_div(kTokens / 8 * kFragmentBytes, kShape.shared_bytes());
  static_assert(kStages >= 2 && kRoundTokens % kWarpTokens == 0 && kPartitionThreads >= kRows);
  static_assert(kShape.k_partitions == 1 || kPartitionThreads == kWarpThreads);

  const int warp = warp_index();
  const int row = warp % kShape.row_warps * kWarpRows;
  const int token = warp / kShape.row_warps % kShape.token_warps * kWarpTokens;
  const int k_partition = warp * kWarpThreads / kPartitionThreads;
  const SharedAddress first_slot = ptx::shared_base() + k_partition * kShape.step_bytes;
  const auto slabs_in = [&](SharedAddress slot) {
    const SharedAddress scales = slot + kShape.scales_offset;
    return StepSlabs{slot + row * kWeightRowBytes,
                     slot + kShape.x_offset + token * kRowBytes,
                     scales + 4 * row,
                     scales + 4 * (kRows + token),
                     kRows * kWeightRowBytes,
                     kTokens * kRowBytes,
                     4 * kRows};
  };
  if constexpr (!kIsStacked<F>) prefetch_first_lines<F, kRows>(p);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();

  SchedulerFor<F, kPersistent, kTokens>(p.scheduler).for_each([&](const Tile& tile, bool /*last*/) {
    WarpMainloop<F, kWarpRows, kWarpTokens, kRowBytes> mainloop(p.scales.entries_per_step);
    const StepRange whole = portable_steps<F>(p.scheduler, tile),
                    steps{whole.begin * kShape.parts, whole.end * kShape.parts};

    const Copier<F, kRows, kStep.weight_slabs, kWeightRowBytes, kPartitionThreads, false> weight(
        p.weight, p.epilogue.rows.count - tile.row, steps.end,
        [&](int i) { return p.weight.row(tile.batch, p.epilogue.rows.in_weight(tile.row + i)); });
    // Otherwise every block would ask L2 for the last token again and again.
    const Copier<F, kTokens, kStep.x_slabs, kRowBytes, kPartitionThreads, /*kSkipsSpareRows=*/true> x(
        p.x, tile.token_end - tile.token, steps.end, [&](int i) {
          return p.x.row(tile.batch, row_of_x<F>(p.epilogue.source, lesser(tile.token + i, tile.token_end - 1)));
        });
    const ScaleCopier<F, kRows, kTokens, kPartitionThreads> scales(p, tile);

    const auto start_filling = [&](SharedAddress slot, int step) {
      weight.copy_if_whole(slot, step);
      x.copy_if_whole(slot + kShape.x_offset, step);
      scales.copy(slot + kShape.scales_offset, lesser(step, steps.end - 1));
    };
    const auto finish_filling = [&](SharedAddress slot, int step) {
      // A quantized weight is padded to whole steps.
      if (!F::format().is_quantized()) weight.template copy_unless_whole<kShape.gathers>(slot, step);
      x.template copy_unless_whole<kShape.gathers>(slot + kShape.x_offset, step);
      ptx::copy_commit();
    };
    // A partition of K is one warp, and has slots of its own.
    const auto sync_partition = [] { kShape.k_partitions > 1 ? ptx::sync_warp() : ptx::sync_block(); };

    ptx::sync_block();  // the last tile's results have left
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      const int step = steps.begin + k_partition + i * kShape.k_partitions;
      start_filling(first_slot + i * kSlotStride, step);
      finish_filling(first_slot + i * kSlotStride, step);
    }
    ptx::copy_wait<kStages - 1>();
    sync_partition();
    SharedAddress slot = first_slot;
    mainloop.start(slabs_in(slot));
#pragma unroll 1
    for (int step = steps.begin + k_partition; step < steps.end; step += kShape.k_partitions) {
      const SharedAddress next = slot == first_slot + (kStages - 1) * kSlotStride ? first_slot : slot + kSlotStride;
      const int ahead = step + kStages * kShape.k_partitions;
      const auto await_next = [&] {
        ptx::copy_wait<kStages - 2>();
        sync_partition();
      };
      mainloop.multiply(slabs_in(slot), slabs_in(next), await_next, [&] { start_filling(slot, ahead); });
      finish_filling(slot, ahead);
      slot = next;
    }
    ptx::copy_wait<0>();

#pragma unroll 1
    for (int first_token = 0; first_token < kTokens; first_token += kRoundTokens) {
      ptx::sync_block();
      if (kRoundTokens == kTokens || token / kRoundTokens * kRoundTokens == first_token) {
        const SharedAddress patches = ptx::shared_base() + token % kRoundTokens / 8 * kFragmentBytes +
                                      (row / kGroupRows * kShape.k_partitions + k_partition) * kPatchBytes;
#pragma unroll
        for (int i = 0; i < kWarpRows / 16 * (kWarpTokens / 8); ++i) {
          const int t = i / (kWarpTokens / 8), fragment = i % (kWarpTokens / 8);
          ptx::store_shared(patches + fragment * kFragmentBytes + fragment_offset(row % kGroupRows + 16 * t),
                            mainloop.sums(t, fragment));
        }
      }
      ptx::sync_block();

      // The row groups, cut into parts along the tokens if they are fewer than the warpgroups.
      constexpr int kWarpgroups = kShape.threads() / kWarpgroupThreads;
      constexpr int kBatch = kRowGroups >= 4 ? 4 : 2;
      constexpr int kParts = ceil_div(kWarpgroups, kRowGroups);
#pragma unroll 1
      for (int job = warp / 4; job < kRowGroups * kParts; job += kWarpgroups) {
        const int group = job % kRowGroups;
        const int part = job / kRowGroups;
        const GenericEpilogue<F, kBatch> epilogue(p.epilogue, tile.shifted(group * kGroupRows),
                                                  lesser(kRows, kGroupRows));
        epilogue.finish({ptx::shared_base() + part * kFragmentBytes + group * kShape.k_partitions * kPatchBytes,
                         kRoundTokens / 8 / kParts, kParts * kFragmentBytes, kShape.k_partitions,
                         tile.token + first_token + 8 * part, 8 * kParts});
      }
    }
  });
}

}  // namespace hotgemm
