// Moves a quantized weight between its plain form and its packed layout. This happens once a weight, so it is simple.
#pragma once

#include <hotgemm/ptx.cuh>

#include "formats/plain_layout.h"

namespace hotgemm {

constexpr uint32_t kSymmetricZeroPoint = 8;

template <class Body>
HOTGEMM_DEVICE void for_each_index(int64_t count, Body body) {
  const int64_t threads = int64_t{ptx::grid_blocks()} * kWeightThreads;
#pragma unroll 1
  for (int64_t i = int64_t{ptx::block_index()} * kWeightThreads + ptx::thread_index(); i < count; i += threads) body(i);
}

// Sixteen bytes of a row's codes, and where they lie in both forms.
template <int kBits>
class Piece {
 public:
  HOTGEMM_DEVICE Piece(const RepackParams& p, int64_t index) : packed_(p.buffer + index * kPieceBytes) {
    const int64_t row = index * kPieceBytes / p.packed.row_bytes;
    const int64_t byte = index * kPieceBytes % p.packed.row_bytes;
    plain_ = p.weight.codes + row * p.plain.row_bytes + byte;
    codes_ = static_cast<int>(lesser(p.weight.k - byte * kPerByte, int64_t{kPieceBytes} * kPerByte));
  }

  HOTGEMM_DEVICE void pack() const {
    uint32_t words[4] = {};
#pragma unroll
    for (int byte = 0; byte < kPieceBytes; ++byte) {
      const uint32_t codes = byte * kPerByte < codes_ ? ptx::load_global<uint8_t>(plain_ + byte) : 0;
#pragma unroll
      for (int i = 0; i < kPerByte; ++i) {
        const int bit = packed_bit(byte * kPerByte + i);
        if (byte * kPerByte + i < codes_) words[bit / 32] |= (codes >> i * kBits & kMask) << bit % 32;
      }
    }
    ptx::store_global(packed_, uint4{words[0], words[1], words[2], words[3]});
  }

  HOTGEMM_DEVICE void unpack() const {
    const auto piece = ptx::load_global<uint4>(packed_);
    const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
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
  static constexpr int kPerByte = 8 / kBits;
  static constexpr uint32_t kMask = (1U << kBits) - 1;

  static HOTGEMM_CONSTEXPR int packed_bit(int column) {
    return kBits == 8 ? 8 * column : static_cast<int>(code_bit(kBits, column));
  }

  uint8_t* packed_;
  uint8_t* plain_ = nullptr;
  int codes_ = 0;  // that lie within K; not positive in the padding
};

// One of the four-byte words that follow the packed codes: a scale, an entry of the order, or padding.
class Word {
 public:
  HOTGEMM_DEVICE Word(const RepackParams& p, int64_t index) : weight_(p.weight) {
    const int64_t offset = p.weight.n * p.packed.row_bytes + 4 * index;
    packed_ = p.buffer + offset;
    if (offset >= p.packed.order_offset) {
      column_ = (offset - p.packed.order_offset) / 4;
    } else if (offset >= p.packed.scales_offset) {
      const int64_t outer = (offset - p.packed.scales_offset) / 4 / p.packed.scale_pitch;
      const int64_t inner = (offset - p.packed.scales_offset) / 4 % p.packed.scale_pitch;
      const bool transposed = p.weight.quantization.format != HOTGEMM_FP8_BLOCK;
      const int64_t row = transposed ? inner : outer;
      const int64_t column = transposed ? outer : inner;
      if (row < p.plain.scale_rows && column < p.plain.scale_columns) scale_ = row * p.plain.scale_columns + column;
    }
  }

  HOTGEMM_DEVICE void pack() const {
    uint32_t word = 0;
    if (column_ >= 0) {  // Products trust the order, so even a wrong one must keep them inside x.
      word = lesser(ptx::load_global<uint32_t>(weight_.order + column_), static_cast<uint32_t>(weight_.k - 1));
    } else if (scale_ >= 0) {
      word = ptx::load_global<uint32_t>(weight_.scales + scale_);
      if (holds_zero_point()) word = (word & ~kZeroPointMask) | (zero_point() & kZeroPointMask);
    }
    ptx::store_global(packed_, word);
  }

  HOTGEMM_DEVICE void unpack() const {
    const auto word = ptx::load_global<uint32_t>(packed_);
    if (column_ >= 0) {
      ptx::store_global(weight_.order + column_, word);
    } else if (scale_ >= 0 && holds_zero_point()) {
      ptx::store_global(weight_.scales + scale_, word & ~kZeroPointMask);
      ptx::store_global(weight_.zero_points + scale_, static_cast<uint8_t>(word & kZeroPointMask));
    } else if (scale_ >= 0) {
      ptx::store_global(weight_.scales + scale_, word);
    }
  }

 private:
  [[nodiscard]] HOTGEMM_DEVICE bool holds_zero_point() const { return weight_.quantization.format == HOTGEMM_INT4; }
  [[nodiscard]] HOTGEMM_DEVICE uint32_t zero_point() const {
    if (weight_.zero_points == nullptr) return kSymmetricZeroPoint;
    return ptx::load_global<uint8_t>(weight_.zero_points + scale_);
  }

  const hotgemm_plain_weight& weight_;
  uint8_t* packed_ = nullptr;
  int64_t scale_ = -1, column_ = -1;  // its index in the plain scales, or in the order
};

template <int kBits, bool kToPacked>
__global__ void __launch_bounds__(kWeightThreads) repack(const __grid_constant__ RepackParams p) {
  const auto move = [](const auto& part) { kToPacked ? part.pack() : part.unpack(); };
  const int64_t code_bytes = p.weight.n * p.packed.row_bytes;
  for_each_index(code_bytes / kPieceBytes, [&](int64_t i) { move(Piece<kBits>(p, i)); });
  for_each_index((p.packed.bytes - code_bytes) / 4, [&](int64_t i) { move(Word(p, i)); });
}

}  // namespace hotgemm
