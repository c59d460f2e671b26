// Runs softmax.cuh in bf16, and checks it. Arguments: [M N K], with N at most 128
#include "softmax.cuh"

#include "check.h"

int main(int argc, char** argv) {
  return run(argc, argv, {1000, 120, 512}, [](const Sizes& sizes) {
    const RandomMatrix<tile::bf16> x(sizes.m, sizes.k, 1), weight(sizes.n, sizes.k, 2);
    const RandomMatrix<float> z(sizes.m, sizes.n, 3);
    softmax_linear<tile::bf16, 64, 128, 64>(x.tensor(), weight.tensor(), z.tensor(), nullptr);
    const auto logit = [&](int i, int j) {
      double sum = 0;
      for (int k = 0; k < sizes.k; ++k) sum += x.initial(i, k) * weight.initial(j, k);
      return sum;
    };
    check_samples(z, 1e-3, [&](int i, int j) {
      const double own = logit(i, j);
      double sum = 0;
      for (int other = 0; other < sizes.n; ++other) sum += std::exp(logit(i, other) - own);
      return 1 / sum;
    });
  });
}
