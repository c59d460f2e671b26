// The element types, as memory holds them and as registers do.
#pragma once

#include <hotgemm/tile/tensor.h>

#include <hotgemm/ptx.cuh>

namespace hotgemm::tile::detail {

template <class T, class... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

template <class T>
constexpr bool kIsElement = kIsOneOf<T, float, f16, bf16, e4m3, int8_t, int>;

// What a register holds of a T. A float represents every value of the narrow types.
template <class T>
using Value = std::conditional_t<std::is_same_v<T, int>, int, float>;

template <int kBytes>
using Bits =
    std::conditional_t<kBytes == 1, uint8_t,
                       std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint2>>>;

template <class T>
HOTGEMM_DEVICE Value<T> widen(Bits<sizeof(T)> bits) {
  if constexpr (std::is_same_v<T, float>) {
    return ptx::float_of(bits);
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(bits);
  } else if constexpr (std::is_same_v<T, e4m3>) {
    return ptx::widen<f16>(static_cast<uint16_t>(ptx::e4m3_pair_to_f16(bits)));
  } else {
    return ptx::widen<T>(bits);
  }
}

// Rounds to nearest, ties to even. The integers and E4M3 saturate.
template <class T, class V>
HOTGEMM_DEVICE Bits<sizeof(T)> narrow(V value) {
  const auto real = static_cast<float>(value);
  if constexpr (std::is_same_v<T, float>) {
    return ptx::bits_of(real);
  } else if constexpr (std::is_same_v<T, int>) {
    return std::is_same_v<V, int> ? static_cast<int>(value) : ptx::round_to_int(real);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return greater(lesser(ptx::round_to_int(real), 127), -128);
  } else if constexpr (std::is_same_v<T, e4m3>) {
    return ptx::round_pair_to_e4m3(real, 0);
  } else {
    return ptx::round_pair<T>(real, 0);
  }
}

// Two neighbours as they lie in memory.
template <class T, class V>
HOTGEMM_DEVICE Bits<2 * sizeof(T)> narrow_pair(const V* pair) {
  if constexpr (sizeof(T) == 4) {
    return {narrow<T>(pair[0]), narrow<T>(pair[1])};
  } else if constexpr (sizeof(T) == 2) {
    return ptx::round_pair<T>(static_cast<float>(pair[0]), static_cast<float>(pair[1]));
  } else {
    return narrow<T>(pair[0]) | narrow<T>(pair[1]) << 8;
  }
}

template <class T>
HOTGEMM_DEVICE void widen_pair(Value<T>* pair, Bits<2 * sizeof(T)> bits) {
  if constexpr (sizeof(T) == 4) {
    pair[0] = widen<T>(bits.x);
    pair[1] = widen<T>(bits.y);
  } else {
    pair[0] = widen<T>(static_cast<Bits<sizeof(T)>>(bits));
    pair[1] = widen<T>(bits >> 8 * sizeof(T));
  }
}

template <class V>
HOTGEMM_DEVICE V shuffle_xor(V value, int lane_mask) {
  return widen<V>(ptx::bits_of(ptx::shuffle_xor(ptx::float_of(narrow<V>(value)), lane_mask)));
}

}  // namespace hotgemm::tile::detail
