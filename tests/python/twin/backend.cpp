// The binding's operators for CPU tensors, linked to the CPU twin of the GPU. Only the tests load this.
#include <hotgemm_twin.h>

#include <cstdint>

#include "launch.h"
#include "operators.h"

namespace hotgemm::binding {

void* current_stream(Device /*device*/) { return nullptr; }

STABLE_TORCH_LIBRARY_IMPL(hotgemm, CPU, backend) {
  // The kernels' own tests tell the twin what may be touched, and when. Here it cannot know, so all memory is open.
  hotgemm_twin_declare(nullptr, SIZE_MAX, HOTGEMM_TWIN_CONSTANT);
  hotgemm_twin_declare(nullptr, SIZE_MAX, HOTGEMM_TWIN_OUTPUT);
  implement_products(backend);
}

}  // namespace hotgemm::binding
