// Runs quantized.cuh in int8 and in E4M3, checks it and times it. Arguments: [M N K]
#include "quantized.cuh"

#include "check.h"

template <class T>
void example(const Sizes& sizes) {
  const RandomMatrix<T> x(sizes.m, sizes.k, 1, -127, 127), weight(sizes.n, sizes.k, 2, -127, 127);
  const RandomMatrix<float> x_scales(sizes.m, 1, 3), weight_scales(sizes.n, 1, 4);
  const RandomMatrix<int> tokens(sizes.m, 1, 5, 0, sizes.m - 1);
  const RandomMatrix<tile::bf16> z(sizes.m, sizes.n, 6);
  const auto launch = [&] {
    quantized_linear<T, 128, 128, 128>({x.tensor(), x_scales.tensor()}, tokens.tensor().data,
                                       {weight.tensor(), weight_scales.tensor()}, z.tensor(), nullptr);
  };
  launch();
  check_samples(z, 5e-3, [&](int i, int j) {
    const auto token = static_cast<int>(tokens.initial(i, 0));
    double sum = 0;
    for (int k = 0; k < sizes.k; ++k) sum += x.initial(token, k) * weight.initial(j, k);
    return sum * x_scales.initial(token, 0) * weight_scales.initial(j, 0);
  });
  print_speed(sizes, 10, launch);
}

int main(int argc, char** argv) {
  return run(argc, argv, {4096, 4096, 4096}, [](const Sizes& sizes) {
    example<int8_t>(sizes);
    example<tile::e4m3>(sizes);
  });
}
