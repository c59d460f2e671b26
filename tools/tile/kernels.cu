// The examples' kernels behind C functions, for speed.py. Matrices are row-major, and x is m by k.
#include "examples/tile/pipelined.cuh"
#include "examples/tile/simple.cuh"

template <class T>
using Form = void(tile::Tensor<const T>, tile::Tensor<const T>, tile::Tensor<T>, cudaStream_t);

template <class T, Form<T> kForm>
void multiply(const T* x, const T* y, T* z, int m, int n, int k) {
  kForm({x, m, k}, {y, k, n}, {z, m, n}, nullptr);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define EXPORT(form, T, BM, BN, BK)                                                                    \
  extern "C" void form##_##T##_##BM##x##BN##x##BK(const T* x, const T* y, T* z, int m, int n, int k) { \
    multiply<T, form<T, BM, BN, BK>>(x, y, z, m, n, k);                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

using tile::f16;

EXPORT(simple, f16, 128, 128, 32)
EXPORT(simple, f16, 128, 128, 64)
EXPORT(simple, f16, 128, 128, 128)
EXPORT(simple, f16, 128, 256, 64)
EXPORT(pipelined, f16, 128, 256, 64)
EXPORT(simple, float, 128, 128, 32)
