#include "experts/kernels.h"
#include "kernels/experts/combine.cuh"
#include "kernels/experts/route.cuh"
#include "kernels/experts/sort.cuh"

namespace hotgemm {

driver::Kernel route_kernel(int experts) {
  if (experts <= 4 * kWarpThreads) return &route<4>;
  if (experts <= 8 * kWarpThreads) return &route<8>;
  if (experts <= 16 * kWarpThreads) return &route<16>;
  return &route<HOTGEMM_MAX_EXPERTS / kWarpThreads>;
}

driver::Kernel sort_kernel(SortJob job) {
  if (job == SortJob::kCount) return &sort<SortJob::kCount>;
  return job == SortJob::kSortIds ? &sort<SortJob::kSortIds> : &sort<SortJob::kFollowOffsets>;
}

driver::Kernel combine_kernel(int dtype) { return dtype == HOTGEMM_F16 ? &combine<f16> : &combine<bf16>; }

}  // namespace hotgemm
