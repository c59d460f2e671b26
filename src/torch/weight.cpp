#include "weight.h"

#include <algorithm>
#include <vector>

#include "quantized.h"

namespace hotgemm::binding {
namespace {

template <size_t kRank>
std::array<int64_t, kRank> checked_shape(const Weight& weight, const char* name, const Argument& x) {
  const Argument argument{name, weight.tensor};
  check_same_device(argument, x);
  if (!weight.packed) check_same_dtype(argument, x);

  std::array<int64_t, 3> packed_sizes{};
  Sizes sizes = weight.tensor.sizes();
  if (const auto& packed = weight.packed) {
    packed_sizes = {packed->experts, packed->n, packed->k};
    sizes = Sizes(packed_sizes).slice(packed->experts == 0 ? 1 : 0);
  }
  if (sizes.size() != kRank) {
    refuse(name, " must have shape ", kRank == 2 ? "[N, K]" : "[E, N, K]", ", but has shape ", text(sizes));
  }
  std::array<int64_t, kRank> shape{};
  std::copy(sizes.begin(), sizes.end(), shape.begin());
  return shape;
}

}  // namespace

Weight Weight::read_experts(Stack& stack) {
  Weight weight{stack.next<Tensor>(), std::nullopt};
  if (const auto packing = stack.next<std::optional<std::vector<int64_t>>>()) {
    weight.packed = describe(packing->at(1), packing->at(2), packing->at(3), packing->at(0));
  }
  return weight;
}

std::array<int64_t, 2> Weight::check_matrix(const Argument& x) const { return checked_shape<2>(*this, "weight", x); }

std::array<int64_t, 3> Weight::check_experts(const char* name, const Argument& x) const {
  const auto shape = checked_shape<3>(*this, name, x);
  check_expert_count(name, shape[0]);
  return shape;
}

void Weight::check_bytes() const {
  if (packed) check_packed(tensor, *packed);
}

Matrices Weight::matrices() const {
  return packed ? Matrices{tensor, {}, {}, packed->n, packed->k, 0, 0} : Matrices::of(tensor);
}

void check_expert_count(const char* name, int64_t count) {
  if (count < 1 || count > HOTGEMM_MAX_EXPERTS) {
    refuse(name, " must have between 1 and ", HOTGEMM_MAX_EXPERTS, " experts, but has ", count);
  }
}

void check_top_k(int64_t top_k, int64_t most) {
  if (top_k < 1 || top_k > most) refuse("top_k must be between 1 and ", most, ", but is ", top_k);
}

}  // namespace hotgemm::binding
