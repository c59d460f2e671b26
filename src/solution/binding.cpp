// The entry point of an exported solution. It avoids <torch/extension.h>, which would double the time of the build.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/mm.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <climits>

#include "solution/definition.h"
#include "solution/product.h"

namespace hotgemm {
namespace {

constexpr at::ScalarType kScalarType =
    definition::kDtype == HOTGEMM_F32 ? at::kFloat : (definition::kDtype == HOTGEMM_F16 ? at::kHalf : at::kBFloat16);

void check(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.is_cuda() && a.device() == b.device(), "A and B must be on one GPU, but are on ", a.device(), " and ",
              b.device());
  TORCH_CHECK(a.scalar_type() == kScalarType && b.scalar_type() == kScalarType, "A and B must be ", kScalarType,
              ", but are ", a.scalar_type(), " and ", b.scalar_type());
  TORCH_CHECK(a.dim() == 2 && a.size(0) <= INT_MAX && a.size(1) == definition::kK, "A must be [M, ", definition::kK,
              "] with M below 2^31, but is ", a.sizes());
  TORCH_CHECK(b.dim() == 2 && b.size(0) == definition::kN && b.size(1) == definition::kK, "B must be [", definition::kN,
              ", ", definition::kK, "], but is ", b.sizes());
}

// The GPU may be idle until the launch, so this goes straight to the allocator, past PyTorch's dispatcher.
at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type, at::Device device) {
  return at::detail::empty_cuda(sizes, type, device, std::nullopt);
}

// The kernels were chosen for this layout.
at::Tensor contiguous_and_aligned(const at::Tensor& tensor) {
  const bool ready = tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
  return ready ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

hotgemm_matrix matrix_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), definition::kDtype, 0, tensor.size(1), 1};
}

at::Tensor run(const at::Tensor& a, const at::Tensor& b) {
  check(a, b);
  const c10::cuda::CUDAGuard guard(a.device());
  at::Tensor c = empty({a.size(0), definition::kN}, kScalarType, a.device());
  if (c.numel() == 0) return c;
  const at::Tensor x = contiguous_and_aligned(a);
  const at::Tensor weight = contiguous_and_aligned(b);

  hotgemm_problem problem = HOTGEMM_PROBLEM_INIT;
  problem.m = a.size(0);
  problem.n = definition::kN;
  problem.k = definition::kK;
  problem.x = matrix_of(x);
  problem.weight = matrix_of(weight);
  problem.out = matrix_of(c);
  const SolutionProduct product(problem);
  if (product.misses_its_target()) {
    TORCH_WARN_ONCE("hotgemm: this solution was built without this GPU's own instructions, so it leaves most products ",
                    "to cuBLAS. Set TORCH_CUDA_ARCH_LIST to 9.0a for Hopper or 10.0a for a B200, and build it again.");
  }
  if (product.is_left_to_cublas()) return at::mm_out(c, x, weight.t());
  const int64_t bytes = product.plan().scratch.bytes;
  const at::Tensor scratch = bytes > 0 ? empty({bytes}, at::kByte, a.device()) : at::Tensor();
  product.enqueue(bytes > 0 ? scratch.data_ptr() : nullptr, c10::cuda::getCurrentCUDAStream().stream());
  return c;
}

}  // namespace
}  // namespace hotgemm

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("run", torch::wrap_pybind_function(hotgemm::run), pybind11::arg("A"), pybind11::arg("B"));
}
