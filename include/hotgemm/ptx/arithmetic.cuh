// Arithmetic that C++ has no operator for.
#pragma once

#include <hotgemm/ptx/target.cuh>

namespace hotgemm::ptx {

// (value & mask) | bits in one instruction. Given two constants, the compiler would use two.
HOTGEMM_DEVICE uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The bits of `chosen` where the mask is set, and of `other` elsewhere.
HOTGEMM_DEVICE uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t other) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(chosen), "r"(other));
  return result;
}

// Byte i of the result is the byte of high:low that nibble i of `selector`, from 0 to 7, names.
HOTGEMM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// a * b + c on pairs of 16-bit values, rounded once.
template <class T>
HOTGEMM_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// a + b on pairs of fp16 values, clamped to between 0 and 1.
HOTGEMM_DEVICE uint32_t add_pair_saturated(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("add.rn.sat.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// A pair's low or high value, twice. An instruction on pairs reads its operand so at no cost.
template <int kHalf>
HOTGEMM_DEVICE uint32_t repeat_half(uint32_t pair) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
  return pair;
}

// Each of these is good to about two units in the last place, and flushes subnormal values to zero.
HOTGEMM_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
HOTGEMM_DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
HOTGEMM_DEVICE float fast_rsqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace hotgemm::ptx
