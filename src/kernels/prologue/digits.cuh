// The gemv kernel's prologue: a block turns its slice of a lone token into 32-bit fixed point, with a power of two as
// each step's scale, and cuts every number into four signed bytes.
//
// A byte of the weight is low + 16 high, for two codes that meet x_low and x_high. The tensor cores get that byte as it
// is, and again with its low code masked out:
//
//     (low + 16 high) * 16 x_low  +  16 high * (x_high - 16 x_low)  =  16 (low * x_low + high * x_high)
//
// So the numbers stored are 16 x_low and x_high - 16 x_low.
#pragma once

#include "kernels/prologue/norm_quant.cuh"
#include "kernels/scheduler/scheduler.cuh"
#include "kernels/sm90/gemv.h"

namespace hotgemm {

// What a sum over the lowest digits is worth, as a share of its step's scale.
constexpr float kLowestDigitWorth = 0x1p-26F;

// All consumers of a block use it together. A warp takes a step at a time, and a lane the eight columns that one word
// of a row's codes covers: two from each run of eight. Under a norm it applies the gain, and adds up each step's
// squares for the epilogue.
template <class F>
class DigitPrologue {
 public:
  // Touches no global memory.
  HOTGEMM_DEVICE DigitPrologue(const GemvParams& p, int row_of_x, StepRange steps, int warps)
      : normed_(p.raw.normed()), warps_(warps) {
    const int lane = lane_index(), first = (steps.begin + warp_index()) * kStepColumns;
    const int column = first + lane / 4 * 32 + lane % 4 * 2;
    x_ = kept(address_of(p.raw.x, 0, row_of_x, 0) + int64_t{2} * column);
    gain_ = normed_ ? kept(address_of(p.raw.gain, 0, 0, 0) + int64_t{2} * column) : nullptr;
    columns_left_ = kept(lesser(steps.end * kStepColumns, p.raw.k) - column);
    steps_left_ = steps.end - steps.begin - warp_index();
    to_ = ptx::shared_base() + p.mainloop.operands[kXOperand].offset + warp_index() * kDigitStepBytes;
    // A digit's column of B is 4 * half + digit, and lane 4 * column + word reads it back.
    const int half = lane / 16, chunk = lane / 4 % 4;
    lane_offset_ = kept(chunk / 2 * kDigitPlaneBytes + 16 * (16 * half + lane % 4) + chunk % 2 * 8);
  }

  // Starts to load this warp's next steps.
  HOTGEMM_DEVICE void load() {
    load_pairs(x_pairs_, x_);
    if (normed_) load_pairs(gain_pairs_, gain_);
    columns_left_ -= kDigitBatch * warps_ * kStepColumns;
  }

  // Call it after the first load(). The result is for all to read after a barrier.
  HOTGEMM_DEVICE void convert_all() {
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int b = 0; b < kDigitBatch; ++b) {
        if (steps_left_ <= 0) return;
        normed_ ? convert<true>(x_pairs_[b], gain_pairs_[b]) : convert<false>(x_pairs_[b], gain_pairs_[b]);
        steps_left_ -= warps_;
        to_ += warps_ * kDigitStepBytes;
      }
      if (steps_left_ <= 0) return;
      load();
    }
  }

 private:
  static constexpr int kStepColumns = narrow_step(F::format()).step_k;

  HOTGEMM_DEVICE void load_pairs(uint32_t (&pairs)[kDigitBatch][4], const uint8_t*& from) const {
#pragma unroll
    for (int b = 0; b < kDigitBatch; ++b, from += 2 * warps_ * kStepColumns) {
      const bool exists = columns_left_ > b * warps_ * kStepColumns;  // K is whole runs of 32
      from = kept(from);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[b][i] = exists ? ptx::load_global<uint32_t>(from + 16 * i) : 0;
    }
  }

  // The value that meets a word's nibble: see code_bit.
  static HOTGEMM_DEVICE float at_nibble(const uint32_t (&pairs)[4], int nibble) {
    return ptx::widen<MmaType<F>>(static_cast<uint16_t>(pairs[nibble % 4] >> nibble / 4 * 16));
  }

  template <bool kNormed>
  HOTGEMM_DEVICE void convert(const uint32_t (&x)[4], const uint32_t (&gain)[4]) const {
    float values[8], squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = at_nibble(x, i);
      if (kNormed) squares = fmaf(values[i], values[i], squares);
      if (kNormed) values[i] *= at_nibble(gain, i);
    }
    const uint32_t scale = scale_bits(values);
    if (kNormed) squares = sum_of_lanes(squares);
    store_digits(values, scale);
    if (lane_index() == 0) ptx::store_shared(to_ + kDigitScaleOffset, float2{ptx::float_of(scale), squares});
  }

  // The power of two below a sixteenth of the largest sum of magnitudes that a lane has, with 0.8% to spare for the
  // digits' carries. It is infinite if any value is infinite or NaN, and never so small that its inverse is.
  static HOTGEMM_DEVICE uint32_t scale_bits(const float (&values)[8]) {
    float bound = 0;
#pragma unroll
    for (const float value : values) bound = fmaf(fabsf(value), 0.063F, bound);
    return greater(ptx::warp_max(ptx::bits_of(bound)) & 0x7F800000, 26U << 23);
  }

  HOTGEMM_DEVICE void store_digits(const float (&values)[8], uint32_t scale) const {
    constexpr uint32_t kHalfDigits = 0x00808080;  // adding them and flipping them back makes the lower bytes signed
    const float factor = ptx::float_of(((254U + 22) << 23) - scale);  // 2^22 over the scale
    uint32_t lows[4], highs[4];
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const uint32_t low = ptx::round_to_int(values[2 * byte] * (16 * factor));
      const uint32_t high = ptx::round_to_int(values[2 * byte + 1] * factor);
      lows[byte] = (low + kHalfDigits) ^ kHalfDigits;
      highs[byte] = (high - low + kHalfDigits) ^ kHalfDigits;
    }
#pragma unroll
    for (int digit = 0; digit < 4; ++digit) {
      ptx::store_shared(to_ + lane_offset_ + 64 * digit, uint2{digits_of(lows, digit), digits_of(highs, digit)});
    }
  }

  // The same byte of each of four numbers. Two digits share the first round of permutations.
  static HOTGEMM_DEVICE uint32_t digits_of(const uint32_t (&numbers)[4], int digit) {
    const uint32_t pairs = digit < 2 ? 0x5140 : 0x7362;
    return ptx::permute_bytes(ptx::permute_bytes(numbers[0], numbers[1], pairs),
                              ptx::permute_bytes(numbers[2], numbers[3], pairs), digit % 2 == 0 ? 0x5410 : 0x7632);
  }

  const bool normed_;
  const int warps_;
  const uint8_t *x_, *gain_;  // of this lane's next columns
  int columns_left_, steps_left_;
  SharedAddress to_;
  int lane_offset_;
  uint32_t x_pairs_[kDigitBatch][4] = {}, gain_pairs_[kDigitBatch][4] = {};
};

}  // namespace hotgemm
