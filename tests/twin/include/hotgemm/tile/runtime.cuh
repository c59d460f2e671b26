// The twin of the tile layer's seam to CUDA. It leads to the twin's driver.
#pragma once

#include <driver_types.h>

#include <stdexcept>

#include "launch/driver.h"

namespace hotgemm::tile::runtime {

template <class Tag>
void require_hopper() {
  if (driver::current_device().capability != 90) throw std::runtime_error("a pipeline needs a Hopper GPU");
}

inline CUtensorMap tensor_map(const void* data, uint64_t rows, uint64_t columns, uint64_t pitch, uint32_t box_rows) {
  return driver::tensor_map({CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                             data,
                             {columns, rows, 1},
                             {pitch, pitch},
                             {64, box_rows, 1},
                             CU_TENSOR_MAP_SWIZZLE_128B});
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, cudaStream_t stream,
            const Parameters&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  using Call = decltype(call);
  driver::launch(+[](Call thread) { thread(); }, &call, {blocks, threads, 1, shared_bytes, false}, stream);
}

}  // namespace hotgemm::tile::runtime
