// What a format is: how its weights are encoded, how its scales lie, and what type x takes.
//
// Each format is a traits type, in a file of its own beside this one and listed in all.h. It has
//   format()      the description below, for the host and for kernels
//   Quantizer     if it is quantized: static void quantize(const WeightGroup&)
//   Dequantizer   if its codes pass through registers: see dequantize.cuh
// The last two are device code, which the host compiler skips.
#pragma once

#include <hotgemm/hotgemm.h>
#include <hotgemm/tile/numbers.h>

#ifdef __CUDACC__
#define HOTGEMM_DEVICE_CODE
#endif

namespace hotgemm {

struct Encoding {
  int bits;
  // What an SM spends on dequantizing a step of 64 rows in registers, or 0 if the tensor cores read the codes.
  int dequantize_clocks = 0;
  float unit = 1;  // the factor that undoes any scaling of the codes by the dequantizer
};

// Scales that change along K, and so belong to the mainloop.
enum class InnerScales : uint8_t { kNone, kGroups, kBlocks };

constexpr int kScaleBlock = 128;  // the side of a block that shares a scale

struct ScaleLayout {
  bool per_row = false;  // an fp32 scale for each row, which the epilogue applies
  InnerScales inner = InnerScales::kNone;
  int group = 0;  // the columns that share an inner scale, or 0 if each weight states its own
  int bytes = 4;  // of an inner scale
  int zero_point_bits = 0;
  bool derived_per_row = false;  // packing makes the rows' scales out of the inner ones, and the plain form has none
};

// What the tensor cores get of x. fp32 comes as three bf16 terms, and the last three are quantized first.
enum class XType : uint8_t { kF16, kBf16, kTf32, kF32, kInt8, kFp8, kFp8Block };
enum class XQuantization : uint8_t { kNone, kInt8, kFp8, kFp8Block };

// How much of each operand one step along K takes.
struct Geometry {
  int step_k;
  int weight_slabs, weight_row_bytes;
  int x_slabs;  // whose rows always have 128 bytes

  [[nodiscard]] HOTGEMM_CONSTEXPR int weight_bytes() const { return weight_slabs * weight_row_bytes; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int x_bytes() const { return x_slabs * 128; }
};

struct Format {
  const char* name;  // in kernels' names: the traits type's, in lower case
  hotgemm_format code;
  Encoding weight;
  ScaleLayout scales;
  XType x;

  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_quantized() const { return code != HOTGEMM_DENSE; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_16_bit() const { return !is_quantized() && terms() * x_bits() == 16; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_dequantized() const { return weight.dequantize_clocks != 0; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_fp8() const { return x == XType::kFp8 || x == XType::kFp8Block; }
  // Each step's sums are added up outside the tensor cores, whose own additions drop low bits.
  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_promoted() const { return is_fp8() || x == XType::kF32; }

  [[nodiscard]] HOTGEMM_CONSTEXPR bool has_groups() const { return scales.inner == InnerScales::kGroups; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool has_blocks() const { return scales.inner == InnerScales::kBlocks; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool is_microscaled() const { return has_groups() && scales.bytes == 1; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool has_inner_scales() const { return scales.inner != InnerScales::kNone; }
  [[nodiscard]] HOTGEMM_CONSTEXPR bool has_token_scales() const { return x == XType::kInt8 || x == XType::kFp8; }
  // A weight that chooses its group size may also reorder its columns.
  [[nodiscard]] HOTGEMM_CONSTEXPR bool takes_group_size() const { return has_groups() && scales.group == 0; }

  [[nodiscard]] HOTGEMM_CONSTEXPR bool quantizes_x() const { return x == XType::kInt8 || is_fp8(); }
  [[nodiscard]] HOTGEMM_CONSTEXPR XQuantization x_quantization() const {
    if (!quantizes_x()) return XQuantization::kNone;
    if (x == XType::kInt8) return XQuantization::kInt8;
    return x == XType::kFp8 ? XQuantization::kFp8 : XQuantization::kFp8Block;
  }
  [[nodiscard]] HOTGEMM_CONSTEXPR int terms() const { return x == XType::kF32 ? 3 : 1; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int x_bits() const { return quantizes_x() ? 8 : (x == XType::kTf32 ? 32 : 16); }

  [[nodiscard]] HOTGEMM_CONSTEXPR Geometry step() const {
    const int slab_k = 1024 / x_bits();
    if (is_dequantized()) return {2 * slab_k, 1, 2 * slab_k * weight.bits / 8, 2};
    return {slab_k, terms(), 128, terms()};
  }
};

// A stack of weights in the format F, one for each expert. A kernel for it takes its tiles from the grouped scheduler
// and gathers the rows of x.
template <class F>
struct Stacked : F {};

template <class F>
inline constexpr bool kIsStacked = false;
template <class F>
inline constexpr bool kIsStacked<Stacked<F>> = true;

// The type that the tensor cores multiply for the traits type F.
template <class F, XType kX = F::format().x>
using MmaType = std::conditional_t<
    F::format().is_fp8(), e4m3,
    std::conditional_t<kX == XType::kInt8, int8_t,
                       std::conditional_t<kX == XType::kTf32, tf32, std::conditional_t<kX == XType::kF16, f16, bf16>>>>;

}  // namespace hotgemm
