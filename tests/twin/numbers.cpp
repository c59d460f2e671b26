// Conversions and scalar arithmetic, on the host versions of CUDA's own rounding functions.
#include "numbers.h"

#include <cuda_fp8.h>

#include <algorithm>
#include <limits>

namespace hotgemm::twin {
namespace {

template <size_t kSize, class Decode>
std::array<float, kSize> tabulate(Decode decode) noexcept {
  std::array<float, kSize> values{};
  for (size_t bits = 0; bits < kSize; ++bits) values[bits] = decode(bits);
  return values;
}

float decode_f16(uint16_t bits) { return __half2float(__half_raw{bits}); }
float decode_e4m3(uint8_t bits) { return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3)); }

float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value; }

}  // namespace

const std::array<float, 1 << 16> kF16Values = tabulate<1 << 16>(decode_f16);
const std::array<float, 1 << 8> kE4m3Values = tabulate<1 << 8>(decode_e4m3);

float widen(Type type, uint32_t bits) {
  return type == Type::kF16 ? element<Type::kF16>(&bits, 0) : element<Type::kBf16>(&bits, 0);
}

uint32_t round_pair(Type type, float low, float high) {
  const auto round = [&](float value) -> uint32_t {
    return type == Type::kF16 ? __half_raw(__float2half_rn(value)).x : __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
  };
  return round(low) | round(high) << 16;
}

uint32_t fma_pair(Type type, uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) -> uint32_t {
    const double sum = double{widen(type, a >> shift)} * widen(type, b >> shift) + widen(type, c >> shift);
    return type == Type::kF16 ? __half_raw(__double2half(sum)).x : __nv_bfloat16_raw(__double2bfloat16(sum)).x;
  };
  return half(0) | half(16) << 16;
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

using twin::flushed;

uint32_t add_pair_saturated(uint32_t a, uint32_t b) {
  const uint32_t sums = fma_pair<f16>(a, 0x3C003C00, b);
  const auto clamp = [](uint32_t bits) { return bits > 0x7C00 ? 0 : std::min(bits, 0x3C00U); };  // NaN gives 0 too
  return clamp(sums & 0xFFFF) | clamp(sums >> 16) << 16;
}

uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t bits) { return (value & mask) | bits; }
uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t other) { return (chosen & mask) | (other & ~mask); }

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

float fast_exp2(float value) { return flushed(std::exp2(flushed(value))); }
float fast_reciprocal(float value) { return flushed(1 / flushed(value)); }
float fast_rsqrt(float value) { return 1 / std::sqrt(flushed(value)); }

uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

uint32_t round_pair_to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

uint32_t e4m3_pair_to_f16(uint16_t pair) {
  return twin::round_pair(twin::Type::kF16, twin::kE4m3Values[pair & 0xff], twin::kE4m3Values[pair >> 8]);
}

int round_to_int(float value) {
  using Limits = std::numeric_limits<int>;
  if (std::isnan(value)) return 0;
  return static_cast<int>(std::clamp<double>(std::nearbyint(value), Limits::min(), Limits::max()));
}

uint32_t round_to_tf32(uint32_t bits) { return std::isnan(float_of(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffU; }

}  // namespace hotgemm::ptx
