#include "tensors.h"

#include <algorithm>
#include <cctype>

namespace hotgemm::binding {
namespace {

std::string lower_case(std::string name) {
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

// The C functions number their enums at run time, which is what keeps them stable.
template <typename Enum>
int32_t runtime_code(Enum value) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(value));
}

}  // namespace

std::string text(Sizes sizes) {
  std::string list;
  for (const int64_t size : sizes) list += (list.empty() ? "" : ", ") + std::to_string(size);
  return "[" + list + "]";
}

std::string text(Dtype dtype) {
  switch (dtype) {
    case Dtype::Half:
      return "float16";
    case Dtype::Float:
      return "float32";
    case Dtype::Double:
      return "float64";
    case Dtype::Byte:
      return "uint8";
    case Dtype::Char:
      return "int8";
    case Dtype::Int:
      return "int32";
    case Dtype::Long:
      return "int64";
    default:
      return lower_case(torch::headeronly::toString(dtype));
  }
}

std::string text(Device device) {
  if (device.is_cuda()) return "cuda:" + std::to_string(device.index());
  if (device.is_cpu()) return "cpu";
  return device.type() == torch::headeronly::DeviceType::Meta ? "meta" : "another kind of device";
}

void check_has_kernel(const Argument& argument) {
  if (!is_16_bit(argument.dtype) && argument.dtype != Dtype::Float) {
    refuse(argument.name, " must be float16, bfloat16 or float32, but is ", text(argument.dtype));
  }
}

void check_16_bit(const Argument& argument) {
  if (!is_16_bit(argument.dtype)) refuse(argument.name, " must be float16 or bfloat16, but is ", text(argument.dtype));
}

void check_indices(const Argument& argument, const Argument& first) {
  check_same_device(argument, first);
  if (argument.dtype != Dtype::Int && argument.dtype != Dtype::Long) {
    refuse(argument.name, " must be int32 or int64, but is ", text(argument.dtype));
  }
}

void check_same_device(const Argument& argument, const Argument& first) {
  if (argument.device != first.device) {
    refuse(argument.name, " must be on ", text(first.device), " like ", first.name, ", but is on ",
           text(argument.device));
  }
}

void check_same_dtype(const Argument& argument, const Argument& first) {
  if (argument.dtype != first.dtype) {
    refuse(argument.name, " must be ", text(first.dtype), " like ", first.name, ", but is ", text(argument.dtype));
  }
}

void check_companion(const Argument& argument, const Argument& first) {
  check_same_device(argument, first);
  if (argument.dtype != first.dtype && argument.dtype != Dtype::Float) {
    refuse(argument.name, " must be ", text(first.dtype), " like ", first.name,
           first.dtype == Dtype::Float ? "" : ", or float32", ", but is ", text(argument.dtype));
  }
}

void check_shape(const char* name, Sizes sizes, Sizes expected) {
  if (!sizes.equals(expected)) refuse(name, " must have shape ", text(expected), ", but has shape ", text(sizes));
}

void check_broadcasts(const Argument& argument, Sizes target) {
  const Sizes sizes = argument.tensor.sizes();
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  if (sizes.size() > target.size() || !std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(), fits)) {
    refuse(argument.name, " must have shape ", text(target), " or broadcast to it, but has shape ", text(sizes));
  }
}

void check_out(const Tensor& out, Sizes expected, const Argument& first) {
  check_companion({"out", out}, first);
  const Sizes sizes = out.sizes(), strides = out.strides();
  check_shape("out", sizes, expected);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (strides[dim] == 0 && sizes[dim] > 1 && out.numel() > 0) {
      refuse("out must not overlap itself, but has shape ", text(sizes), " and strides ", text(strides));
    }
  }
}

Tensor allocate(Sizes sizes, Dtype dtype, Device device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * std::max<int64_t>(sizes[dim - 1], 1);
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), runtime_code(dtype),
                               runtime_code(device.type()), device.index(), &handle) != AOTI_TORCH_SUCCESS) {
    // PyTorch's own exception does not cross the stable ABI. Programs that shrink their batch look for its wording.
    refuse("PyTorch could not allocate a ", text(dtype), " tensor of shape ", text(sizes), " on ", text(device),
           ". The usual cause: CUDA out of memory.");
  }
  return Tensor(handle);
}

void copy(const Tensor& destination, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.get(), source.get(), 0));
}

}  // namespace hotgemm::binding
