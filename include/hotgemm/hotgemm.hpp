// The C API for C++: structs that initialize themselves, dtypes that follow from pointers, and exceptions.
#pragma once

#include <hotgemm/hotgemm.h>

#include <stdexcept>
#include <string>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names, declared here so that this header needs no toolkit
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
// NOLINTEND(bugprone-reserved-identifier)

namespace hotgemm {
inline namespace api {  // apart from the library's inner names

struct Error : std::runtime_error {
  Error(hotgemm_status code, const char* message) : std::runtime_error(message), status(code) {}
  hotgemm_status status;
};

inline void check(hotgemm_status status) {
  if (status != HOTGEMM_OK) throw Error(status, hotgemm_last_error());
}

constexpr hotgemm_dtype dtype_of(const __half* /*data*/) { return HOTGEMM_F16; }
constexpr hotgemm_dtype dtype_of(const __nv_bfloat16* /*data*/) { return HOTGEMM_BF16; }
constexpr hotgemm_dtype dtype_of(const float* /*data*/) { return HOTGEMM_F32; }
constexpr hotgemm_dtype dtype_of(const int32_t* /*data*/) { return HOTGEMM_I32; }
constexpr hotgemm_dtype dtype_of(const int64_t* /*data*/) { return HOTGEMM_I64; }
constexpr hotgemm_dtype dtype_of(const int8_t* /*data*/) { return HOTGEMM_I8; }
constexpr hotgemm_dtype dtype_of(const __nv_fp8_e4m3* /*data*/) { return HOTGEMM_E4M3; }

template <class T>
hotgemm_matrix matrix(const T* data, int64_t row_stride, int64_t column_stride = 1, int64_t batch_stride = 0) {
  return {const_cast<T*>(data), dtype_of(data), batch_stride, row_stride, column_stride};
}

struct Problem : hotgemm_problem {
  Problem(int64_t tokens, int64_t rows, int64_t columns) : hotgemm_problem{} {
    size = sizeof(hotgemm_problem);
    batch = 1;
    m = tokens;
    n = rows;
    k = columns;
    alpha = 1;
  }
};

struct ExpertsProblem : hotgemm_experts_problem {
  ExpertsProblem(int64_t token_count, int64_t slots, int64_t expert_count, int64_t hidden_size,
                 int64_t intermediate_size)
      : hotgemm_experts_problem{} {
    size = sizeof(hotgemm_experts_problem);
    tokens = token_count;
    top_k = slots;
    experts = expert_count;
    hidden = hidden_size;
    intermediate = intermediate_size;
    activation = HOTGEMM_SWIGLU;
  }
};

struct GroupedProblem : hotgemm_grouped_problem {
  GroupedProblem(int64_t group_count, int64_t tokens, int64_t rows, int64_t columns) : hotgemm_grouped_problem{} {
    size = sizeof(hotgemm_grouped_problem);
    groups = group_count;
    m = tokens;
    n = rows;
    k = columns;
  }
};

struct RouteProblem : hotgemm_route_problem {
  RouteProblem(int64_t token_count, int64_t slots, int64_t expert_count) : hotgemm_route_problem{} {
    size = sizeof(hotgemm_route_problem);
    tokens = token_count;
    top_k = slots;
    experts = expert_count;
    renormalize = 1;
    scale = 1;
  }
};

struct Options : hotgemm_options {
  Options() : hotgemm_options{} { size = sizeof(hotgemm_options); }
};

struct PlainWeight : hotgemm_plain_weight {
  PlainWeight(int64_t rows, int64_t columns, hotgemm_format format, int32_t group_size = 0) : hotgemm_plain_weight{} {
    size = sizeof(hotgemm_plain_weight);
    n = rows;
    k = columns;
    quantization = {format, group_size, 0};
  }
};

inline size_t scratch_bytes(const hotgemm_problem& problem, const hotgemm_options& options = Options()) {
  size_t bytes = 0;
  check(hotgemm_scratch_bytes(&problem, &options, &bytes));
  return bytes;
}

inline void gemm(const hotgemm_problem& problem, void* scratch, size_t scratch_bytes, void* stream,
                 const hotgemm_options& options = Options()) {
  check(hotgemm_gemm(&problem, &options, scratch, scratch_bytes, stream));
}

inline std::string explain(const hotgemm_problem& problem, const hotgemm_options& options = Options(),
                           const char* card = nullptr) {
  const char* json = nullptr;
  check(hotgemm_explain(&problem, &options, card, &json));
  return json;
}

inline size_t scratch_bytes(const hotgemm_experts_problem& problem, const hotgemm_options& options = Options()) {
  size_t bytes = 0;
  check(hotgemm_experts_scratch_bytes(&problem, &options, &bytes));
  return bytes;
}

inline void experts(const hotgemm_experts_problem& problem, void* scratch, size_t scratch_bytes, void* stream,
                    const hotgemm_options& options = Options()) {
  check(hotgemm_experts(&problem, &options, scratch, scratch_bytes, stream));
}

inline std::string explain(const hotgemm_experts_problem& problem, const hotgemm_options& options = Options(),
                           const char* card = nullptr) {
  const char* json = nullptr;
  check(hotgemm_experts_explain(&problem, &options, card, &json));
  return json;
}

inline size_t scratch_bytes(const hotgemm_grouped_problem& problem, const hotgemm_options& options = Options()) {
  size_t bytes = 0;
  check(hotgemm_grouped_scratch_bytes(&problem, &options, &bytes));
  return bytes;
}

inline void grouped(const hotgemm_grouped_problem& problem, void* scratch, size_t scratch_bytes, void* stream,
                    const hotgemm_options& options = Options()) {
  check(hotgemm_grouped(&problem, &options, scratch, scratch_bytes, stream));
}

inline std::string explain(const hotgemm_grouped_problem& problem, const hotgemm_options& options = Options(),
                           const char* card = nullptr) {
  const char* json = nullptr;
  check(hotgemm_grouped_explain(&problem, &options, card, &json));
  return json;
}

inline void route(const hotgemm_route_problem& problem, void* stream, const hotgemm_options& options = Options()) {
  check(hotgemm_route(&problem, &options, stream));
}

inline void quantize(const hotgemm_matrix& weight, const hotgemm_plain_weight& plain, void* stream) {
  check(hotgemm_quantize(&weight, &plain, stream));
}

inline size_t packed_bytes(const hotgemm_plain_weight& plain) {
  size_t bytes = 0;
  check(hotgemm_packed_bytes(&plain, &bytes));
  return bytes;
}

inline void pack(const hotgemm_plain_weight& plain, void* packed, void* stream) {
  check(hotgemm_pack(&plain, packed, stream));
}

inline void unpack(const void* packed, const hotgemm_plain_weight& plain, void* stream) {
  check(hotgemm_unpack(packed, &plain, stream));
}

}  // namespace api
}  // namespace hotgemm
