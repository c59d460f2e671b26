// Runs simple.cuh in fp32, and checks it. Arguments: [M N K]
#include "simple.cuh"

#include "check.h"

int main(int argc, char** argv) {
  return run(argc, argv, {16384, 16384, 8192}, [](const Sizes& sizes) {
    const RandomMatrix<float> x(sizes.m, sizes.k, 1), y(sizes.k, sizes.n, 2), z(sizes.m, sizes.n, 3);
    const auto launch = [&] { simple<float, 128, 128, 32>(x.tensor(), y.tensor(), z.tensor(), nullptr); };
    launch();
    check_samples(z, 2e-5, [&](int i, int j) {
      double sum = z.initial(i, j);
      for (int k = 0; k < sizes.k; ++k) sum += x.initial(i, k) * y.initial(k, j);
      return sum;
    });
    print_speed(sizes, 1, launch);
  });
}
