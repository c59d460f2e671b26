/* hotgemm's C API. Every function may be called from any thread, and none aborts or throws. */
#ifndef HOTGEMM_HOTGEMM_H_
#define HOTGEMM_HOTGEMM_H_

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HOTGEMM_API __attribute__((visibility("default")))

typedef enum hotgemm_status {
  HOTGEMM_OK = 0,
  HOTGEMM_INVALID_ARGUMENT = 1, /* nothing was launched */
  HOTGEMM_UNSUPPORTED_DEVICE = 2,
  HOTGEMM_RUNTIME_ERROR = 3 /* from CUDA, or out of host memory */
} hotgemm_status;

/* A matrix has one of the first three, unless its description says otherwise. */
typedef enum hotgemm_dtype {
  HOTGEMM_F16 = 1,
  HOTGEMM_BF16 = 2,
  HOTGEMM_F32 = 3,
  HOTGEMM_I32 = 4,
  HOTGEMM_I64 = 5,
  HOTGEMM_I8 = 6,
  HOTGEMM_E4M3 = 7
} hotgemm_dtype;

/* A gated activation applies to the first n / 2 columns, multiplies them by the others, and gives n / 2 columns. */
typedef enum hotgemm_activation {
  HOTGEMM_IDENTITY = 0,
  HOTGEMM_RELU = 1,
  HOTGEMM_GELU = 2,
  HOTGEMM_GELU_TANH = 3,
  HOTGEMM_SILU = 4,
  HOTGEMM_SWIGLU = 5,        /* gated SiLU */
  HOTGEMM_GEGLU = 6,         /* gated GELU, in its tanh form */
  HOTGEMM_RELU2_GLU = 7,     /* gated squared ReLU */
  HOTGEMM_RELU2 = 8,         /* squared ReLU */
  HOTGEMM_CLAMPED_SWIGLU = 9 /* gated: see hotgemm_clamp */
} hotgemm_activation;

/* HOTGEMM_CLAMPED_SWIGLU is g * sigmoid(alpha * g) * (u + offset), where g is the gate, cut off above `limit`, and u is
 * its partner, clamped to +-limit. gpt-oss has {7, 1.702, 1}. */
typedef struct hotgemm_clamp {
  float limit, alpha, offset;
} hotgemm_clamp;

typedef enum hotgemm_format {
  HOTGEMM_DENSE = 0,
  HOTGEMM_INT4 = 1,
  HOTGEMM_TERNARY = 2,
  HOTGEMM_INT8 = 3,
  HOTGEMM_FP8 = 4,
  HOTGEMM_FP8_BLOCK = 5,
  HOTGEMM_MXFP4 = 6,
  HOTGEMM_NVFP4 = 7,
  HOTGEMM_INT8_WEIGHT_ONLY = 8
} hotgemm_format;

/* How a weight is quantized. Only int4 and int8_weight_only take the last two, which are otherwise 0. */
typedef struct hotgemm_quantization {
  int32_t format;     /* a hotgemm_format */
  int32_t group_size; /* 32, 64 or 128 columns share a scale, or a whole row if 0 */
  int32_t reordered;  /* the groups follow an order of the columns that is stored with the weight */
} hotgemm_quantization;

/* Element (b, i, j) is data[b * batch_stride + i * row_stride + j * column_stride]. Strides count elements and are not
 * negative. An input may repeat itself with a stride of 0. */
typedef struct hotgemm_matrix {
  void* data;
  int32_t dtype; /* a hotgemm_dtype */
  int64_t batch_stride, row_stride, column_stride;
} hotgemm_matrix;

/* out = activation(alpha * rms_norm(x) @ weight^T + bias) + residual + beta * out, for each of `batch` matrices.
 * Start from HOTGEMM_PROBLEM_INIT, which leaves out every optional part. */
typedef struct hotgemm_problem {
  size_t size; /* sizeof(hotgemm_problem), so that the struct can grow */
  int64_t batch, m, n, k;
  float alpha, beta;     /* with beta = 0 the old output is not read */
  hotgemm_matrix x;      /* m by k */
  hotgemm_matrix weight; /* n by k, of x's dtype */
  hotgemm_matrix bias;   /* 1 by n, the same for the whole batch, of x's dtype or fp32; null data for none */
  hotgemm_matrix out;    /* m by n, of x's dtype or fp32; overlaps neither an input nor itself */

  hotgemm_matrix residual;  /* like out, which it may be; null data for none; needs beta = 0 */
  hotgemm_matrix norm_gain; /* 1 by k, of x's dtype or fp32; null data for no norm */
  float norm_epsilon;
  int32_t activation; /* a hotgemm_activation */

  /* Unless dense, weight.data is a packed weight, aligned to 16 bytes, and the rest of `weight` is ignored. x then has
   * a 16-bit dtype, and batch is 1. */
  hotgemm_quantization quantization;

  hotgemm_clamp clamp; /* read only for HOTGEMM_CLAMPED_SWIGLU */

  /* Null data, unless x is quantized already. x then has HOTGEMM_I8 or HOTGEMM_E4M3, as the weight's format has it,
   * and these are its fp32 scales: m by 1, or m by ceil(k / 128) for fp8_block. There is no norm, out has any of the
   * first three dtypes, and the bias and the residual have out's or fp32. */
  hotgemm_matrix x_scales;
} hotgemm_problem;

/* Start from HOTGEMM_OPTIONS_INIT. A null pointer in place of the options means the same. */
typedef struct hotgemm_options {
  size_t size;             /* sizeof(hotgemm_options) */
  int32_t sm_limit;        /* occupy at most this many SMs; 0 for all */
  int32_t portable;        /* use the kernels that run on every GPU, even on Hopper */
  int32_t constant_weight; /* the weight's last write has finished, so it may be read before earlier kernels end */
  int32_t allow_tf32;      /* fp32 operands may be rounded to TF32 */
  int32_t batch_invariant; /* a row's bits depend neither on m nor on the other rows */
  const char* plan;        /* null, or a "plan" that this version's hotgemm_explain or hotgemm_list_plans gave */
} hotgemm_options;

/* The initializers list every field, since -Wextra warns of any that is left out. */
/* clang-format off */
#define HOTGEMM_NONE_ {NULL, 0, 0, 0, 0} /* a matrix that is left out */
#define HOTGEMM_PROBLEM_INIT                                                                                   \
  {sizeof(hotgemm_problem), 1, 0, 0, 0, 1.0f, 0.0f, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_, \
   HOTGEMM_NONE_, HOTGEMM_NONE_, 0.0f, 0, {0, 0, 0}, {0.0f, 0.0f, 0.0f}, HOTGEMM_NONE_}
#define HOTGEMM_OPTIONS_INIT {sizeof(hotgemm_options), 0, 0, 0, 0, 0, NULL}
/* clang-format on */

/* How much scratch memory hotgemm_gemm needs for this call on the current device. Usually none. */
HOTGEMM_API hotgemm_status hotgemm_scratch_bytes(const hotgemm_problem* problem, const hotgemm_options* options,
                                                 size_t* bytes);

/* Enqueues the product on `stream`, a cudaStream_t of the current device. `scratch` is device memory, aligned to 16
 * bytes, that nothing else uses until the product has finished. */
HOTGEMM_API hotgemm_status hotgemm_gemm(const hotgemm_problem* problem, const hotgemm_options* options, void* scratch,
                                        size_t scratch_bytes, void* stream);

/* The plan that hotgemm_gemm would follow, as a JSON object. `card` is null for the current device, or a name such as
 * "H100", which needs no GPU. Data pointers matter only for their alignment, and may be null. `*json` lasts until this
 * thread's next hotgemm call. "prefer_cublas" is null, or says why cuBLAS is likely to be faster on that card. */
HOTGEMM_API hotgemm_status hotgemm_explain(const hotgemm_problem* problem, const hotgemm_options* options,
                                           const char* card, const char** json);

/* Like hotgemm_explain, but a JSON array of every plan that the planner considers, the most promising first. */
HOTGEMM_API hotgemm_status hotgemm_list_plans(const hotgemm_problem* problem, const hotgemm_options* options,
                                              const char* card, const char** json);

#define HOTGEMM_MAX_EXPERTS 1024
#define HOTGEMM_MAX_TOP_K 32

/* A layer of experts. For each token, with a sum over its top_k slots, in order, and e = ids[token, slot]:
 *
 *   out = residual + sum(weights[token, slot] * (hidden[e] @ down[e]^T + down_bias[e]))
 *   hidden[e] = activation(rms_norm(x) @ gate_up[e]^T + gate_up_bias[e])
 *
 * A slot whose id is outside 0 to experts - 1 adds nothing. hidden and each slot's result are rounded to x's dtype.
 * Start from HOTGEMM_EXPERTS_PROBLEM_INIT. Null data leaves an optional matrix out. */
typedef struct hotgemm_experts_problem {
  size_t size; /* sizeof(hotgemm_experts_problem) */
  int64_t tokens, top_k, experts, hidden, intermediate;
  hotgemm_matrix x;       /* tokens by hidden, fp16 or bf16 */
  hotgemm_matrix ids;     /* tokens by top_k, HOTGEMM_I32 or HOTGEMM_I64 */
  hotgemm_matrix weights; /* tokens by top_k, of x's dtype or fp32 */
  hotgemm_matrix out;     /* tokens by hidden, of x's dtype or fp32; overlaps neither an input nor itself */

  /* The batch is the experts. A quantized one is a packed weight, as in hotgemm_problem. */
  hotgemm_matrix gate_up; /* intermediate by hidden, with twice the rows for a gated activation */
  hotgemm_matrix down;    /* hidden by intermediate */
  hotgemm_quantization gate_up_quantization, down_quantization;

  hotgemm_matrix gate_up_bias, down_bias; /* optional; a row for each expert, of x's dtype or fp32 */
  hotgemm_matrix residual;                /* optional; like out, which it may be */
  hotgemm_matrix norm_gain;               /* optional; 1 by hidden, of x's dtype or fp32 */
  float norm_epsilon;
  int32_t activation;  /* a hotgemm_activation */
  hotgemm_clamp clamp; /* read only for HOTGEMM_CLAMPED_SWIGLU */
  int32_t interleaved; /* 1 if gate and up rows alternate in gate_up and its bias, as in gpt-oss */
} hotgemm_experts_problem;

/* out = activation(x @ weight[g]^T + bias[g]) for rows offsets[g - 1] to offsets[g] - 1, where offsets[-1] is 0. Rows
 * past the last offset become zero. An offset counts as no less than the one before it, and as no more than m.
 * Start from HOTGEMM_GROUPED_PROBLEM_INIT. */
typedef struct hotgemm_grouped_problem {
  size_t size; /* sizeof(hotgemm_grouped_problem) */
  int64_t groups, m, n, k;
  hotgemm_matrix x;       /* m by k, fp16 or bf16 */
  hotgemm_matrix weight;  /* n by k; the batch is the groups */
  hotgemm_matrix offsets; /* 1 by groups, HOTGEMM_I32 or HOTGEMM_I64, in device memory */
  hotgemm_matrix bias;    /* groups by n, of x's dtype or fp32; null data for none */
  hotgemm_matrix out;     /* m by n, of x's dtype or fp32; overlaps neither an input nor itself */
  hotgemm_quantization quantization;
  int32_t activation;
  hotgemm_clamp clamp;
  int32_t reserved; /* 0 */
} hotgemm_grouped_problem;

typedef enum hotgemm_score { HOTGEMM_SOFTMAX = 0, HOTGEMM_SIGMOID = 1 } hotgemm_score;

/* Each token's top_k largest of score(logits) + bias, the best first, and the lower id in a tie. The weights are the
 * scores without the bias, divided by their sum if `renormalize`, times `scale`. Ids are distinct and in range even
 * for NaN. Start from HOTGEMM_ROUTE_PROBLEM_INIT. */
typedef struct hotgemm_route_problem {
  size_t size; /* sizeof(hotgemm_route_problem) */
  int64_t tokens, experts, top_k;
  hotgemm_matrix logits;  /* tokens by experts */
  hotgemm_matrix bias;    /* 1 by experts; null data for none */
  hotgemm_matrix ids;     /* written: tokens by top_k, HOTGEMM_I32 */
  hotgemm_matrix weights; /* written: tokens by top_k, fp32 */
  int32_t score;          /* a hotgemm_score */
  int32_t renormalize;
  /* DeepSeek-V3's rule, unless groups is 0: the experts form that many equal groups, at most 32, each worth its two
   * best, and only the best `kept_groups` compete. */
  int32_t groups, kept_groups;
  float scale;
  int32_t reserved; /* 0 */
} hotgemm_route_problem;

/* clang-format off */
#define HOTGEMM_EXPERTS_PROBLEM_INIT                                                                            \
  {sizeof(hotgemm_experts_problem), 0, 0, 0, 0, 0, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_,  \
   HOTGEMM_NONE_, HOTGEMM_NONE_, {0, 0, 0}, {0, 0, 0}, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_,             \
   HOTGEMM_NONE_, 0.0f, HOTGEMM_SWIGLU, {0.0f, 0.0f, 0.0f}, 0}
#define HOTGEMM_GROUPED_PROBLEM_INIT                                                                            \
  {sizeof(hotgemm_grouped_problem), 0, 0, 0, 0, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_,     \
   HOTGEMM_NONE_, {0, 0, 0}, 0, {0.0f, 0.0f, 0.0f}, 0}
#define HOTGEMM_ROUTE_PROBLEM_INIT                                                                              \
  {sizeof(hotgemm_route_problem), 0, 0, 0, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_, HOTGEMM_NONE_,          \
   HOTGEMM_SOFTMAX, 1, 0, 0, 1.0f, 0}
/* clang-format on */

/* These are to their problems what hotgemm_gemm and its three companions are to a hotgemm_problem. None waits for the
 * device or looks at the routing on the host, so one CUDA graph serves every routing. `constant_weight` covers the
 * experts' weights alone. A layer is explained as an object with "plan", "predicted_us", "scratch_bytes" and "card",
 * and with its two products under "gate_up" and "down". */
HOTGEMM_API hotgemm_status hotgemm_experts_scratch_bytes(const hotgemm_experts_problem* problem,
                                                         const hotgemm_options* options, size_t* bytes);
HOTGEMM_API hotgemm_status hotgemm_experts(const hotgemm_experts_problem* problem, const hotgemm_options* options,
                                           void* scratch, size_t scratch_bytes, void* stream);
HOTGEMM_API hotgemm_status hotgemm_experts_explain(const hotgemm_experts_problem* problem,
                                                   const hotgemm_options* options, const char* card, const char** json);
HOTGEMM_API hotgemm_status hotgemm_experts_list_plans(const hotgemm_experts_problem* problem,
                                                      const hotgemm_options* options, const char* card,
                                                      const char** json);

HOTGEMM_API hotgemm_status hotgemm_grouped_scratch_bytes(const hotgemm_grouped_problem* problem,
                                                         const hotgemm_options* options, size_t* bytes);
HOTGEMM_API hotgemm_status hotgemm_grouped(const hotgemm_grouped_problem* problem, const hotgemm_options* options,
                                           void* scratch, size_t scratch_bytes, void* stream);
HOTGEMM_API hotgemm_status hotgemm_grouped_explain(const hotgemm_grouped_problem* problem,
                                                   const hotgemm_options* options, const char* card, const char** json);
HOTGEMM_API hotgemm_status hotgemm_grouped_list_plans(const hotgemm_grouped_problem* problem,
                                                      const hotgemm_options* options, const char* card,
                                                      const char** json);

/* Enqueues the choice of experts. Of the options, only sm_limit matters. */
HOTGEMM_API hotgemm_status hotgemm_route(const hotgemm_route_problem* problem, const hotgemm_options* options,
                                         void* stream);

/* A quantized weight of n rows and k columns in its plain form: row-major arrays in device memory, without gaps.
 * Start from HOTGEMM_PLAIN_WEIGHT_INIT. The weight in row i and column order[j] is (code(i, j) - zero point) * scale.
 *
 * FP4 weights are multiplied by their block scale too.
 *
 *   format             code                       scales                            block_scales
 *   int4               4 bits, unsigned           n by ceil(k / group_size or k)
 *   int8_weight_only   8 bits, unsigned           the same
 *   ternary            2 bits, two's complement   n by 1
 *   int8               8 bits, two's complement   n by 1
 *   fp8                E4M3                       n by 1
 *   fp8_block          E4M3                       ceil(n / 128) by ceil(k / 128)
 *   mxfp4              E2M1                       null                              E8M0, n by ceil(k / 32)
 *   nvfp4              E2M1                       n by 1                            E4M3, n by ceil(k / 16)
 */
typedef struct hotgemm_plain_weight {
  size_t size; /* sizeof(hotgemm_plain_weight) */
  int64_t n, k;
  hotgemm_quantization quantization;
  uint8_t* codes; /* n rows of ceil(k * bits / 8) bytes; a byte's first code is in its lowest bits */
  /* Where there are zero points, packing keeps 19 significant bits of an int4 scale and 16 of an int8_weight_only one,
   * and a product rounds it to x's dtype. */
  float* scales;
  /* One for each scale: from 0 to 31 for int4, where hotgemm_pack reads null as 8 everywhere, and any for
   * int8_weight_only, where null is 128. Other formats have none. */
  uint8_t* zero_points;
  int32_t* order;        /* a permutation of 0 to k - 1 if quantization.reordered, and otherwise null */
  uint8_t* block_scales; /* FP4 only; packing moves the sign of a negative one into its codes */
  int64_t experts;       /* 0 for one matrix; otherwise every array holds this many matrices' in turn */
} hotgemm_plain_weight;

/* clang-format off */
#define HOTGEMM_PLAIN_WEIGHT_INIT {sizeof(hotgemm_plain_weight), 0, 0, {0, 0, 0}, NULL, NULL, NULL, NULL, NULL, 0}
/* clang-format on */

/* Enqueues the quantization of an n by k `matrix`, whose batch is the experts, into the arrays of `plain`, which is not
 * reordered. */
HOTGEMM_API hotgemm_status hotgemm_quantize(const hotgemm_matrix* matrix, const hotgemm_plain_weight* plain,
                                            void* stream);

/* The size of the packed weight. This reads none of the pointers in `plain`, and needs no GPU. */
HOTGEMM_API hotgemm_status hotgemm_packed_bytes(const hotgemm_plain_weight* plain, size_t* bytes);

/* Enqueues the packing of `plain` into device memory of that size, aligned to 16 bytes. The result is what
 * hotgemm_gemm takes, on any GPU. Its layout is private and may change with any version: save the plain form instead.
 */
HOTGEMM_API hotgemm_status hotgemm_pack(const hotgemm_plain_weight* plain, void* packed, void* stream);

/* The reverse: fills the arrays of `plain`, whose sizes and quantization are those that `packed` was made with. */
HOTGEMM_API hotgemm_status hotgemm_unpack(const void* packed, const hotgemm_plain_weight* plain, void* stream);

/* Why this thread's latest failed call failed. */
HOTGEMM_API const char* hotgemm_last_error(void);

/* A JSON object with "version", "cuda", "architectures", "cards" and "kernels". */
HOTGEMM_API const char* hotgemm_build_info(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* HOTGEMM_HOTGEMM_H_ */
