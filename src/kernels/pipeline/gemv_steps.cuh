// How the gemv kernel multiplies a step: integer mmas of the codes, as they lie, with the digits of x. B's eight
// columns are the four digits of the step's first half and those of its second. So each half's codes meet all of them,
// and a lane keeps the sums of the half that its two columns belong to. mainloop.cuh describes the interface.
#pragma once

#include "formats/dequantize.cuh"
#include "kernels/pipeline/consumer_context.cuh"
#include "kernels/prologue/digits.cuh"

namespace hotgemm {

// A lane's share of the sums of its two rows, and the squares of x over the same steps.
struct GemvSums {
  float rows[2], squares;

  HOTGEMM_DEVICE void clear() { *this = {}; }
  HOTGEMM_DEVICE void pin() {}
};

template <class F>
class GemvSteps {
 public:
  static constexpr bool kUsesWgmma = false, kLeavesWgmmasRunning = false;

  // Here the context's row is the first of a warp's 16.
  HOTGEMM_DEVICE explicit GemvSteps(const ConsumerContext& context)
      : context_(context),
        codes_(kept(Slab<>{0}.fragment_address(context.row, 0))),
        entries_{kept(first_entry(0)), kept(first_entry(8))} {}

  // `origin` is the value of `next_step` while the block's first step is multiplied.
  HOTGEMM_DEVICE void find_digits(int origin) {
    digits_ = ptx::shared_base() + context_.mainloop.operands[kXOperand].offset - origin * kDigitStepBytes;
  }

  HOTGEMM_DEVICE void start(const Tile& /*tile*/, int /*step*/) {}

  template <class Function>
  HOTGEMM_DEVICE void with_variant(Function f) const {
    with_mmas_per_entry<F>(context_.mainloop.scales.entries_per_step, f);
  }

  // A chunk is 16 bytes of each row: one integer mma, in place of two on 16-bit values.
  template <int kMmasPerEntry>
  HOTGEMM_DEVICE void multiply(std::integral_constant<int, kMmasPerEntry> /*variant*/, SharedAddress stage,
                               int next_step) {
    constexpr int kChunksPerEntry = kMmasPerEntry / 2;
    constexpr uint4 kOnes{0x11111111, 0x11111111, 0x11111111, 0x11111111};
    const SharedAddress x = digits_ + next_step * kDigitStepBytes;
    uint4 codes[2][2], digits[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i / 2][i % 2] = ptx::load_matrices<false>(stage + (codes_ ^ 32 * i));
#pragma unroll
    for (int i = 0; i < 2; ++i) digits[i] = ptx::load_shared<uint4>(x + i * kDigitPlaneBytes + 16 * lane_index());
    const auto [scale, squares] = ptx::load_shared<float2>(x + kDigitScaleOffset);
    const float worth = scale * (lane_index() % 2 == 0 ? kLowestDigitWorth : 65536 * kLowestDigitWorth);
    sums[0].squares += squares;

#pragma unroll
    for (int first = 0; first < 4; first += kChunksPerEntry) {
      int halves[2][4] = {}, ones[4] = {};  // `ones` is what codes of 1 give, and so what a zero point takes away
#pragma unroll
      for (int half = 0; half < 2; ++half) multiply_chunks<kChunksPerEntry>(halves[half], codes[half], digits, first);
      multiply_chunks<kChunksPerEntry>(ones, {kOnes, kOnes}, digits, first);
      const SharedAddress entries =
          stage + context_.step_entry_offset(first * context_.mainloop.scales.entries_per_step >> 2);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const typename F::Dequantizer group(ptx::load_shared<uint32_t>(entries + entries_[row]));
        const int sum = own_half() == 0 ? joined(halves[0], row) : joined(halves[1], row);
        const auto centred = static_cast<float>(sum - group.zero_point() * joined(ones, 0));
        sums[0].rows[row] = fmaf(centred * worth, group.scale(), sums[0].rows[row]);
      }
    }
  }

  GemvSums sums[1] = {};

 private:
  static HOTGEMM_DEVICE int own_half() { return lane_index() % 4 / 2; }

  // Each of `codes` and `digits` holds two chunks. An mma takes the bytes of both, or their high codes, as ldmatrix
  // left them. Where the two have different scales, it takes one chunk's bytes and high codes instead.
  template <int kChunks>
  static HOTGEMM_DEVICE void multiply_chunks(int (&into)[4], const uint4 (&codes)[2], const uint4 (&digits)[2],
                                             int first) {
    const auto high = [](uint32_t bytes) { return bytes & 0xF0F0F0F0; };
#pragma unroll
    for (int chunk = first; chunk < first + kChunks; chunk += 2) {
      const uint4 &a = codes[chunk / 2], &b = digits[chunk / 2];
      if (kChunks > 1) {
        ptx::mma_unsigned_a(into, a, {b.x, b.z});
        ptx::mma_unsigned_a(into, {high(a.x), high(a.y), high(a.z), high(a.w)}, {b.y, b.w});
      } else if (chunk % 2 == 0) {
        ptx::mma_unsigned_a(into, {a.x, a.y, high(a.x), high(a.y)}, {b.x, b.y});
      } else {
        ptx::mma_unsigned_a(into, {a.z, a.w, high(a.z), high(a.w)}, {b.z, b.w});
      }
    }
  }

  // The sums over a lane's two digits. With 128 columns they stay within 2^30.
  static HOTGEMM_DEVICE int joined(const int (&fragment)[4], int row) {
    return fragment[2 * row] + 256 * fragment[2 * row + 1];
  }

  [[nodiscard]] HOTGEMM_DEVICE int first_entry(int row) const {
    const MainloopParams& p = context_.mainloop;
    return p.operands[kScaleOperand].offset + context_.step_entry_offset(own_half() * p.scales.entries_per_step) +
           context_.row_entry_offset(context_.row + lane_index() / 4 + row);
  }

  const ConsumerContext context_;
  // Where in a stage this lane reads its codes, and its two rows' entries.
  const uint32_t codes_;
  const int entries_[2];      // NOLINT(modernize-use-default-member-init): they follow from the context
  SharedAddress digits_ = 0;  // for a `next_step` of 0
};

}  // namespace hotgemm
