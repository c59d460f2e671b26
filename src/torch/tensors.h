// Checking and allocating tensors through libtorch's stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace hotgemm::binding {

using Dtype = torch::headeronly::ScalarType;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using torch::stable::Device;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A tensor with the name that the caller knows it by.
struct Argument {
  const char* name;
  const Tensor& tensor;
};

// Python sees a RuntimeError, as it does when one of PyTorch's own operators refuses its tensors.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  ((message << "hotgemm: ") << ... << parts);
  throw std::runtime_error(message.str());
}

// As Python would print them.
std::string text(Sizes sizes);
std::string text(Dtype dtype);
std::string text(Device device);

void check_has_kernel(Argument argument);
void check_same_device(Argument argument, Argument first);
void check_same_dtype(Argument argument, Argument first);
// Such as a bias: on the device of `first`, and of its dtype or fp32.
void check_companion(Argument argument, Argument first);
void check_shape(Argument argument, Sizes expected);
void check_broadcasts(Argument argument, Sizes target);
void check_out(const Tensor& out, Sizes expected, Argument first);

// A contiguous, uninitialised tensor from PyTorch's allocator.
Tensor allocate(Sizes sizes, Dtype dtype, Device device);

// What a call that only plans takes for its result.
inline Tensor stand_in(Sizes sizes, Dtype dtype) {
  return allocate(sizes, dtype, Device(torch::headeronly::DeviceType::Meta));
}

}  // namespace hotgemm::binding
