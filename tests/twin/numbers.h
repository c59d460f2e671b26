// How the tensor cores read their operands.
#pragma once

#include <array>
#include <bit>
#include <hotgemm/ptx.cuh>

namespace hotgemm::twin {

extern const std::array<float, 1 << 16> kF16Values;
extern const std::array<float, 1 << 8> kE4m3Values;

constexpr int element_bytes(Type type) {
  if (type == Type::kTf32) return 4;
  return type == Type::kF16 || type == Type::kBf16 ? 2 : 1;
}

// Element `index` of a register or of a chunk of shared memory. A float holds every one of them exactly.
template <Type kType>
float element(const void* data, int index) {
  uint32_t bits = 0;
  std::memcpy(&bits, static_cast<const std::byte*>(data) + index * element_bytes(kType), element_bytes(kType));
  if constexpr (kType == Type::kF16) return kF16Values[bits];
  if constexpr (kType == Type::kBf16) return std::bit_cast<float>(bits << 16);
  if constexpr (kType == Type::kTf32) return std::bit_cast<float>(bits & ~0x1fffU);
  if constexpr (kType == Type::kE4m3) return kE4m3Values[bits];
  return static_cast<int8_t>(bits);
}

}  // namespace hotgemm::twin
