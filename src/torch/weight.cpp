#include "weight.h"

#include "quantized.h"

namespace hotgemm::binding {

Matrices Weight::checked(const char* name, const Tensor& x) const {
  check_same_device({name, tensor}, {"x", x});
  if (!packed) {
    check_same_dtype({name, tensor}, {"x", x});
    return Matrices::of(tensor);
  }
  if (const Dtype dtype = x.scalar_type(); dtype != Dtype::Half && dtype != Dtype::BFloat16) {
    refuse("x must be float16 or bfloat16 for a quantized weight on a GPU, but is ", text(dtype));
  }
  return {tensor, {}, {}, packed->n, packed->k, 0, 0};
}

void Weight::check_bytes() const {
  if (packed) check_packed(tensor, *packed);
}

}  // namespace hotgemm::binding
