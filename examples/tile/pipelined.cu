// Runs pipelined.cuh in fp16, checks it and times it. Arguments: [M N K], with N and K multiples of 8
#include "pipelined.cuh"

#include "check.h"

int main(int argc, char** argv) {
  return run(argc, argv, {4096, 4096, 4096}, [](const Sizes& sizes) {
    const RandomMatrix<tile::f16> x(sizes.m, sizes.k, 1), y(sizes.k, sizes.n, 2), z(sizes.m, sizes.n, 3);
    const auto launch = [&] { pipelined<tile::f16, 128, 256, 64>(x.tensor(), y.tensor(), z.tensor(), nullptr); };
    launch();
    check_samples(z, 6e-4, [&](int i, int j) {
      double sum = 0;
      for (int k = 0; k < sizes.k; ++k) sum += x.initial(i, k) * y.initial(k, j);
      return sum;
    });
    print_speed(sizes, 50, launch);
  });
}
