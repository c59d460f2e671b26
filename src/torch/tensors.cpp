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

void check_has_kernel(Argument argument) {
  const Dtype dtype = argument.tensor.scalar_type();
  if (dtype != Dtype::Half && dtype != Dtype::BFloat16 && dtype != Dtype::Float) {
    refuse(argument.name, " must be float16, bfloat16 or float32, but is ", text(dtype));
  }
}

void check_same_device(Argument argument, Argument first) {
  const Device found = argument.tensor.device(), expected = first.tensor.device();
  if (found != expected) {
    refuse(argument.name, " must be on ", text(expected), " like ", first.name, ", but is on ", text(found));
  }
}

void check_same_dtype(Argument argument, Argument first) {
  const Dtype found = argument.tensor.scalar_type(), expected = first.tensor.scalar_type();
  if (found != expected) {
    refuse(argument.name, " must be ", text(expected), " like ", first.name, ", but is ", text(found));
  }
}

void check_companion(Argument argument, Argument first) {
  check_same_device(argument, first);
  const Dtype found = argument.tensor.scalar_type(), expected = first.tensor.scalar_type();
  if (found != expected && found != Dtype::Float) {
    refuse(argument.name, " must be ", text(expected), " like ", first.name,
           expected == Dtype::Float ? "" : ", or float32", ", but is ", text(found));
  }
}

void check_shape(Argument argument, Sizes expected) {
  if (const Sizes sizes = argument.tensor.sizes(); !sizes.equals(expected)) {
    refuse(argument.name, " must have shape ", text(expected), ", but has shape ", text(sizes));
  }
}

void check_broadcasts(Argument argument, Sizes target) {
  const Sizes sizes = argument.tensor.sizes();
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  if (sizes.size() > target.size() || !std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(), fits)) {
    refuse(argument.name, " must have shape ", text(target), " or broadcast to it, but has shape ", text(sizes));
  }
}

void check_out(const Tensor& out, Sizes expected, Argument first) {
  check_companion({"out", out}, first);
  check_shape({"out", out}, expected);
  const Sizes sizes = out.sizes(), strides = out.strides();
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

}  // namespace hotgemm::binding
