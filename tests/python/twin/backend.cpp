// The binding's operators for CPU tensors, linked to the CPU twin of the GPU. Only the tests load this.
#include "operators.h"
#include "product.h"

namespace hotgemm::binding {

void* current_stream(Device /*device*/) { return nullptr; }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CPU, backend) { implement_products(backend); }

}  // namespace hotgemm::binding
