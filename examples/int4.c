// Quantizes a weight to int4, packs it, multiplies by it, and checks the result against the plain form.
#include <cuda_runtime_api.h>
#include <hotgemm/hotgemm.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 4, N = 256, K = 1024, GROUP = 128, GROUPS = K / GROUP };

static void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "int4: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(hotgemm_status status) { require(status == HOTGEMM_OK, hotgemm_last_error()); }
static void check_cuda(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

// Device memory that lasts as long as the program, with a copy of `from` unless that is null.
static void* on_device(size_t bytes, const void* from) {
  void* memory = NULL;
  check_cuda(cudaMalloc(&memory, bytes));
  if (from != NULL) check_cuda(cudaMemcpy(memory, from, bytes, cudaMemcpyHostToDevice));
  return memory;
}

// C has no bf16, but it is the upper half of a float.
static uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return (uint16_t)(bits >> 16);
}

static float x_at(int token, int column) { return (float)((token + 3 * column) % 17 - 8) / 8; }

int main(void) {
  static float weight[N][K], scales[N][GROUPS], out[M][N];
  static uint8_t codes[N][K / 2], zero_points[N][GROUPS];
  static uint16_t x[M][K];
  for (int j = 0; j < K; ++j) {
    for (int i = 0; i < N; ++i) weight[i][j] = sinf((float)(i * K + j) * (float)(1 + i % 7));
    for (int i = 0; i < M; ++i) x[i][j] = to_bf16(x_at(i, j));
  }

  // Once for each weight. A checkpoint's own codes, scales and zero points could go straight to hotgemm_pack.
  hotgemm_plain_weight plain = HOTGEMM_PLAIN_WEIGHT_INIT;
  plain.n = N;
  plain.k = K;
  plain.quantization = (hotgemm_quantization){.format = HOTGEMM_INT4, .group_size = GROUP};
  plain.codes = on_device(sizeof(codes), NULL);
  plain.scales = on_device(sizeof(scales), NULL);
  plain.zero_points = on_device(sizeof(zero_points), NULL);
  const hotgemm_matrix dense = {on_device(sizeof(weight), weight), HOTGEMM_F32, 0, K, 1};
  check(hotgemm_quantize(&dense, &plain, NULL));
  size_t packed_bytes = 0;
  check(hotgemm_packed_bytes(&plain, &packed_bytes));
  void* packed = on_device(packed_bytes, NULL);
  check(hotgemm_pack(&plain, packed, NULL));

  // For each product.
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.m = M;
  problem.n = N;
  problem.k = K;
  problem.x = (hotgemm_matrix){on_device(sizeof(x), x), HOTGEMM_BF16, 0, K, 1};
  problem.weight.data = packed;
  problem.quantization = plain.quantization;
  problem.out = (hotgemm_matrix){on_device(sizeof(out), NULL), HOTGEMM_F32, 0, N, 1};
  size_t scratch_bytes = 0;
  check(hotgemm_scratch_bytes(&problem, NULL, &scratch_bytes));
  check(hotgemm_gemm(&problem, NULL, on_device(scratch_bytes, NULL), scratch_bytes, NULL));

  check_cuda(cudaMemcpy(out, problem.out.data, sizeof(out), cudaMemcpyDeviceToHost));
  check_cuda(cudaMemcpy(codes, plain.codes, sizeof(codes), cudaMemcpyDeviceToHost));
  check_cuda(cudaMemcpy(scales, plain.scales, sizeof(scales), cudaMemcpyDeviceToHost));
  check_cuda(cudaMemcpy(zero_points, plain.zero_points, sizeof(zero_points), cudaMemcpyDeviceToHost));
  for (int at = 0; at < M * N; ++at) {
    const int token = at / N, row = at % N;
    double sum = 0, squares = 0;
    for (int j = 0; j < K; ++j) {
      const int code = codes[row][j / 2] >> j % 2 * 4 & 15, group = j / GROUP;
      const double term = (double)(code - zero_points[row][group]) * scales[row][group] * x_at(token, j);
      sum += term;
      squares += term * term;
    }
    // The kernel rounds each scale and each weight to bf16.
    require(fabs(out[token][row] - sum) <= 0.02 * sqrt(squares) + 0.01 * fabs(sum), "the result is wrong");
  }
  printf("%d x %d weights in %zu bytes; the product agrees with the plain form\n", N, K, packed_bytes);
  return EXIT_SUCCESS;
}
