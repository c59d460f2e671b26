// Operands for the quantized formats, on which quantizing loses nothing, so that results are still exact.
#pragma once

#include "reference.h"

namespace hotgemm::test {

float e2m1_value(int bits);

// Draws a plain weight, and sets `weight` to what it stands for. Where the format quantizes x too, gives each group of
// x that shares a scale one element at the format's largest code, which makes that scale a power of two.
void draw_quantized(const Case& c, Random& random, Values& values);

// Runs hotgemm_pack. The buffer can then be uploaded again and again. Throws if packing fails.
Buffer pack(const Case& c, const PlainWeight& weight, int64_t experts = 0);

// Runs hotgemm_unpack. `like` gives the arrays' sizes.
PlainWeight unpack(const Case& c, const Buffer& packed, const PlainWeight& like);

}  // namespace hotgemm::test
