// Everything that makes a call wrong, found before anything is launched. Each function throws `Error`.
#pragma once

#include <hotgemm/hotgemm.h>

#include <algorithm>
#include <cstring>

#include "formats/format.h"
#include "plan/error.h"

namespace hotgemm {

// A struct that starts with its own size, in today's form: what an older caller's lacks is zero. A newer caller's is
// accepted as long as it uses nothing new.
template <class Struct>
Struct read_sized(const Struct* given, size_t least, const char* name) {
  require(given != nullptr, name, " is null");
  require(given->size >= least && given->size <= 4096, name, ".size must be sizeof(hotgemm_", name, "), ",
          sizeof(Struct), ", but is ", given->size);
  const auto* bytes = reinterpret_cast<const char*>(given);
  const size_t known = std::min(given->size, sizeof(Struct));
  require(std::all_of(bytes + known, bytes + given->size, [](char byte) { return byte == 0; }), name,
          " uses fields that this version of hotgemm lacks; its size is ", given->size);
  Struct whole{};
  std::memcpy(&whole, given, known);
  return whole;
}

// Leaves room to round a size up to whole tiles within an int.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - (1 << 16);

void check_size(const char* name, int64_t size, int64_t most = kMaxSize);
void check_norm(const hotgemm_matrix& gain, float epsilon);
void check_activation(int activation, const hotgemm_clamp& clamp);

// Returns the format, for an fp16 x.
const Format& check_quantization(const hotgemm_quantization& quantization, int64_t k);

// Null stands for the defaults.
hotgemm_options read_options(const hotgemm_options* given);

// Sizes, dtypes and strides: all that planning relies on.
void check_description(const hotgemm_problem& problem);
void check_description(const hotgemm_experts_problem& layer);
void check_description(const hotgemm_grouped_problem& problem);
void check_description(const hotgemm_route_problem& problem);

// Null, misaligned and overlapping memory, for a problem whose output is not empty.
void check_memory(const hotgemm_problem& problem, const void* scratch, size_t scratch_bytes, int64_t needed);
void check_memory(const hotgemm_experts_problem& layer, const void* scratch, size_t scratch_bytes, int64_t needed);
void check_memory(const hotgemm_grouped_problem& problem, const void* scratch, size_t scratch_bytes, int64_t needed);
void check_memory(const hotgemm_route_problem& problem);

}  // namespace hotgemm
