// Integer arithmetic for both host and device.
#pragma once

#include <hotgemm/types.h>

#define HOTGEMM_CONSTEXPR __host__ __device__ constexpr

namespace hotgemm {

template <class T>
HOTGEMM_CONSTEXPR T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HOTGEMM_CONSTEXPR T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
HOTGEMM_CONSTEXPR T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
HOTGEMM_CONSTEXPR T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// Divides any int that is not negative with a multiplication and a shift. The GPU has no instruction for division.
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() = default;
  explicit constexpr Divisor(int value) : value_(value) {
    while ((uint64_t{1} << (shift_ - 31)) < static_cast<uint64_t>(value)) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value));
  }

  [[nodiscard]] HOTGEMM_CONSTEXPR int value() const { return value_; }
  [[nodiscard]] HOTGEMM_CONSTEXPR Result divide(int dividend) const {
    const auto quotient = static_cast<int>((static_cast<uint32_t>(dividend) * uint64_t{multiplier_}) >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  int shift_ = 31;
  uint32_t multiplier_ = 1U << 31;
};

}  // namespace hotgemm
