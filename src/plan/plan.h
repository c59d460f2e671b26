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
  Region prepared_x, x_scales, relaid_x, relaid_weight;
  int64_t bytes = 0;
};

struct Plan : Choice {
  const char* flaw = nullptr;  // why this choice cannot run, if it cannot
  int row_units = 0, token_units = 0, units = 0;
  int blocks = 0, threads = 0, shared_bytes = 0;
  int step_bytes = 0, reduction_offset = 0, fused_x_offset = 0;
  Output output = Output::kGeneral;  // wide and upright: the way out
  int staged_pieces = 0;             // upright
  Scratch scratch;
  double predicted_us = 0;
};

Plan complete(const Choice& choice, const Shape& shape, const Device& device);

// A stage of a ring holds the weight's part of a step, then x's, then any inner scales.
struct StepLayout {
  int x_offset, scales_offset;
  int groups;  // of int4's scales, or 0 for one group a row
  int bytes;
};

StepLayout step_layout(const Choice& choice, const Shape& shape);
int reduction_bytes(const Choice& choice);

bool may_fuse_prologue(const Choice& choice, const Shape& shape);
int64_t fused_x_bytes(const Choice& choice, const Shape& shape);

// A swapped tile's rows are a multiple of this.
int row_granule(const Shape& shape);

// Whether the families that use TMA can take this shape at all.
bool suits_hopper_kernels(const Shape& shape, const Device& device);

int usable_sms(const Shape& shape, const Device& device);

}  // namespace hotgemm
