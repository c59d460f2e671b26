// z = x @ y, for f16 or bf16, with TMA and wgmma on Hopper.
#pragma once

#include <hotgemm/tile.cuh>

namespace tile = hotgemm::tile;

template <class T, int BM, int BN, int BK>
__global__ void pipelined_kernel(const __grid_constant__ tile::Feed<T, BM, BN, BK> feed, tile::Tensor<T> z) {
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  tile::Pipeline pipeline(feed, i, j);
  tile::Tile<float, BM, BN> sums;
  for (int k = 0; k < feed.steps(); ++k) sums = pipeline.mma(sums);
  zs.store(i, j, sums);
}

template <class T, int BM, int BN, int BK>
void pipelined(tile::Tensor<const T> x, tile::Tensor<const T> y, tile::Tensor<T> z, cudaStream_t stream) {
  tile::launch(pipelined_kernel<T, BM, BN, BK>, tile::partition<BM, BN>(z).count(), stream, {x, y}, z);
}
