// The operators' schemas, and their registration for CUDA tensors.
#include <dlfcn.h>

#include "operators.h"
#include "product.h"

namespace hotgemm::binding {

void* current_stream(Device device) {
  // Looked up at the first call and not linked, so that this library also loads beside a CPU-only PyTorch.
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
    if (symbol == nullptr) refuse("this PyTorch was not built for NVIDIA GPUs: its libtorch_cuda.so is not loaded");
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device.index(), &stream));
  return stream;
}

namespace {

// An operator that allocates its result, one that writes `out`, and one that gives the plan.
void define_product(torch::stable::detail::StableLibrary& library, const std::string& name,
                    const std::string& arguments) {
  library.def((name + "(" + arguments + ") -> Tensor").c_str());
  library.def((name + "_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
  library.def(("explain_" + name + "(str card, Tensor? out, " + arguments + ") -> str").c_str());
}

}  // namespace

STABLE_TORCH_LIBRARY(hotgemm, library) {
  define_product(library, "linear", linear_arguments(Storage::kDense));
  define_product(library, "quantized_linear", linear_arguments(Storage::kPacked));
  library.def("matmul(Tensor a, Tensor b, int flags, float alpha) -> Tensor");
  library.def("matmul_out(Tensor(a!) out, Tensor a, Tensor b, int flags, float alpha, float beta) -> ()");

  const std::string written_plain_form =
      "int n, int k, int kind, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zero_points, Tensor(d!)? order";
  library.def(("quantize(Tensor matrix, " + written_plain_form + ") -> ()").c_str());
  library.def(("unpack(Tensor packed, " + written_plain_form + ") -> ()").c_str());
  library.def(
      "pack(int n, int k, int kind, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? order) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CUDA, backend) { implement_products(backend); }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CompositeExplicitAutograd, any_backend) {
  any_backend.impl("explain_linear", boxed<Linear<Storage::kDense>::explaining>);
  any_backend.impl("explain_quantized_linear", boxed<Linear<Storage::kPacked>::explaining>);
}

}  // namespace hotgemm::binding
