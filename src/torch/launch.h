// Calls of the C API on PyTorch's device and stream, with scratch from its allocator.
#pragma once

#include <hotgemm/hotgemm.h>
#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <string>

#include "tensors.h"

namespace hotgemm::binding {

// The stream that PyTorch is using on `device`. Each backend defines it beside its registration of the operators.
void* current_stream(Device device);

inline std::optional<torch::stable::accelerator::DeviceGuard> make_current(Device device) {
  if (!device.is_cuda()) return std::nullopt;
  return std::make_optional<torch::stable::accelerator::DeviceGuard>(device.index());
}

inline void check_status(hotgemm_status status) {
  if (status != HOTGEMM_OK) refuse(hotgemm_last_error());
}

template <auto kScratchBytes, auto kEnqueue, class Problem>
void launch(const Problem& problem, const hotgemm_options& options, Device device) {
  const auto guard = make_current(device);
  size_t bytes = 0;
  check_status(kScratchBytes(&problem, &options, &bytes));
  // Freed on return: the allocator hands the block out again only to work that is later on the same stream.
  OptionalTensor scratch;
  if (bytes > 0) scratch = allocate({static_cast<int64_t>(bytes)}, Dtype::Byte, device);
  check_status(
      kEnqueue(&problem, &options, scratch ? scratch->mutable_data_ptr() : nullptr, bytes, current_stream(device)));
}

// The plan as JSON, for the named card or, if that is empty, for `device`.
template <auto kExplain, class Problem>
std::string plan(const Problem& problem, const hotgemm_options& options, Device device, const std::string& card) {
  const auto guard = make_current(device);
  const char* json = nullptr;
  check_status(kExplain(&problem, &options, card.empty() ? nullptr : card.c_str(), &json));
  return json;
}

}  // namespace hotgemm::binding
