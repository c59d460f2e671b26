// The operators' schemas, and their registration for CUDA tensors.
#include <dlfcn.h>

#include "launch.h"
#include "operators.h"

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
  for (const Forms& product : products()) product.define(library);
  library.def(
      "route(Tensor logits, int top_k, int flags, int score, bool renormalize, Tensor? bias, int groups, "
      "int kept_groups, float scale) -> (Tensor, Tensor)");
  library.def("matmul(Tensor a, Tensor b, int flags, float alpha) -> Tensor");
  library.def("matmul_out(Tensor(a!) out, Tensor a, Tensor b, int flags, float alpha, float beta) -> ()");

  const std::string written_plain_form =
      "int n, int k, int kind, Tensor(a!) codes, Tensor(b!)? scales, Tensor(c!)? zero_points, Tensor(d!)? order, "
      "Tensor(e!)? block_scales=None";
  library.def(("quantize(Tensor matrix, " + written_plain_form + ") -> ()").c_str());
  library.def(("unpack(Tensor packed, " + written_plain_form + ") -> ()").c_str());
  library.def(
      "pack(int n, int k, int kind, Tensor codes, Tensor? scales, Tensor? zero_points, Tensor? order, "
      "Tensor? block_scales=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CUDA, backend) { implement_products(backend); }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, Meta, backend) { backend.impl("pack", boxed<pack_on_meta>); }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CompositeExplicitAutograd, any_backend) {
  for (const Forms& product : products()) product.implement_explain(any_backend);
}

}  // namespace hotgemm::binding
