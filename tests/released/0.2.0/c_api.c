/* Uses every function, field and constant that 0.2.0 added to the C API, on the twin's host pointers. */
#include <hotgemm/hotgemm.h>
#include <math.h>
#include <string.h>

#include "../matrices.h"

enum { kExperts = 4, kTopK = 2, kM = 3, kN = 8, kK = 64, kGroup = 32 };

static const hotgemm_clamp kClamp = {3, 0.5F, 1};

static double clamped_swiglu(double gate, double up) {
  const double g = fmin(gate, kClamp.limit), u = fmax(-kClamp.limit, fmin(up, kClamp.limit));
  return g / (1 + exp(-kClamp.alpha * g)) * (u + kClamp.offset);
}

static double dot(hotgemm_matrix x, int i, hotgemm_matrix weight, int expert, int j) {
  double sum = 0;
  for (int k = 0; k < kK; ++k) sum += get(x, 0, i, k) * get(weight, expert, j, k);
  return sum;
}

static hotgemm_plain_weight blank_weight(hotgemm_quantization quantization, int experts, int n, int k) {
  const int format = quantization.format, most = kExperts * n * k;
  hotgemm_plain_weight plain = HOTGEMM_PLAIN_WEIGHT_INIT;
  plain.experts = experts;
  plain.n = n;
  plain.k = k;
  plain.quantization = quantization;
  plain.codes = device_memory(most);
  if (format != HOTGEMM_MXFP4) plain.scales = device_memory(most);
  if (format == HOTGEMM_INT8_WEIGHT_ONLY) plain.zero_points = device_memory(most);
  if (format == HOTGEMM_MXFP4 || format == HOTGEMM_NVFP4) plain.block_scales = device_memory(most);
  return plain;
}

/* Quantizes and packs, and checks that unpacking gives the codes back. */
static hotgemm_matrix packed(hotgemm_matrix dense, hotgemm_quantization quantization, int experts, int n, int k) {
  const hotgemm_plain_weight plain = blank_weight(quantization, experts, n, k);
  const hotgemm_plain_weight back = blank_weight(quantization, experts, n, k);
  size_t bytes = 0;
  EXPECT_OK(hotgemm_quantize(GUARDED(dense), GUARDED(plain), NULL));
  EXPECT_OK(hotgemm_packed_bytes(GUARDED(plain), &bytes));
  const hotgemm_matrix result = {device_memory(bytes), 0, 0, 0, 0};
  EXPECT_OK(hotgemm_pack(GUARDED(plain), result.data, NULL));
  EXPECT_OK(hotgemm_unpack(result.data, GUARDED(back), NULL));
  EXPECT(memcmp(back.codes, plain.codes, kExperts * n * k) == 0);
  if (plain.block_scales) EXPECT(memcmp(back.block_scales, plain.block_scales, kExperts * n * k) == 0);
  return result;
}

static hotgemm_problem random_problem(void) {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.m = kM;
  problem.n = kN;
  problem.k = kK;
  problem.x = random_batch(HOTGEMM_F16, 1, kM, kK);
  problem.weight = random_batch(HOTGEMM_F16, 1, kN, kK);
  problem.out = random_batch(HOTGEMM_F32, 1, kM, kN);
  return problem;
}

static void multiply(hotgemm_problem problem) {
  size_t bytes = SIZE_MAX;
  EXPECT_OK(hotgemm_scratch_bytes(GUARDED(problem), NULL, &bytes));
  EXPECT_OK(hotgemm_gemm(GUARDED(problem), NULL, device_memory(bytes), bytes, NULL));
}

static void test_relu2(void) {
  hotgemm_problem problem = random_problem();
  problem.activation = HOTGEMM_RELU2;
  multiply(problem);
  for (int i = 0; i < kM; ++i)
    for (int j = 0; j < kN; ++j)
      EXPECT(get(problem.out, 0, i, j) == pow(fmax(dot(problem.x, i, problem.weight, 0, j), 0), 2));
}

static void test_clamp(void) {
  hotgemm_problem problem = random_problem();
  problem.activation = HOTGEMM_CLAMPED_SWIGLU;
  problem.clamp = kClamp;
  multiply(problem);
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN / 2; ++j) {
      const double gate = dot(problem.x, i, problem.weight, 0, j),
                   up = dot(problem.x, i, problem.weight, 0, kN / 2 + j);
      EXPECT(fabs(get(problem.out, 0, i, j) - clamped_swiglu(gate, up)) < 1e-3);
    }
  }
}

static void test_quantized_x(hotgemm_format format, hotgemm_dtype dtype, uint8_t one, uint8_t minus_one) {
  const hotgemm_problem dense = random_problem();
  const uint8_t code_of[] = {minus_one, 0, one};
  uint8_t* codes = device_memory(kM * kK);
  float scales[kM] = {0.5F, 2, 4};
  for (int at = 0; at < kM * kK; ++at) codes[at] = code_of[1 + (int)get(dense.x, 0, 0, at)];
  hotgemm_problem problem = dense;
  problem.quantization.format = format;
  problem.weight = packed(dense.weight, problem.quantization, 0, kN, kK);
  problem.x = (hotgemm_matrix){codes, dtype, 0, kK, 1};
  problem.x_scales = (hotgemm_matrix){scales, HOTGEMM_F32, 0, 1, 1};
  multiply(problem);
  for (int i = 0; i < kM; ++i)
    for (int j = 0; j < kN; ++j)
      EXPECT(fabs(get(dense.out, 0, i, j) - scales[i] * dot(dense.x, i, dense.weight, 0, j)) < 1e-3);
}

/* The second group is empty, and the last row is in none. */
static void test_grouped(hotgemm_format format, int group_size, double tolerance) {
  enum { kRows = 5 };
  int64_t offsets[kExperts] = {1, 1, 3, 4};
  const int group_of[kRows - 1] = {0, 2, 2, 3};
  const hotgemm_matrix dense = random_batch(HOTGEMM_F16, kExperts, kN, kK);
  hotgemm_grouped_problem problem = HOTGEMM_GROUPED_PROBLEM_INIT;
  problem.groups = kExperts;
  problem.m = kRows;
  problem.n = kN;
  problem.k = kK;
  problem.x = random_batch(HOTGEMM_F16, 1, kRows, kK);
  problem.quantization = (hotgemm_quantization){format, group_size, 0};
  problem.weight = format == HOTGEMM_DENSE ? dense : packed(dense, problem.quantization, kExperts, kN, kK);
  problem.offsets = (hotgemm_matrix){offsets, HOTGEMM_I64, 0, kExperts, 1};
  problem.bias = random_batch(HOTGEMM_F32, 1, kExperts, kN);
  problem.out = random_batch(HOTGEMM_F32, 1, kRows, kN / 2);
  problem.activation = HOTGEMM_CLAMPED_SWIGLU;
  problem.clamp = kClamp;

  size_t bytes = SIZE_MAX;
  EXPECT_OK(hotgemm_grouped_scratch_bytes(GUARDED(problem), NULL, &bytes));
  EXPECT_OK(hotgemm_grouped(GUARDED(problem), NULL, device_memory(bytes), bytes, NULL));
  for (int i = 0; i < kRows - 1; ++i) {
    double sums[kN];
    for (int j = 0; j < kN; ++j)
      sums[j] = dot(problem.x, i, dense, group_of[i], j) + get(problem.bias, 0, group_of[i], j);
    for (int j = 0; j < kN / 2; ++j)
      EXPECT(fabs(get(problem.out, 0, i, j) - clamped_swiglu(sums[j], sums[kN / 2 + j])) < tolerance);
  }
  for (int j = 0; j < kN / 2; ++j) EXPECT(get(problem.out, 0, kRows - 1, j) == 0);

  const char* json = NULL;
  EXPECT_OK(hotgemm_grouped_explain(GUARDED(problem), NULL, "H100", &json));
  EXPECT(has(json, "\"plan\""));
  EXPECT_OK(hotgemm_grouped_list_plans(GUARDED(problem), NULL, "H100", &json));
  EXPECT(json[0] == '[' && has(json, "\"plan\""));
}

/* Column j of an expert's result for token i, from a layer whose weights are dense. */
static double expert_result(const hotgemm_experts_problem* layer, int expert, int i, int j) {
  double squares = 0, sums[2 * kN], result = get(layer->down_bias, 0, expert, j);
  for (int k = 0; k < kK; ++k) squares += pow(get(layer->x, 0, i, k), 2);
  const double norm = sqrt(squares / kK + layer->norm_epsilon);
  for (int row = 0; row < 2 * kN; ++row) {
    sums[row] = get(layer->gate_up_bias, 0, expert, row);
    for (int k = 0; k < kK; ++k)
      sums[row] += get(layer->x, 0, i, k) / norm * get(layer->norm_gain, 0, 0, k) * get(layer->gate_up, expert, row, k);
  }
  for (int h = 0; h < kN; ++h) {
    const int gate = layer->interleaved ? 2 * h : h, up = gate + (layer->interleaved ? 1 : kN);
    result += clamped_swiglu(sums[gate], sums[up]) * get(layer->down, expert, j, h);
  }
  return result;
}

static void test_experts(hotgemm_format format, int interleaved) {
  int32_t ids[kM][kTopK] = {{3, 0}, {1, 1}, {kExperts, 2}};
  float weights[kM][kTopK] = {{0.5F, 0.25F}, {1, -0.5F}, {2, 0.75F}};
  hotgemm_experts_problem dense = HOTGEMM_EXPERTS_PROBLEM_INIT;
  EXPECT(dense.activation == HOTGEMM_SWIGLU);
  dense.tokens = kM;
  dense.top_k = kTopK;
  dense.experts = kExperts;
  dense.hidden = kK;
  dense.intermediate = kN;
  dense.x = random_batch(HOTGEMM_F16, 1, kM, kK);
  dense.ids = (hotgemm_matrix){ids, HOTGEMM_I32, 0, kTopK, 1};
  dense.weights = (hotgemm_matrix){weights, HOTGEMM_F32, 0, kTopK, 1};
  dense.out = random_batch(HOTGEMM_F32, 1, kM, kK);
  dense.gate_up = random_batch(HOTGEMM_F16, kExperts, 2 * kN, kK);
  dense.down = random_batch(HOTGEMM_F16, kExperts, kK, kN);
  dense.gate_up_bias = random_batch(HOTGEMM_F16, 1, kExperts, 2 * kN);
  dense.down_bias = random_batch(HOTGEMM_F32, 1, kExperts, kK);
  dense.residual = random_batch(HOTGEMM_F32, 1, kM, kK);
  dense.norm_gain = random_batch(HOTGEMM_F16, 1, 1, kK);
  dense.norm_epsilon = 0.5F;
  dense.activation = HOTGEMM_CLAMPED_SWIGLU;
  dense.clamp = kClamp;
  dense.interleaved = interleaved;

  hotgemm_experts_problem layer = dense;
  if (format != HOTGEMM_DENSE) {
    layer.gate_up_quantization.format = layer.down_quantization.format = format;
    layer.gate_up = packed(dense.gate_up, layer.gate_up_quantization, kExperts, 2 * kN, kK);
    layer.down = packed(dense.down, layer.down_quantization, kExperts, kK, kN);
  }
  size_t bytes = SIZE_MAX;
  EXPECT_OK(hotgemm_experts_scratch_bytes(GUARDED(layer), NULL, &bytes));
  EXPECT_OK(hotgemm_experts(GUARDED(layer), NULL, device_memory(bytes), bytes, NULL));
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kK; ++j) {
      double expected = get(dense.residual, 0, i, j);
      for (int slot = 0; slot < kTopK; ++slot)
        if (ids[i][slot] < kExperts) expected += weights[i][slot] * expert_result(&dense, ids[i][slot], i, j);
      EXPECT(fabs(get(dense.out, 0, i, j) - expected) < 0.05);
    }
  }

  const char* json = NULL;
  EXPECT_OK(hotgemm_experts_explain(GUARDED(layer), NULL, "H100", &json));
  EXPECT(has(json, "\"plan\"") && has(json, "\"predicted_us\"") && has(json, "\"scratch_bytes\""));
  EXPECT(has(json, "\"card\"") && has(json, "\"gate_up\"") && has(json, "\"down\""));
  EXPECT_OK(hotgemm_experts_list_plans(GUARDED(layer), NULL, "H100", &json));
  EXPECT(json[0] == '[' && has(json, "\"plan\""));
}

static void test_route(void) {
  _Static_assert(HOTGEMM_MAX_EXPERTS >= 1024 && HOTGEMM_MAX_TOP_K >= 32, "limits only grow");
  float logits[kExperts] = {2, -9, 0, 1}, bias[kExperts] = {0, 0, 0.5F, 0}, weights[kTopK] = {0};
  int32_t ids[kTopK] = {0};
  hotgemm_route_problem problem = HOTGEMM_ROUTE_PROBLEM_INIT;
  problem.tokens = 1;
  problem.experts = kExperts;
  problem.top_k = kTopK;
  problem.logits = (hotgemm_matrix){logits, HOTGEMM_F32, 0, kExperts, 1};
  problem.ids = (hotgemm_matrix){ids, HOTGEMM_I32, 0, kTopK, 1};
  problem.weights = (hotgemm_matrix){weights, HOTGEMM_F32, 0, kTopK, 1};
  EXPECT(problem.score == HOTGEMM_SOFTMAX);
  EXPECT_OK(hotgemm_route(GUARDED(problem), NULL, NULL));
  EXPECT(ids[0] == 0 && ids[1] == 3 && fabs(weights[1] - 1 / (1 + exp(1))) < 1e-5);

  /* The best expert is in the worse group, and the bias puts the other two the other way round. */
  problem.score = HOTGEMM_SIGMOID;
  problem.bias = (hotgemm_matrix){bias, HOTGEMM_F32, 0, kExperts, 1};
  problem.groups = 2;
  problem.kept_groups = 1;
  problem.renormalize = 0;
  problem.scale = 3;
  EXPECT_OK(hotgemm_route(GUARDED(problem), NULL, NULL));
  EXPECT(ids[0] == 2 && ids[1] == 3 && fabsf(weights[0] - 1.5F) < 1e-5);
}

int main(void) {
  declare_all_memory();
  test_relu2();
  test_clamp();
  test_quantized_x(HOTGEMM_INT8, HOTGEMM_I8, 0x01, 0xff);
  test_quantized_x(HOTGEMM_FP8, HOTGEMM_E4M3, 0x38, 0xb8);
  test_grouped(HOTGEMM_DENSE, 0, 1e-3);
  test_grouped(HOTGEMM_MXFP4, 0, 1e-3);
  test_grouped(HOTGEMM_NVFP4, 0, 0.02);
  test_grouped(HOTGEMM_INT8_WEIGHT_ONLY, kGroup, 0.3);
  test_experts(HOTGEMM_DENSE, 0);
  test_experts(HOTGEMM_DENSE, 1);
  test_experts(HOTGEMM_MXFP4, 0);
  test_route();
  return EXIT_SUCCESS;
}
