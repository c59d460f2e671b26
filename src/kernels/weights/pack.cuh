// Moves a quantized weight between its plain form and its packed layout. This happens once a weight, so it is simple.
#pragma once

#include <hotgemm/ptx.cuh>

#include "kernels/weights/params.h"

namespace hotgemm {

// Calls body(an expert's parameters, index) for `count` indices of each expert.
template <class Body>
HOTGEMM_DEVICE void for_each_index(const PackParams& p, int64_t count, Body body) {
  const int64_t threads = int64_t{ptx::grid_blocks()} * kWeightThreads, all = matrices_of(p.weight) * count;
#pragma unroll 1
  for (int64_t i = int64_t{ptx::block_index()} * kWeightThreads + ptx::thread_index(); i < all; i += threads) {
    body(p.of_expert(i / count), i % count);
  }
}

// Sixteen bytes of a row's codes, and where they lie in both forms.
template <class F>
class Piece {
 public:
  HOTGEMM_DEVICE Piece(const PackParams& p, int64_t index) : packed_(p.buffer + index * kPieceBytes) {
    const int64_t row = index * kPieceBytes / p.packed.row_bytes;
    const int64_t byte = index * kPieceBytes % p.packed.row_bytes;
    plain_ = p.weight.codes + row * p.plain.row_bytes + byte;
    codes_ = static_cast<int>(lesser(p.weight.k - byte * kPerByte, int64_t{kPieceBytes} * kPerByte));
    if constexpr (F::format().is_microscaled()) {
      block_scales_ = p.weight.block_scales + row * p.plain.block_scale_columns + byte * kPerByte / kBlock;
    }
  }

  HOTGEMM_DEVICE void pack() const {
    uint32_t words[4] = {};
#pragma unroll
    for (int byte = 0; byte < kPieceBytes; ++byte) {
      const uint32_t codes = byte * kPerByte < codes_ ? ptx::load_global<uint8_t>(plain_ + byte) ^ signs(byte) : 0;
#pragma unroll
      for (int i = 0; i < kPerByte; ++i) {
        const int bit = packed_bit(byte * kPerByte + i);
        if (byte * kPerByte + i < codes_) words[bit / 32] |= (codes >> i * kBits & kMask) << bit % 32;
      }
    }
    if constexpr (F::format().is_dequantized()) {
      for (uint32_t& word : words) word = F::Dequantizer::to_packed(word);
    }
    ptx::store_global(packed_, uint4{words[0], words[1], words[2], words[3]});
  }

  HOTGEMM_DEVICE void unpack() const {
    const auto piece = ptx::load_global<uint4>(packed_);
    uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};  // NOLINT(misc-const-correctness)
    if constexpr (F::format().is_dequantized()) {
      for (uint32_t& word : words) word = F::Dequantizer::from_packed(word);
    }
#pragma unroll
    for (int byte = 0; byte < kPieceBytes; ++byte) {
      uint32_t codes = 0;
#pragma unroll
      for (int i = 0; i < kPerByte; ++i) {
        const int bit = packed_bit(byte * kPerByte + i);
        codes |= (words[bit / 32] >> bit % 32 & kMask) << i * kBits;
      }
      if (byte * kPerByte < codes_) ptx::store_global(plain_ + byte, static_cast<uint8_t>(codes));
    }
  }

 private:
  static constexpr int kBits = F::format().weight.bits;
  static constexpr int kPerByte = 8 / kBits;
  static constexpr uint32_t kMask = (1U << kBits) - 1;
  static constexpr int kBlock = F::format().scales.group;

  // The bits of a byte of codes that its scale's sign turns over.
  [[nodiscard]] HOTGEMM_DEVICE uint32_t signs(int byte) const {
    if constexpr (F::format().is_microscaled()) {
      if ((ptx::load_global<uint8_t>(block_scales_ + byte * kPerByte / kBlock) & F::Dequantizer::kScaleSign) != 0)
        return 0x88;
    }
    return 0;
  }

  static HOTGEMM_CONSTEXPR int packed_bit(int column) { return static_cast<int>(code_bit(F::format(), column)); }

  uint8_t* packed_;
  uint8_t* plain_ = nullptr;
  const uint8_t* block_scales_ = nullptr;
  int codes_ = 0;  // that lie within K; not positive in the padding
};

// All scales of one row of a microscaled weight, since how one is packed may depend on the others.
template <class F>
class RowOfScales {
 public:
  HOTGEMM_DEVICE RowOfScales(const PackParams& p, int64_t row) : p_(p), row_(row) {}

  HOTGEMM_DEVICE void pack() const {
    const auto scale_at = [&](int64_t column) -> uint32_t { return ptx::load_global<uint8_t>(plain(column)); };
    uint32_t row_scale = 0;
    if constexpr (F::format().scales.derived_per_row) {
      uint32_t largest = 0;
      for (int64_t column = 0; column < columns(); ++column) largest = greater(largest, scale_at(column));
      row_scale = Dequantizer::row_scale(largest);
    } else {
      row_scale = ptx::load_global<uint32_t>(p_.weight.scales + row_);
    }
    ptx::store_global(packed_row_scale(), row_scale);
    for (int64_t first = 0; first < 4 * p_.packed.entry_rows; first += 4) {
      uint32_t word = 0;
      for (int i = 0; i < 4 && first + i < columns(); ++i) {
        word |= Dequantizer::scale_to_packed(scale_at(first + i), row_scale) << 8 * i;
      }
      ptx::store_global(entry(first), word);
    }
  }

  HOTGEMM_DEVICE void unpack() const {
    const auto row_scale = ptx::load_global<uint32_t>(packed_row_scale());
    if (!F::format().scales.derived_per_row) ptx::store_global(p_.weight.scales + row_, row_scale);
    for (int64_t column = 0; column < columns(); ++column) {
      const uint32_t scale = ptx::load_global<uint32_t>(entry(column)) >> column % 4 * 8 & 0xFF;
      ptx::store_global(plain(column), static_cast<uint8_t>(Dequantizer::scale_from_packed(scale, row_scale)));
    }
  }

 private:
  using Dequantizer = typename F::Dequantizer;

  [[nodiscard]] HOTGEMM_DEVICE int64_t columns() const { return p_.plain.block_scale_columns; }
  [[nodiscard]] HOTGEMM_DEVICE uint8_t* plain(int64_t column) const {
    return p_.weight.block_scales + row_ * columns() + column;
  }
  [[nodiscard]] HOTGEMM_DEVICE uint8_t* entry(int64_t column) const {
    return p_.buffer + p_.packed.entries_offset + 4 * (column / 4 * p_.packed.entry_pitch + row_);
  }
  [[nodiscard]] HOTGEMM_DEVICE uint8_t* packed_row_scale() const {
    return p_.buffer + p_.packed.row_scales_offset + 4 * row_;
  }

  const PackParams& p_;
  const int64_t row_;
};

// One of the words that follow the packed codes: an entry, a row's scale, a column of the order, or padding.
template <class F>
class Word {
 public:
  HOTGEMM_DEVICE Word(const PackParams& p, int64_t index) : weight_(p.weight) {
    const int64_t offset = p.weight.n * p.packed.row_bytes + 4 * index;
    packed_ = p.buffer + offset;
    if (offset >= p.packed.order_offset) {
      if (offset < p.packed.bytes) column_ = (offset - p.packed.order_offset) / 4;
    } else if (offset >= p.packed.row_scales_offset) {
      if (const int64_t row = (offset - p.packed.row_scales_offset) / 4; row < p.weight.n) scale_ = row;
    } else if (offset >= p.packed.entries_offset) {
      const int64_t outer = (offset - p.packed.entries_offset) / 4 / p.packed.entry_pitch;
      const int64_t inner = (offset - p.packed.entries_offset) / 4 % p.packed.entry_pitch;
      const int64_t row = F::format().has_groups() ? inner : outer;
      const int64_t column = F::format().has_groups() ? outer : inner;
      const int64_t columns = F::format().is_microscaled() ? p.packed.entry_rows : p.plain.scale_columns;
      if (row < p.plain.scale_rows && column < columns) scale_ = row * p.plain.scale_columns + column;
    }
  }

  HOTGEMM_DEVICE void pack() const {
    if (F::format().is_microscaled() && scale_ >= 0) return;  // see RowOfScales
    uint32_t word = 0;
    if (column_ >= 0) {  // Products trust the order, so even a wrong one must keep them inside x.
      word = lesser(ptx::load_global<uint32_t>(weight_.order + column_), static_cast<uint32_t>(weight_.k - 1));
    } else if (scale_ >= 0) {
      word = (ptx::load_global<uint32_t>(weight_.scales + scale_) & ~kZeroPointMask) | (zero_point() & kZeroPointMask);
    }
    ptx::store_global(packed_, word);
  }

  HOTGEMM_DEVICE void unpack() const {
    const auto word = ptx::load_global<uint32_t>(packed_);
    if (column_ >= 0) ptx::store_global(weight_.order + column_, word);
    if (F::format().is_microscaled() || scale_ < 0) return;
    ptx::store_global(weight_.scales + scale_, word & ~kZeroPointMask);
    if (kZeroPointMask != 0)
      ptx::store_global(weight_.zero_points + scale_, static_cast<uint8_t>(word & kZeroPointMask));
  }

 private:
  static constexpr uint32_t kZeroPointMask = (1U << F::format().scales.zero_point_bits) - 1;

  [[nodiscard]] HOTGEMM_DEVICE uint32_t zero_point() const {
    constexpr uint32_t kSymmetric = 1U << (F::format().weight.bits - 1);
    return weight_.zero_points != nullptr ? ptx::load_global<uint8_t>(weight_.zero_points + scale_) : kSymmetric;
  }

  const hotgemm_plain_weight& weight_;
  uint8_t* packed_ = nullptr;
  int64_t scale_ = -1, column_ = -1;  // its index in the plain scales, or in the order
};

template <class F, bool kToPacked>
__global__ void __launch_bounds__(kWeightThreads, 1) repack(const __grid_constant__ PackParams p) {
  const auto move = [](const auto& part) { kToPacked ? part.pack() : part.unpack(); };
  const int64_t code_bytes = p.weight.n * p.packed.row_bytes;
  const int64_t bytes = p.packed.bytes_of_all(lesser<int64_t>(p.weight.experts, 1));
  for_each_index(p, code_bytes / kPieceBytes, [&](const PackParams& expert, int64_t i) { move(Piece<F>(expert, i)); });
  for_each_index(p, (bytes - code_bytes) / 4, [&](const PackParams& expert, int64_t i) { move(Word<F>(expert, i)); });
  if constexpr (F::format().is_microscaled()) {
    for_each_index(p, p.weight.n, [&](const PackParams& expert, int64_t row) { move(RowOfScales<F>(expert, row)); });
  }
}

}  // namespace hotgemm
