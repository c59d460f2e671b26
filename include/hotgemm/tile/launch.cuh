// Launching a tile kernel.
#pragma once

#include <algorithm>
#include <climits>
#include <hotgemm/tile/pipeline.cuh>

namespace hotgemm::tile {
namespace detail {

template <class Parameter>
inline constexpr int kSharedBytesFor = 0;
template <class T, int... kSizes>
inline constexpr int kSharedBytesFor<Feed<T, kSizes...>> = Feed<T, kSizes...>::kSharedBytes;

// Keeps a template parameter from being deduced here, so that arguments convert as they do in a call.
template <class T>
using AsDeclared = std::enable_if_t<true, T>;

}  // namespace detail

// Enqueues the kernel on a stream of the current device, and returns without waiting for it.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
            const detail::AsDeclared<Parameters>&... arguments) {
  if (blocks < 0 || blocks > INT_MAX) {
    throw std::invalid_argument("a launch takes from 0 to 2^31 - 1 blocks, but got " + std::to_string(blocks));
  }
  if (blocks == 0) return;
  const int shared_bytes =
      std::max({detail::kHeaderBytes + detail::kStagingBytes, detail::kSharedBytesFor<Parameters>...});
  runtime::launch(kernel, static_cast<int>(blocks), detail::kThreads, shared_bytes, stream, arguments...);
}

}  // namespace hotgemm::tile
