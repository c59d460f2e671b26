// The second kernel of a portable product that splits K. Cards before sm_90 have no clusters, so the slices' sums meet
// in scratch memory. They are added in order, and then pass through the epilogue.
#pragma once

#include "kernels/element.cuh"
#include "kernels/epilogue/activation.cuh"
#include "kernels/sm80/portable.h"

namespace hotgemm {

// A column of the product with its bias.
HOTGEMM_DEVICE float sum_of_slices(const SumSlicesParams& p, int token, int column) {
  const EpilogueParams& e = p.epilogue;
  const auto* first = reinterpret_cast<const float*>(p.slices.data) + token * p.slices.row_stride + column;
  float sum = 0;
#pragma unroll
  for (int slice = 0; slice < kMostSlices; ++slice) {
    sum += slice < p.split ? ptx::load_global<float>(first + slice * p.slices.batch_stride) : 0;
  }
  return fmaf(sum, e.alpha, e.bias.data != nullptr ? load_element(e.bias, 0, 0, column) : 0);
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 8) sum_slices(const __grid_constant__ SumSlicesParams p) {
  constexpr int kEach = kSumSlicesRun / kThreads;
  const EpilogueParams& e = p.epilogue;
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
#pragma unroll 1
  for (int run = ptx::block_index(); run < p.runs; run += ptx::grid_blocks()) {
    const Divisor::Result place = p.runs_per_token.divide(run);
    const int token = place.quotient, first = place.remainder * kSumSlicesRun + ptx::thread_index();
    float values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = sum_of_slices(p, token, lesser(first + i * kThreads, p.columns - 1));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int column = first + i * kThreads;
      if (column >= p.columns) break;
      float value = values[i];
      if (e.activation.code != HOTGEMM_IDENTITY) {
        const float up = e.rows.gated ? sum_of_slices(p, token, column + p.columns) : 1;
        with_activation<false>(e.activation, [&](auto f) { value = f(value, up); });
      }
      if (e.addend.data != nullptr) value = fmaf(e.beta, load_element(e.addend, 0, token, column), value);
      store_element(e.out, token, column, value);
    }
  }
}

}  // namespace hotgemm
