// What a plan depends on: a problem less its pointers and values, and the options.
#pragma once

#include <hotgemm/hotgemm.h>

#include <tuple>

#include "formats/all.h"
#include "kernels/params.h"

namespace hotgemm {

// In the first two, lines are contiguous and aligned to 16 bytes, as TMA and vector loads need.
enum class Layout : uint8_t { kKMajor, kMnMajor, kIrregular };

// What makes a product a grouped one. Its m counts the slots of all experts.
struct Grouping {
  int experts = 0;                // none for an ordinary product
  int x_rows = 0;                 // which slots may share
  bool sorted = true;             // or else the slots are a lone token's, and each is a tile
  bool gathers = false;           // or else each slot has the row of x of its own index
  bool interleaved = false;       // gate and up rows alternate in the weight
  bool feeds_fp8_blocks = false;  // the next product takes the results in fp8 with block scales

  explicit operator bool() const { return experts != 0; }
};

struct Shape {
  const Format* format = format_of<F16>();
  int batch = 1, m = 0, n = 0, k = 0;
  Layout weight_layout = Layout::kKMajor, x_layout = Layout::kKMajor;
  bool weight_batched = false, x_batched = false;
  bool prepared = false;       // x is normed, reordered or quantized first
  bool raw_x_regular = false;  // x and any gain can be read in place, 16 bytes at a time
  // x comes quantized, and `prepared` then means that its codes must be copied. Regular scales lie as hotgemm's own do.
  bool x_quantized = false, x_scales_regular = false;
  bool gated = false;
  Output output = Output::kPlain;
  int entries_per_step = 0;  // of a row's scales: see formats/packed_layout.h

  Grouping grouping;

  int sm_limit = 0;
  bool portable = false, batch_invariant = false;

  [[nodiscard]] bool empty() const { return batch == 0 || m == 0 || n == 0; }
  [[nodiscard]] bool halved() const { return gated && !grouping.interleaved; }
  [[nodiscard]] int steps() const { return ceil_div(k, format->step().step_k); }

  [[nodiscard]] int weights() const { return grouping ? grouping.experts : batch; }
  [[nodiscard]] int x_rows() const { return grouping ? grouping.x_rows : m * (x_batched ? batch : 1); }

  [[nodiscard]] auto fields() const {
    return std::tie(format, batch, m, n, k, weight_layout, x_layout, weight_batched, x_batched, prepared, raw_x_regular,
                    x_quantized, x_scales_regular, gated, output, entries_per_step, grouping.experts, grouping.x_rows,
                    grouping.sorted, grouping.gathers, grouping.interleaved, grouping.feeds_fp8_blocks, sm_limit,
                    portable, batch_invariant);
  }
  bool operator<(const Shape& other) const { return fields() < other.fields(); }
};

// The problem must have been checked.
const Format& format_of(const hotgemm_problem& problem, const hotgemm_options& options);

Layout layout_of(const hotgemm_matrix& matrix, int64_t batch, int64_t rows, int64_t columns);

// Both must have been checked.
Shape shape_of(const hotgemm_problem& problem, const hotgemm_options& options, const Grouping& grouping = {});

}  // namespace hotgemm
