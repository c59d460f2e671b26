// Operands for the quantized formats, on which quantizing loses nothing, so that results are still exact.
#pragma once

#include "reference.h"

namespace hotgemm::test {

// Draws a packed weight, and sets `weight` to what it stands for. Where the format quantizes x too, gives each group of
// x that shares a scale one element at the format's largest code, which makes that scale a power of two.
void draw_quantized(const Case& c, Random& random, Values& values);

}  // namespace hotgemm::test
