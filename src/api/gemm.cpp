// The C API's products, and its questions about them.
#include <cstddef>
#include <utility>

#include "api/check.h"
#include "api/requests.h"
#include "launch/call.h"

namespace hotgemm {
namespace {

// Kernels write along the weight's rows, so a column-major output is better made as the transposed product.
void transpose_if_better(hotgemm_problem& p) {
  const bool symmetric = p.bias.data == nullptr && p.norm_gain.data == nullptr && !is_gated(p.activation) &&
                         p.quantization.format == HOTGEMM_DENSE;
  if (!symmetric || p.m == 1 || p.n == 1 || p.out.row_stride >= p.out.column_stride) return;
  std::swap(p.m, p.n);
  std::swap(p.x, p.weight);
  std::swap(p.out.row_stride, p.out.column_stride);
  std::swap(p.residual.row_stride, p.residual.column_stride);
}

class ProductRequest {
 public:
  using Problem = hotgemm_problem;

  ProductRequest(const Problem* problem, const hotgemm_options* options)
      : given_(read_sized(problem, offsetof(hotgemm_problem, residual), "problem")),
        problem_(given_),
        options_(read_options(options)) {
    check_description(given_);
    if (options_.batch_invariant == 0) transpose_if_better(problem_);
    shape_ = shape_of(problem_, options_);
  }

  [[nodiscard]] bool empty() const { return shape_.empty(); }
  [[nodiscard]] Plan plan(const Device& device) const { return plan_for(options_.plan, shape_, device); }
  [[nodiscard]] std::vector<Plan> plans(const Device& device) const { return ranked_plans(shape_, device); }
  [[nodiscard]] static int64_t scratch_bytes(const Plan& plan) { return plan.scratch.bytes; }
  [[nodiscard]] std::string describe(const Plan& plan, const Device& device) const {
    return hotgemm::describe(plan, shape_, device);
  }

  void run(const Plan& plan, const Device& device, uint8_t* scratch, size_t scratch_bytes, void* stream) const {
    check_memory(given_, scratch, scratch_bytes, plan.scratch.bytes);
    const bool callers_weight = !plan.scratch.relaid_weight && problem_.weight.data == given_.weight.data;
    launch({problem_, shape_, plan, device, options_.constant_weight != 0 && callers_weight, scratch, stream});
  }

 private:
  Problem given_, problem_;
  hotgemm_options options_;
  Shape shape_;
};

}  // namespace
}  // namespace hotgemm

using namespace hotgemm;  // NOLINT(google-build-using-namespace)

hotgemm_status hotgemm_scratch_bytes(const hotgemm_problem* problem, const hotgemm_options* options, size_t* bytes) {
  return Functions<ProductRequest>::scratch_bytes(problem, options, bytes);
}

hotgemm_status hotgemm_gemm(const hotgemm_problem* problem, const hotgemm_options* options, void* scratch,
                            size_t scratch_bytes, void* stream) {
  return Functions<ProductRequest>::run(problem, options, scratch, scratch_bytes, stream);
}

hotgemm_status hotgemm_explain(const hotgemm_problem* problem, const hotgemm_options* options, const char* card,
                               const char** json) {
  return Functions<ProductRequest>::explain(problem, options, card, json);
}

hotgemm_status hotgemm_list_plans(const hotgemm_problem* problem, const hotgemm_options* options, const char* card,
                                  const char** json) {
  return Functions<ProductRequest>::list_plans(problem, options, card, json);
}

const char* hotgemm_last_error(void) { return last_error.c_str(); }

const char* hotgemm_build_info(void) {
  static const std::string info = describe_build();
  return info.c_str();
}
