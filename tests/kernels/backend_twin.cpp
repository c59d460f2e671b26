#include <hotgemm_twin.h>

#include <algorithm>
#include <new>

#include "backend.h"

namespace hotgemm::test::backend {

constexpr std::align_val_t kAlignment{256};

std::optional<std::string> unavailable() { return std::nullopt; }
bool has_hopper() { return true; }
bool is_twin() { return true; }

void begin(const Card& card, uint64_t seed) {
  hotgemm_twin_set_device(card.capability, card.sms, card.shared_bytes, nullptr);
  hotgemm_twin_set_seed(seed);
  hotgemm_twin_forget_ranges();
}

std::byte* allocate(size_t bytes) { return static_cast<std::byte*>(operator new(bytes, kAlignment)); }
void release(std::byte* memory) { operator delete(memory, kAlignment); }
void upload(std::byte* to, std::span<const std::byte> from) { std::ranges::copy(from, to); }
std::vector<std::byte> download(const std::byte* from, size_t bytes) { return {from, from + bytes}; }

void declare(const void* data, size_t bytes, Access access) {
  hotgemm_twin_declare(data, bytes,
                       access == Access::kOutput     ? HOTGEMM_TWIN_OUTPUT
                       : access == Access::kConstant ? HOTGEMM_TWIN_CONSTANT
                                                     : HOTGEMM_TWIN_INPUT);
}

std::optional<bool> triggered_early() { return hotgemm_twin_triggered_early() != 0; }

// The twin's complaints come back from hotgemm_gemm itself.
std::optional<std::string> finish() { return std::nullopt; }

}  // namespace hotgemm::test::backend
