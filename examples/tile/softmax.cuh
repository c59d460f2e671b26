// z = softmax(x @ weight^T) along each row, as in a router of experts. The logits never leave the registers.
#pragma once

#include <hotgemm/tile.cuh>

namespace tile = hotgemm::tile;

template <class T, int BM, int BN, int BK>
__global__ void softmax_linear_kernel(tile::Tensor<const T> x, tile::Tensor<const T> weight, tile::Tensor<float> z) {
  const auto xs = tile::partition<BM, BK>(x);
  const auto ys = tile::partition<BK, BN>(weight.transposed());
  const auto zs = tile::partition<BM, BN>(z);
  const int i = zs.block_index().row;
  tile::Tile<float, BM, BN> logits;
  for (int k = 0; k < xs.columns(); ++k) logits = tile::mma(xs.load(i, k), ys.load(k, 0), logits);

  // The zeros beyond the last column must count for nothing.
  const auto mask = [n = z.columns](float logit, int column) { return column < n ? logit : -INFINITY; };
  logits = tile::map(mask, logits, zs.column_numbers(0));
  const auto powers = tile::map([](float a, float most) { return expf(a - most); }, logits, tile::row_maxima(logits));
  zs.store(i, 0, tile::map([](float power, float sum) { return power / sum; }, powers, tile::row_sums(powers)));
}

template <class T, int BM, int BN, int BK>
void softmax_linear(tile::Tensor<const T> x, tile::Tensor<const T> weight, tile::Tensor<float> z, cudaStream_t stream) {
  if (z.columns > BN) throw std::invalid_argument("a row must fit in one tile, so N is at most " + std::to_string(BN));
  tile::launch(softmax_linear_kernel<T, BM, BN, BK>, tile::partition<BM, BN>(z).count(), stream, x, weight, z);
}
