// z += x @ y, for float, f16 or bf16, on any GPU from sm_80 on.
#pragma once

#include <hotgemm/tile.cuh>

namespace tile = hotgemm::tile;

template <class T, int BM, int BN, int BK>
__global__ void simple_kernel(tile::Tensor<const T> x, tile::Tensor<const T> y, tile::Tensor<T> z) {
  const auto xs = tile::partition<BM, BK>(x);
  const auto ys = tile::partition<BK, BN>(y);
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  auto sums = tile::cast<float>(zs.load(i, j));
  for (int k = 0; k < xs.columns(); ++k) sums = tile::mma(xs.load(i, k), ys.load(k, j), sums);
  zs.store(i, j, sums);
}

template <class T, int BM, int BN, int BK>
void simple(tile::Tensor<const T> x, tile::Tensor<const T> y, tile::Tensor<T> z, cudaStream_t stream) {
  tile::launch(simple_kernel<T, BM, BN, BK>, tile::partition<BM, BN>(z).count(), stream, x, y, z);
}
