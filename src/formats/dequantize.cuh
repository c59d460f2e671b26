// From packed codes to the tensor cores' A fragments.
//
// A format's Dequantizer serves one row of the weight. Where the format has groups, it is made from their packed entry.
// registers(word, mma) gives that row's two registers for a step's mma-th mma, from the word that holds their codes.
#pragma once

#include <hotgemm/tile/slab.cuh>

#include "formats/format.h"

namespace hotgemm {

constexpr int kMmasPerStep = 2 * kMmasPerSlab;
constexpr uint32_t kBothHalves = 0x10001, kSigns = 0x8000 * kBothHalves;

template <class T>
HOTGEMM_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  return ptx::fma_pair<T>(a, (std::is_same_v<T, f16> ? 0x3C00 : 0x3F80) * kBothHalves, b);
}

template <class T>
HOTGEMM_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return ptx::fma_pair<T>(a, b, kSigns);
}

struct DequantizerDefaults {
  // Whether `registers` leaves out the group's scale, for the caller to apply by scaled(pair) or to the sums by
  // scale().
  static constexpr bool kLeavesScale = false;

  // A microscaled format also has scale_to_packed(byte, row's scale) and scale_from_packed, and row_scale(largest byte)
  // if it derives that. A plain scale with this bit has it packed into the signs of its codes.
  static constexpr uint32_t kScaleSign = 0;

  // A format may move the bits about within a packed word.
  static HOTGEMM_DEVICE uint32_t to_packed(uint32_t word) { return word; }
  static HOTGEMM_DEVICE uint32_t from_packed(uint32_t word) { return word; }
};

// The mmas that one ldmatrix feeds: it reads 32 bytes of each of 16 rows.
template <class F>
constexpr int kMmasPerLoad = F::format().x_bits() / F::format().weight.bits;

// The A fragment of a step's mma-th mma. `words` is what ldmatrix gave, and `rows` are the lane's upper and lower row.
template <class F, bool kScaled = true, class Dequantizer>
HOTGEMM_DEVICE uint4 dequantize_fragment(const Dequantizer (&rows)[2], const uint4& words, int mma) {
  const bool second = mma % kMmasPerLoad<F> >= kMmasPerLoad<F> / 2;
  const uint2 upper = rows[0].registers(second ? words.z : words.x, mma);
  const uint2 lower = rows[1].registers(second ? words.w : words.y, mma);
  if constexpr (kScaled && Dequantizer::kLeavesScale) {
    return {rows[0].scaled(upper.x), rows[1].scaled(lower.x), rows[0].scaled(upper.y), rows[1].scaled(lower.y)};
  } else {
    return {upper.x, lower.x, upper.y, lower.y};
  }
}

// Calls f with a constant: how many consecutive mmas share a packed entry for certain.
template <class F, class Function>
HOTGEMM_DEVICE void with_mmas_per_entry(int entries_per_step, Function f) {
  constexpr ScaleLayout kScales = F::format().scales;
  if constexpr (F::format().takes_group_size()) {
    if (entries_per_step > 1) return f(std::integral_constant<int, 2>{});
  }
  f(std::integral_constant<int, kScales.group != 0 ? kScales.group * (4 / kScales.bytes) / 16 : kMmasPerStep>{});
}

}  // namespace hotgemm
