#include <hotgemm/tile/driver_calls.cuh>

#include "plan/error.h"
#include "solution/shipped.h"

namespace hotgemm {

bool has_hopper_code() {
  bool found = false;
  if (const cudaError_t status = find_hopper_code<Shipped>(found); status != cudaSuccess) {
    cudaGetLastError();
    throw Error(HOTGEMM_UNSUPPORTED_DEVICE, concat("this solution's kernels do not load, so TORCH_CUDA_ARCH_LIST may ",
                                                   "name another GPU: ", cudaGetErrorString(status)));
  }
  return found;
}

}  // namespace hotgemm
