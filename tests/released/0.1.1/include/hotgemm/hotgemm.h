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

typedef enum hotgemm_dtype { HOTGEMM_F16 = 1, HOTGEMM_BF16 = 2, HOTGEMM_F32 = 3 } hotgemm_dtype;

/* A gated activation applies to the first n / 2 columns, multiplies them by the others, and gives n / 2 columns. */
typedef enum hotgemm_activation {
  HOTGEMM_IDENTITY = 0,
  HOTGEMM_RELU = 1,
  HOTGEMM_GELU = 2,
  HOTGEMM_GELU_TANH = 3,
  HOTGEMM_SILU = 4,
  HOTGEMM_SWIGLU = 5,   /* gated SiLU */
  HOTGEMM_GEGLU = 6,    /* gated GELU, in its tanh form */
  HOTGEMM_RELU2_GLU = 7 /* gated squared ReLU */
} hotgemm_activation;

typedef enum hotgemm_format {
  HOTGEMM_DENSE = 0,
  HOTGEMM_INT4 = 1,
  HOTGEMM_TERNARY = 2,
  HOTGEMM_INT8 = 3,
  HOTGEMM_FP8 = 4,
  HOTGEMM_FP8_BLOCK = 5
} hotgemm_format;

/* How a weight is quantized. */
typedef struct hotgemm_quantization {
  int32_t format;     /* a hotgemm_format */
  int32_t group_size; /* int4: 32, 64 or 128 columns share a scale, or a whole row if 0; otherwise 0 */
  int32_t reordered;  /* int4: the groups follow an order of the columns that is stored with the weight */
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

/* clang-format off */
#define HOTGEMM_PROBLEM_INIT {sizeof(hotgemm_problem), 1, 0, 0, 0, 1.0f, 0.0f}
#define HOTGEMM_OPTIONS_INIT {sizeof(hotgemm_options)}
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
 * thread's next hotgemm call. */
HOTGEMM_API hotgemm_status hotgemm_explain(const hotgemm_problem* problem, const hotgemm_options* options,
                                           const char* card, const char** json);

/* Like hotgemm_explain, but a JSON array of every plan that the planner considers, the most promising first. */
HOTGEMM_API hotgemm_status hotgemm_list_plans(const hotgemm_problem* problem, const hotgemm_options* options,
                                              const char* card, const char** json);

/* A quantized weight of n rows and k columns in its plain form: row-major arrays in device memory, without gaps.
 * Start from HOTGEMM_PLAIN_WEIGHT_INIT. The weight in row i and column order[j] is (code(i, j) - zero point) * scale.
 *
 *   format      code                       scales
 *   int4        4 bits, unsigned           n by ceil(k / group_size), or n by 1 for whole rows
 *   ternary     2 bits, two's complement   n by 1
 *   int8        8 bits, two's complement   n by 1
 *   fp8         E4M3                       n by 1
 *   fp8_block   E4M3                       ceil(n / 128) by ceil(k / 128)
 */
typedef struct hotgemm_plain_weight {
  size_t size; /* sizeof(hotgemm_plain_weight) */
  int64_t n, k;
  hotgemm_quantization quantization;
  uint8_t* codes;       /* n rows of ceil(k * bits / 8) bytes; a byte's first code is in its lowest bits */
  float* scales;        /* packing keeps 19 significant bits of an int4 scale, and a product rounds it to x's dtype */
  uint8_t* zero_points; /* int4 only: one for each scale, from 0 to 31; hotgemm_pack reads null as 8 everywhere */
  int32_t* order;       /* a permutation of 0 to k - 1 if quantization.reordered, and otherwise null */
} hotgemm_plain_weight;

/* clang-format off */
#define HOTGEMM_PLAIN_WEIGHT_INIT {sizeof(hotgemm_plain_weight)}
/* clang-format on */

/* Enqueues the quantization of an n by k `matrix`, of any dtype, into the arrays of `plain`, which is not reordered. */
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
