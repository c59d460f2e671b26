// Copies an x that is quantized already, or only its scales, to where `prepare` would have left them.
#pragma once

#include "kernels/element.cuh"
#include "kernels/prologue/params.h"

namespace hotgemm {

template <class Code>
__global__ void __launch_bounds__(kCopyThreads) copy_quantized(const __grid_constant__ CopyQuantizedParams p) {
  const int64_t first = int64_t{ptx::block_index()} * kCopyThreads + ptx::thread_index();
  const int64_t threads = int64_t{ptx::grid_blocks()} * kCopyThreads;
  ptx::let_next_grid_start();
  ptx::wait_for_previous_grid();

  const int64_t scales = p.to_scales != nullptr ? int64_t{p.scale_columns} * p.scale_pitch : 0;
  for (int64_t i = first; i < scales; i += threads) {
    const auto token = static_cast<int>(i % p.scale_pitch), column = static_cast<int>(i / p.scale_pitch);
    ptx::store_global(p.to_scales + i, load_element(p.scales, 0, lesser(token, p.tokens - 1), column));
  }
  const int64_t codes = p.to_codes != nullptr ? p.tokens * p.row_bytes : 0;
  for (int64_t i = first; i < codes; i += threads) {
    const int64_t token = i / p.row_bytes, k = i % p.row_bytes;
    const Code* from = static_cast<const Code*>(p.codes.data) + token * p.codes.row_stride + k * p.codes.column_stride;
    ptx::store_global(p.to_codes + i, k < p.k ? ptx::load_global<Code>(from) : Code{});
  }
}

}  // namespace hotgemm
