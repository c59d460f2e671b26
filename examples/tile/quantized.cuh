// z = (x_scales * x)[tokens] @ (weight_scales * weight)^T, for int8_t or e4m3 operands with a scale for each row.
// Picking rows by index is how one expert of a mixture finds its tokens.
#pragma once

#include <hotgemm/tile.cuh>

namespace tile = hotgemm::tile;

template <class T>
struct Quantized {
  tile::Tensor<const T> codes;
  tile::Tensor<const float> scales;  // one column
};

template <class T, int BM, int BN, int BK>
__global__ void quantized_linear_kernel(Quantized<T> x, const int* tokens, Quantized<T> weight,
                                        tile::Tensor<tile::bf16> z) {
  const auto xs = tile::partition<BM, BK>(x.codes, tokens, z.rows);
  const auto ys = tile::partition<BK, BN>(weight.codes.transposed());
  const auto zs = tile::partition<BM, BN>(z);
  const auto [i, j] = zs.block_index();
  tile::Tile<tile::SumOf<T>, BM, BN> sums;
  for (int k = 0; k < xs.columns(); ++k) sums = tile::mma(xs.load(i, k), ys.load(k, j), sums);

  const auto x_scales = tile::partition<BM, 1>(x.scales, tokens, z.rows).load(i, 0);
  const auto weight_scales = tile::partition<1, BN>(weight.scales.transposed()).load(0, j);
  zs.store(i, j, tile::map([](float sum, float a, float b) { return sum * a * b; }, sums, x_scales, weight_scales));
}

template <class T, int BM, int BN, int BK>
void quantized_linear(Quantized<T> x, const int* tokens, Quantized<T> weight, tile::Tensor<tile::bf16> z,
                      cudaStream_t stream) {
  tile::launch(quantized_linear_kernel<T, BM, BN, BK>, tile::partition<BM, BN>(z).count(), stream, x, tokens, weight,
               z);
}
