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

STABLE_TORCH_LIBRARY(hotgemm, library) {
  const std::string rest =
      "int flags, Tensor? bias=None, Tensor? gain=None, float eps=0.0, int activation=0, Tensor? residual=None";
  const std::string linear_arguments = "Tensor x, Tensor weight, " + rest;
  library.def(("linear(" + linear_arguments + ") -> Tensor").c_str());
  library.def(("linear_out(Tensor(a!) out, " + linear_arguments + ") -> ()").c_str());
  library.def(("explain_linear(str card, Tensor? out, " + linear_arguments + ") -> str").c_str());
  library.def("matmul(Tensor a, Tensor b, int flags, float alpha) -> Tensor");
  library.def("matmul_out(Tensor(a!) out, Tensor a, Tensor b, int flags, float alpha, float beta) -> ()");

  const std::string quantized_arguments = "Tensor x, Tensor packed, int n, int k, int kind, " + rest;
  library.def(("quantized_linear(" + quantized_arguments + ") -> Tensor").c_str());
  library.def(("quantized_linear_out(Tensor(a!) out, " + quantized_arguments + ") -> ()").c_str());
  library.def(("explain_quantized_linear(str card, Tensor? out, " + quantized_arguments + ") -> str").c_str());
  const std::string written_plain_form =
      "int n, int k, int kind, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zero_points, Tensor(d!)? order";
  library.def(("quantize(Tensor matrix, " + written_plain_form + ") -> ()").c_str());
  library.def(("unpack(Tensor packed, " + written_plain_form + ") -> ()").c_str());
  library.def(
      "pack(int n, int k, int kind, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? order) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CUDA, backend) { implement_products(backend); }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CompositeExplicitAutograd, any_backend) {
  any_backend.impl("explain_linear", TORCH_BOX(&explain_linear));
  any_backend.impl("explain_quantized_linear", TORCH_BOX(&explain_quantized_linear));
}

}  // namespace hotgemm::binding
