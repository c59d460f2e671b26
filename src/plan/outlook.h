// What to expect of a plan beside cuBLAS, on the cards that hotgemm is not tuned for.
#pragma once

#include "plan/plan.h"

namespace hotgemm {

// Why cuBLAS is likely to be faster, or null if there is reason to think that it is not. PyTorch's front and exported
// solutions then leave the product to it.
const char* why_cublas_is_faster(const Plan& plan, const Shape& shape, const Device& device);

}  // namespace hotgemm
