/* Uses every function, field and constant of the C API of 0.1.1, on the twin's host pointers. */
#include <hotgemm/hotgemm.h>
#include <math.h>
#include <string.h>

#include "../matrices.h"

_Static_assert(HOTGEMM_OK == 0 && HOTGEMM_INVALID_ARGUMENT == 1, "statuses keep their numbers");
_Static_assert(HOTGEMM_UNSUPPORTED_DEVICE == 2 && HOTGEMM_RUNTIME_ERROR == 3, "statuses keep their numbers");

enum { kBatch = 2, kM = 3, kN = 8, kK = 64, kGroup = 32 };

static hotgemm_matrix random_matrix(hotgemm_dtype dtype, int rows, int columns) {
  return random_batch(dtype, kBatch, rows, columns);
}

static hotgemm_problem random_problem(hotgemm_dtype dtype) {
  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.m = kM;
  problem.n = kN;
  problem.k = kK;
  problem.x = random_matrix(dtype, kM, kK);
  problem.weight = random_matrix(dtype, kN, kK);
  problem.out = random_matrix(HOTGEMM_F32, kM, kN);
  return problem;
}

static void multiply(hotgemm_problem problem, const hotgemm_options* options) {
  size_t bytes = SIZE_MAX;
  EXPECT_OK(hotgemm_scratch_bytes(GUARDED(problem), options, &bytes));
  EXPECT_OK(hotgemm_gemm(GUARDED(problem), options, bytes != 0 ? device_memory(bytes) : NULL, bytes, NULL));
}

static double dot(const hotgemm_problem* problem, int b, int i, int j) {
  double sum = 0;
  for (int k = 0; k < kK; ++k) sum += get(problem->x, b, i, k) * get(problem->weight, b, j, k);
  return sum;
}

static void expect_product(const hotgemm_problem* problem, double tolerance) {
  for (int i = 0; i < kM; ++i)
    for (int j = 0; j < kN; ++j) EXPECT(fabs(get(problem->out, 0, i, j) - dot(problem, 0, i, j)) <= tolerance);
}

static void test_scaled_batch(hotgemm_dtype dtype) {
  hotgemm_problem problem = random_problem(dtype);
  problem.batch = kBatch;
  problem.alpha = 2;
  problem.beta = -3;
  problem.weight.row_stride = 1;
  problem.weight.column_stride = kN;
  problem.out = random_matrix(dtype, kM, kN);
  hotgemm_matrix before = problem.out;
  before.data = guarded(problem.out.data, sizeof(float) * kBatch * kM * kN);
  multiply(problem, NULL);
  for (int b = 0; b < kBatch; ++b)
    for (int i = 0; i < kM; ++i)
      for (int j = 0; j < kN; ++j)
        EXPECT(get(problem.out, b, i, j) == 2 * dot(&problem, b, i, j) - 3 * get(before, b, i, j));
}

static double activate(hotgemm_activation activation, double v) {
  if (activation == HOTGEMM_RELU) return fmax(v, 0);
  if (activation == HOTGEMM_RELU2_GLU) return v * fmax(v, 0);
  if (activation == HOTGEMM_GELU) return v / 2 * (1 + erf(v / sqrt(2)));
  if (activation == HOTGEMM_SILU || activation == HOTGEMM_SWIGLU) return v / (1 + exp(-v));
  if (activation == HOTGEMM_IDENTITY) return v;
  return v / 2 * (1 + tanh(sqrt(2 / M_PI) * (v + 0.044715 * v * v * v)));
}

/* The tolerance tells the two forms of GELU apart. */
static void test_epilogue(hotgemm_activation activation, int gated) {
  hotgemm_problem problem = random_problem(HOTGEMM_F16);
  const int columns = gated ? kN / 2 : kN;
  problem.alpha = 0.25F;
  problem.activation = activation;
  problem.bias = random_matrix(HOTGEMM_F16, 1, kN);
  problem.residual = random_matrix(HOTGEMM_F32, kM, columns);
  multiply(problem, NULL);
  for (int i = 0; i < kM; ++i) {
    double sums[kN];
    for (int j = 0; j < kN; ++j) sums[j] = dot(&problem, 0, i, j) / 4 + get(problem.bias, 0, 0, j);
    for (int j = 0; j < columns; ++j) {
      const double activated = activate(activation, sums[j]) * (gated ? sums[columns + j] : 1);
      EXPECT(fabs(get(problem.out, 0, i, j) - activated - get(problem.residual, 0, i, j)) < 1e-4);
    }
  }
}

static void test_norm(void) {
  hotgemm_problem problem = random_problem(HOTGEMM_F16);
  problem.norm_gain = random_matrix(HOTGEMM_F32, 1, kK);
  problem.norm_epsilon = 0.5F;
  multiply(problem, NULL);
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN; ++j) {
      double squares = 0, sum = 0;
      for (int k = 0; k < kK; ++k) {
        const double x = get(problem.x, 0, i, k);
        squares += x * x;
        sum += x * get(problem.norm_gain, 0, 0, k) * get(problem.weight, 0, j, k);
      }
      EXPECT(fabs(get(problem.out, 0, i, j) - sum / sqrt(squares / kK + 0.5)) < 0.02);
    }
  }
}

static const char* explain(hotgemm_problem problem, hotgemm_options options, const char* card) {
  const char* json = NULL;
  EXPECT_OK(hotgemm_explain(GUARDED(problem), GUARDED(options), card, &json));
  return json;
}

static const char* value_of(const char* json, const char* quoted_key) {
  EXPECT(has(json, quoted_key));
  const char* colon = strstr(json, quoted_key) + strlen(quoted_key);
  return colon + strspn(colon, ": \"");
}

static void test_options(void) {
  const hotgemm_options defaults = HOTGEMM_OPTIONS_INIT;
  hotgemm_options portable = defaults, limited = defaults, early = defaults, rounded = defaults, invariant = defaults;
  portable.portable = 1;
  limited.sm_limit = 2;
  early.constant_weight = 1;
  rounded.allow_tf32 = 1;
  invariant.batch_invariant = 1;
  const hotgemm_options all[] = {defaults, portable, limited, early, rounded, invariant};
  for (size_t i = 0; i < sizeof(all) / sizeof(all[0]); ++i) {
    const hotgemm_problem problem = random_problem(HOTGEMM_BF16);
    multiply(problem, GUARDED(all[i]));
    expect_product(&problem, 0);
  }

  hotgemm_problem large = HOTGEMM_PROBLEM_INIT;
  large.m = large.n = large.k = 4096;
  large.x = large.weight = large.out = (hotgemm_matrix){NULL, HOTGEMM_F32, 0, 4096, 1};
  EXPECT(!has(value_of(explain(large, defaults, "H100"), "\"kernel\""), "tf32"));
  EXPECT(has(value_of(explain(large, rounded, "H100"), "\"kernel\""), "tf32"));
  large.x.dtype = large.weight.dtype = HOTGEMM_F16;
  EXPECT(!has(explain(large, defaults, NULL), "\"portable\""));
  EXPECT(has(explain(large, portable, NULL), "\"portable\""));
  EXPECT(has(explain(large, defaults, "A100"), "\"portable\""));
  EXPECT(strtol(value_of(explain(large, limited, NULL), "\"blocks\""), NULL, 10) <= 2);
  EXPECT(has(explain(large, invariant, NULL), "for every M"));
}

static void test_named_plan(void) {
  const hotgemm_problem problem = random_problem(HOTGEMM_F16);
  hotgemm_options options = HOTGEMM_OPTIONS_INIT;
  const char* plans = NULL;
  EXPECT_OK(hotgemm_list_plans(GUARDED(problem), GUARDED(options), NULL, &plans));
  EXPECT(plans[0] == '[');
  const char* second = value_of(value_of(plans, "\"plan\""), "\"plan\"");
  char name[256] = {0};
  EXPECT(sscanf(second, "%255[^\"]", name) == 1);
  options.plan = name;
  EXPECT(has(explain(problem, options, NULL), name));
  multiply(problem, GUARDED(options));
  expect_product(&problem, 0);
}

static hotgemm_plain_weight blank_weight(hotgemm_quantization quantization) {
  hotgemm_plain_weight plain = HOTGEMM_PLAIN_WEIGHT_INIT;
  plain.n = kN;
  plain.k = kK;
  plain.quantization = quantization;
  plain.codes = device_memory(kN * kK);
  plain.scales = device_memory(sizeof(float) * kN * kK / kGroup);
  if (quantization.format == HOTGEMM_INT4) plain.zero_points = device_memory(kN * kK / kGroup);
  if (quantization.reordered) plain.order = device_memory(sizeof(int32_t) * kK);
  return plain;
}

/* Packs `plain`, which stands for the problem's dense weight, multiplies by it, and unpacks it again. */
static void check_packed(hotgemm_problem dense, hotgemm_plain_weight plain, double tolerance) {
  size_t bytes = 0;
  EXPECT_OK(hotgemm_packed_bytes(GUARDED(plain), &bytes));
  hotgemm_problem problem = dense;
  problem.weight.data = device_memory(bytes);
  problem.quantization = plain.quantization;
  EXPECT_OK(hotgemm_pack(GUARDED(plain), problem.weight.data, NULL));
  multiply(problem, NULL);
  expect_product(&dense, tolerance);

  const hotgemm_plain_weight back = blank_weight(plain.quantization);
  EXPECT_OK(hotgemm_unpack(problem.weight.data, GUARDED(back), NULL));
  EXPECT(memcmp(back.codes, plain.codes, kN * kK) == 0);
  for (int i = 0; i < kN * kK / kGroup; ++i) EXPECT(back.scales[i] == plain.scales[i]);
  if (plain.zero_points) EXPECT(memcmp(back.zero_points, plain.zero_points, kN * kK / kGroup) == 0);
  if (plain.order) EXPECT(memcmp(back.order, plain.order, sizeof(int32_t) * kK) == 0);
}

static void test_quantize(hotgemm_format format, int group_size, double tolerance) {
  const hotgemm_problem dense = random_problem(HOTGEMM_F16);
  const hotgemm_plain_weight plain = blank_weight((hotgemm_quantization){format, group_size, 0});
  EXPECT(dense.quantization.format == HOTGEMM_DENSE);
  EXPECT_OK(hotgemm_quantize(GUARDED(dense.weight), GUARDED(plain), NULL));
  check_packed(dense, plain, tolerance);
}

/* The plain form as the header defines it, with no zero points given. */
static void test_own_codes(void) {
  const hotgemm_problem dense = random_problem(HOTGEMM_BF16);
  hotgemm_plain_weight plain =
      blank_weight((hotgemm_quantization){.format = HOTGEMM_INT4, .group_size = kGroup, .reordered = 1});
  plain.zero_points = NULL;
  for (int j = 0; j < kK; ++j) plain.order[j] = (5 * j + 3) % kK;
  for (int i = 0; i < kN; ++i) {
    for (int j = 0; j < kK; ++j) {
      const float scale = j < kGroup ? 0.5F : 0.25F;
      const int code = 8 + (int)(get(dense.weight, 0, i, plain.order[j]) / scale);
      plain.scales[(i * kK + j) / kGroup] = scale;
      plain.codes[(i * kK + j) / 2] |= code << (j % 2 * 4);
    }
  }
  check_packed(dense, plain, 0);
}

static void test_refusal(void) {
  hotgemm_problem problem = random_problem(HOTGEMM_F16);
  problem.weight.dtype = HOTGEMM_BF16;
  const hotgemm_status status = hotgemm_gemm(GUARDED(problem), NULL, NULL, 0, NULL);
  EXPECT(status == HOTGEMM_INVALID_ARGUMENT && has(hotgemm_last_error(), "dtype"));
}

static void test_build_info(void) {
  const char* info = hotgemm_build_info();
  EXPECT(has(info, "\"version\"") && has(info, "\"cuda\"") && has(info, "\"kernels\""));
  EXPECT(has(value_of(info, "\"architectures\""), "sm_90a") && has(value_of(info, "\"cards\""), "H100"));
}

int main(void) {
  declare_all_memory();
  test_scaled_batch(HOTGEMM_F16);
  test_scaled_batch(HOTGEMM_BF16);
  test_scaled_batch(HOTGEMM_F32);
  test_epilogue(HOTGEMM_IDENTITY, 0);
  test_epilogue(HOTGEMM_RELU, 0);
  test_epilogue(HOTGEMM_GELU, 0);
  test_epilogue(HOTGEMM_GELU_TANH, 0);
  test_epilogue(HOTGEMM_SILU, 0);
  test_epilogue(HOTGEMM_SWIGLU, 1);
  test_epilogue(HOTGEMM_GEGLU, 1);
  test_epilogue(HOTGEMM_RELU2_GLU, 1);
  test_norm();
  test_options();
  test_named_plan();
  test_quantize(HOTGEMM_INT4, kGroup, 2);
  test_quantize(HOTGEMM_INT4, 0, 2);
  test_quantize(HOTGEMM_TERNARY, 0, 1e-3);
  test_quantize(HOTGEMM_INT8, 0, 1e-3);
  test_quantize(HOTGEMM_FP8, 0, 1e-3);
  test_quantize(HOTGEMM_FP8_BLOCK, 0, 1e-3);
  test_own_codes();
  test_refusal();
  test_build_info();
  return EXIT_SUCCESS;
}
