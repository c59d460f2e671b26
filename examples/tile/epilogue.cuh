// z = cap * tanh((x @ weight^T + bias) / cap): a linear layer whose results are capped before they leave the registers.
#pragma once

#include <hotgemm/tile.cuh>

namespace tile = hotgemm::tile;

template <class T, int BM, int BN, int BK>
__global__ void capped_linear_kernel(tile::Tensor<const T> x, tile::Tensor<const T> weight, const T* bias, float cap,
                                     tile::Tensor<T> z) {
  const auto xs = tile::partition<BM, BK>(x);
  const auto ys = tile::partition<BK, BN>(weight.transposed());
  const auto biases = tile::partition<BM, BN>(tile::Tensor<const T>{bias, z.rows, z.columns, 0});  // in every row
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  tile::Tile<float, BM, BN> sums;
  for (int k = 0; k < xs.columns(); ++k) sums = tile::mma(xs.load(i, k), ys.load(k, j), sums);
  const auto capped = [cap](float sum, float offset) { return cap * tanhf((sum + offset) / cap); };
  zs.store(i, j, tile::map(capped, sums, biases.load(i, j)));
}

template <class T, int BM, int BN, int BK>
void capped_linear(tile::Tensor<const T> x, tile::Tensor<const T> weight, const T* bias, float cap, tile::Tensor<T> z,
                   cudaStream_t stream) {
  tile::launch(capped_linear_kernel<T, BM, BN, BK>, tile::partition<BM, BN>(z).count(), stream, x, weight, bias, cap,
               z);
}
