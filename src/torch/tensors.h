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

// A tensor with the name that the caller knows it by. Asking PyTorch for a device or a dtype costs host time.
struct Argument {
  const char* name;
  const Tensor& tensor;
  Device device = tensor.device();
  Dtype dtype = tensor.scalar_type();
};

constexpr bool is_16_bit(Dtype dtype) { return dtype == Dtype::Half || dtype == Dtype::BFloat16; }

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

void check_has_kernel(const Argument& argument);
void check_16_bit(const Argument& argument);
void check_indices(const Argument& argument, const Argument& first);
void check_same_device(const Argument& argument, const Argument& first);
void check_same_dtype(const Argument& argument, const Argument& first);
// Such as a bias: on the device of `first`, and of its dtype or fp32.
void check_companion(const Argument& argument, const Argument& first);
void check_shape(const char* name, Sizes sizes, Sizes expected);
void check_broadcasts(const Argument& argument, Sizes target);
void check_out(const Tensor& out, Sizes expected, const Argument& first);

// A contiguous, uninitialised tensor from PyTorch's allocator.
Tensor allocate(Sizes sizes, Dtype dtype, Device device);

void copy(const Tensor& destination, const Tensor& source);

// A copy-on-write tensor gets its own memory here, and with it another address.
inline void* prepare_to_write(const Tensor& out) { return out.mutable_data_ptr(); }

}  // namespace hotgemm::binding
