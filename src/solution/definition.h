// What a solution computes: A[M, K] @ B[N, K]^T. The exporter fills in the values.
#pragma once

#include <hotgemm/hotgemm.h>

namespace hotgemm::definition {

constexpr int64_t kN = 0;
constexpr int64_t kK = 0;
constexpr hotgemm_dtype kDtype = HOTGEMM_F16;

}  // namespace hotgemm::definition
