// The epilogue that all families share: from patches of sums to the output, at any strides and up to any edge.
#pragma once

#include "kernels/element.cuh"
#include "kernels/epilogue/activation.cuh"
#include "kernels/epilogue/patch.cuh"
#include "kernels/scheduler/params.h"

namespace hotgemm {

// The part of the epilogue that depends on the weight's row alone.
struct RowTerms {
  float scale, bias;

  [[nodiscard]] HOTGEMM_DEVICE RowTerms times(float alpha) const { return {alpha * scale, bias}; }
  [[nodiscard]] HOTGEMM_DEVICE float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// Loads a row's scale and bias. Alpha is applied later, so that nothing waits for the load before it is needed.
template <class F>
HOTGEMM_DEVICE RowTerms row_terms(const EpilogueParams& e, const Tile& tile, int row) {
  const int expert = kIsStacked<F> ? tile.batch : 0;
  row = e.rows.in_weight(row);
  RowTerms terms{1, 0};
  if (e.bias.data != nullptr) terms.bias = load_element(e.bias, expert, 0, row);
  if constexpr (F::format().scales.per_row)
    terms.scale = ptx::load_global<float>(e.row_scales + expert * e.expert_words + row);
  return terms;
}

// The scales of an even token and the next.
template <class F>
HOTGEMM_DEVICE float2 token_scales(const EpilogueParams& e, const Tile& tile, int token) {
  if constexpr (kIsStacked<F>) {
    const auto scale = [&](int of) {
      return ptx::load_global<float>(e.token_scales + row_of_x<F>(e.source, lesser(of, tile.token_end - 1)));
    };
    return {scale(token), scale(token + 1)};
  }
  return ptx::load_global<float2>(e.token_scales + lesser(token, (tile.token_end - 1) & ~1));
}

// What a lane reads of a run of patches, and where it writes the results.
struct Cursor {
  Patches patches;  // offset to the lane's first sums and its first token
  int end;          // of the tokens
  uint8_t* out;     // of the first token
};

HOTGEMM_DEVICE Cursor kept(Cursor cursor) {
  cursor.patches.first = kept(cursor.patches.first);
  cursor.patches.token = kept(cursor.patches.token);
  return {cursor.patches, kept(cursor.end), kept(cursor.out)};
}

struct DeferTerms {};

// Four warps finish 64 rows: each warp a pair of tokens from every patch, and each lane a pair of rows. kBatch patches
// go through together, so that their loads overlap and each run-time choice is made once for all of them.
template <class F, int kBatch>
class GenericEpilogue {
 public:
  // Construct it before the mainloop, so that the rows' scales and biases load meanwhile. `corner` is where its 64 rows
  // start.
  HOTGEMM_DEVICE GenericEpilogue(const EpilogueParams& e, const Tile& corner, int rows = kGroupRows)
      : GenericEpilogue(e, corner, rows, DeferTerms{}) {
    load_terms();
  }

  // This one touches no global memory, and leaves load_terms() to the caller.
  HOTGEMM_DEVICE GenericEpilogue(const EpilogueParams& e, const Tile& corner, int rows, DeferTerms /*tag*/)
      : e_(e), corner_(corner) {
    const int row = corner.row + 2 * lane_index();
    const int left = lesser(e.rows.count, corner.row + rows) - row;
    column_ = e.rows.gated ? row / 2 : row;
    columns_ = lesser(left, e.rows.gated ? 1 : 2);
  }

  HOTGEMM_DEVICE void load_terms() {
#pragma unroll
    for (int i = 0; i < 2; ++i) terms_[i] = row_terms<F>(e_, corner_, corner_.row + 2 * lane_index() + i);
  }

  [[nodiscard]] HOTGEMM_DEVICE Cursor cursor(Patches patches) const {
    const int token_pair = ptx::thread_index() / kWarpThreads % 4;
    patches.first += patch_offset(token_pair, 2 * lane_index());
    patches.token += 2 * token_pair;
    const int end = columns_ <= 0 ? 0 : lesser(corner_.token_end, patches.token + patches.count * patches.token_stride);
    return {patches, end, address_of(e_.out, corner_.batch, patches.token, column_)};
  }

  HOTGEMM_DEVICE void finish(const Patches& patches) const {
    finish(cursor(patches), [&](int token) { return token_scales<F>(e_, corner_, token); });
  }

  // scales_of(token) gives what token_scales would.
  template <class ScalesOf>
  HOTGEMM_DEVICE void finish(Cursor cursor, ScalesOf scales_of) const {
    Patches& patches = cursor.patches;
#pragma unroll 1
    while (patches.token < cursor.end) {
      Values values{patches.token, patches.token_stride, cursor.end, {}};
      add_up(values, patches);
      scale(values, scales_of);
      if (e_.activation.code != HOTGEMM_IDENTITY) activate(values);
      if (e_.addend.data != nullptr) add_addend(values);
      store(values, cursor.out);
      patches.first += kBatch * patches.stride;
      patches.count -= kBatch;
      patches.token += kBatch * patches.token_stride;
    }
  }

 private:
  struct Values {
    int first, stride, end;
    float2 pairs[2 * kBatch];  // for each token

    [[nodiscard]] HOTGEMM_DEVICE int token(int i) const { return first + i / 2 * stride + i % 2; }
  };

  template <class Function>
  static HOTGEMM_DEVICE void for_each_token(Function f) {
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) f(i);
  }

  static HOTGEMM_DEVICE void add_up(Values& values, const Patches& patches) {
#pragma unroll(kBatch == 1 ? 4 : 1)
    for (int slice = 0; slice < patches.slices; ++slice) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const SharedAddress from = patches.first + lesser(b, patches.count - 1) * patches.stride + slice * kPatchBytes;
        const auto even_row = ptx::load_shared<float2>(from);
        const auto odd_row = ptx::load_shared<float2>(from ^ 16);
        values.pairs[2 * b].x += even_row.x;
        values.pairs[2 * b].y += odd_row.x;
        values.pairs[2 * b + 1].x += even_row.y;
        values.pairs[2 * b + 1].y += odd_row.y;
      }
    }
  }

  template <class ScalesOf>
  HOTGEMM_DEVICE void scale(Values& values, ScalesOf scales_of) const {
    const RowTerms even = terms_[0].times(e_.alpha), odd = terms_[1].times(e_.alpha);
    for_each_token([&](int i) {
      float factor = 1;
      if constexpr (F::format().has_token_scales()) {
        const float2 both = scales_of(values.token(i & ~1));
        factor = i % 2 == 0 ? both.x : both.y;
      }
      values.pairs[i] = {even(values.pairs[i].x * factor), odd(values.pairs[i].y * factor)};
    });
  }

  HOTGEMM_DEVICE void activate(Values& values) const {
    with_activation<false>(e_.activation, [&](auto f) {
      for_each_token([&](int i) { values.pairs[i].x = f(values.pairs[i].x, e_.rows.gated ? values.pairs[i].y : 1); });
      if (!e_.rows.gated) for_each_token([&](int i) { values.pairs[i].y = f(values.pairs[i].y, 1); });
    });
  }

  // Loads stay unconditional, and so in flight together, by repeating a token or column in place of a missing one.
  HOTGEMM_DEVICE void add_addend(Values& values) const {
    const Matrix& addend = e_.addend;
    const uint8_t* first = address_of(addend, corner_.batch, 0, column_);
    const auto add = [&](int bytes, auto load) {
      const int64_t next = (columns_ - 1) * addend.column_stride * bytes;
      for_each_token([&](int i) {
        const int token = values.token(i) < values.end ? values.token(i) : values.first;
        const uint8_t* from = first + token * (addend.row_stride * bytes);
        values.pairs[i] = {fmaf(e_.beta, load(from), values.pairs[i].x),
                           fmaf(e_.beta, load(from + next), values.pairs[i].y)};
      });
    };
    if (addend.dtype == HOTGEMM_F32) {
      add(4, [](const void* from) { return ptx::load_global<float>(from); });
    } else {
      add(2, [&](const void* from) { return widen(ptx::load_global<uint16_t>(from), addend.dtype); });
    }
  }

  // Moves `to` on to the next batch.
  HOTGEMM_DEVICE void store(const Values& values, uint8_t*& to) const {
    if (e_.out.dtype == HOTGEMM_F32) {
      store_as<float2, float>(values, to, [](float2 pair) { return pair; }, [](float2 pair) { return pair; });
    } else {
      const auto round = [&](float2 pair) { return kept(round_pair(pair.x, pair.y, e_.out.dtype)); };
      store_as<uint32_t, uint16_t>(values, to, round, [](uint32_t pair) {
        return ushort2{static_cast<uint16_t>(pair), static_cast<uint16_t>(pair >> 16)};
      });
    }
  }

  // Only the stores themselves are conditional, or each would get a branch of its own.
  template <class Pair, class Single, class Round, class Halves>
  HOTGEMM_DEVICE void store_as(const Values& values, uint8_t*& to, Round round, Halves halves) const {
    constexpr int64_t kBytes = sizeof(Single);
    const int64_t pitch = e_.out.row_stride * kBytes, leap = (values.stride - 1) * pitch;
    const auto for_each_pair = [&](auto f) {
      for_each_token([&](int i) {
        f(round(values.pairs[i]), values.token(i) < values.end);
        to = kept(to + (i % 2 == 0 ? pitch : leap));
      });
    };
    if (e_.paired && columns_ == 2) {
      return for_each_pair([&](Pair pair, bool wanted) {
        if (wanted) ptx::store_global(to, pair);
      });
    }
    for_each_pair([&](Pair pair, bool wanted) {
      if (wanted) ptx::store_global<Single>(to, halves(pair).x);
      if (wanted && columns_ == 2) ptx::store_global<Single>(to + e_.out.column_stride * kBytes, halves(pair).y);
    });
  }

  const EpilogueParams& e_;
  const Tile corner_;
  int column_, columns_;
  RowTerms terms_[2] = {};
};

}  // namespace hotgemm
