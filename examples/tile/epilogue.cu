// Runs epilogue.cuh in bf16, and checks it. Arguments: [M N K]
#include "epilogue.cuh"

#include "check.h"

int main(int argc, char** argv) {
  return run(argc, argv, {1000, 4099, 2050}, [](const Sizes& sizes) {
    constexpr float kCap = 30;
    const RandomMatrix<tile::bf16> x(sizes.m, sizes.k, 1), weight(sizes.n, sizes.k, 2), bias(1, sizes.n, 3);
    const RandomMatrix<tile::bf16> z(sizes.m, sizes.n, 4);
    capped_linear<tile::bf16, 64, 64, 32>(x.tensor(), weight.tensor(), bias.tensor().data, kCap, z.tensor(), nullptr);
    check_samples(z, 4e-3, [&](int i, int j) {
      double sum = bias.initial(0, j);
      for (int k = 0; k < sizes.k; ++k) sum += x.initial(i, k) * weight.initial(j, k);
      return kCap * std::tanh(sum / kCap);
    });
  });
}
