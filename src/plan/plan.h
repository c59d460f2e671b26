// A choice, with all that follows from it for one shape on one device.
#pragma once

#include <cstddef>

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/shape.h"

namespace hotgemm {

// A run of rows in the caller's scratch memory. No bytes means that it is not used.
struct Region {
  int64_t offset = 0, row_bytes = 0, bytes = 0;

  explicit operator bool() const { return bytes != 0; }
};

struct Scratch {
  Region prepared_x, x_scales, relaid_x, relaid_weight, slices;
  int64_t bytes = 0;

  Region take(int64_t rows, int64_t row_bytes) {
    const Region region{bytes, row_bytes, rows * row_bytes};
    bytes += round_up(region.bytes, 256);
    return region;
  }
};

struct Plan : Choice {
  const char* flaw = nullptr;  // why this choice cannot run, if it cannot
  int row_units = 0, token_units = 0, units = 0;
  int blocks = 0, threads = 0, shared_bytes = 0;
  int step_bytes = 0, reduction_offset = 0, fused_x_offset = 0;
  Output output = Output::kGeneral;  // the kind that the kernel's epilogue is told
  int staged_pieces = 0;             // upright: the TMA stores that a warp has shared memory for
  bool quantizes_results = false;    // grouped upright: for the next product, which then needs no `prepare`
  Scratch scratch;
  double predicted_us = 0;
  double premium_us = 0;  // for what the prediction cannot see, such as the rest of a layer; it may be negative

  [[nodiscard]] double price() const { return predicted_us + premium_us; }
};

Plan complete(const Choice& choice, const Shape& shape, const Device& device);

// A stage of a ring holds the weight's part of a step, then x's, then any inner scales.
struct StepLayout {
  int x_offset, scales_offset;
  int entries;  // of a row's scales, or 0 for one entry a row
  int tokens;
  int bytes;
};

StepLayout step_layout(const Choice& choice, const Shape& shape);

// Whether the families that use TMA, and those that use wgmma too, can take this shape at all.
bool suits_tma_families(const Shape& shape, const Device& device);
bool suits_wgmma_families(const Shape& shape, const Device& device);

int usable_sms(const Shape& shape, const Device& device);

}  // namespace hotgemm
