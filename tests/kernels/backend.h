// Where the tests run: the CPU twin or a GPU. Nothing else in the tests knows which.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace hotgemm::test {

// The device that the twin pretends to be. A GPU stays what it is.
struct Card {
  int capability = 90;
  int sms = 132;
  int shared_bytes = 227 << 10;
};

enum class Access : uint8_t { kInput, kConstant, kOutput };

namespace backend {

// Why nothing can run here, if so.
std::optional<std::string> unavailable();
bool has_hopper();  // and does not pose as another card
bool is_twin();

// Starts a run: forgets what the last one declared, and seeds the twin's scheduler.
void begin(const Card& card, uint64_t seed);

// Memory is aligned to 256 bytes. Copies have finished when they return.
std::byte* allocate(size_t bytes);
void release(std::byte* memory);
void upload(std::byte* to, std::span<const std::byte> from);
std::vector<std::byte> download(const std::byte* from, size_t bytes);

// Tells the twin what kernels may do with these bytes.
void declare(const void* data, size_t bytes, Access access);

// Whether the latest kernel triggered the next before its own wait. Only the twin can tell.
std::optional<bool> triggered_early();

// Waits for the kernels, and returns the device's complaint, if any.
std::optional<std::string> finish();

}  // namespace backend
}  // namespace hotgemm::test
