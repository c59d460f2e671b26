// A K loop for Hopper: TMA keeps a ring of stages filled, and wgmma multiplies out of it.
#pragma once

#include <hotgemm/tile/mma.cuh>
#include <hotgemm/tile/ring.cuh>
#include <hotgemm/tile/runtime.cuh>
#include <stdexcept>
#include <string>

namespace hotgemm::tile {
namespace detail {

constexpr int kStageDepth = 64;

// One operand, as kRows rows of the output's M or N by one slab of K.
template <int kRows>
class Source {
 public:
  Source() = default;

  template <class T>
  Source(const Tensor<const T>& operand, const std::string& name)
      : major_(has_lines(operand) ? Major::kK : Major::kMn) {
    const Tensor<const T> lines = major_ == Major::kK ? operand : operand.transposed();
    if (!has_lines(lines) || reinterpret_cast<uintptr_t>(lines.data) % 16 != 0) {
      throw std::invalid_argument("a pipeline needs " + name +
                                  " in contiguous rows or columns, each aligned to 16 bytes");
    }
    const uint64_t pitch = sizeof(T) * (lines.rows > 1 ? lines.row_stride : round_up(int64_t{lines.columns}, 8));
    map_ = runtime::tensor_map(lines.data, lines.rows, lines.columns, pitch, box_rows());
  }

  [[nodiscard]] HOTGEMM_DEVICE Major major() const { return major_; }

  HOTGEMM_DEVICE void load(SharedAddress to, int tile, int step, SharedAddress barrier) const {
    const int k = step * kStageDepth;
#pragma unroll 1
    for (int row = 0; row < kRows; row += box_rows()) {
      const int3 at = major_ == Major::kK ? int3{k, tile * kRows, 0} : int3{tile * kRows + row, k, 0};
      ptx::tma_load(to + row * kSlabRowBytes, map_, at, barrier, Eviction::kNormal);
    }
  }

 private:
  template <class T>
  static bool has_lines(const Tensor<const T>& t) {
    return t.column_stride == 1 && (t.rows == 1 || (t.row_stride >= t.columns && t.row_stride % 8 == 0));
  }

  [[nodiscard]] HOTGEMM_CONSTEXPR int box_rows() const { return major_ == Major::kK ? kRows : kStageDepth; }

  CUtensorMap map_{};
  Major major_ = Major::kK;
};

}  // namespace detail

template <class T, int kRows, int kColumns, int kDepth, int kStages>
class Pipeline;

// The operands of x @ y, described to TMA. The host makes it, and a kernel takes it as `const __grid_constant__`.
template <class T, int kRows, int kColumns, int kDepth = detail::kStageDepth, int kStages = 4>
class Feed {
  static constexpr int kStageBytes = (kRows + kColumns) * kSlabRowBytes;
  static constexpr int kMostSharedBytes = 227 * 1024;

 public:
  static constexpr int kSharedBytes = detail::kHeaderBytes + kStages * kStageBytes;

  static_assert(std::is_same_v<T, f16> || std::is_same_v<T, bf16>, "a pipeline's elements must be f16 or bf16");
  static_assert(kDepth == detail::kStageDepth, "a pipeline's BK must be 64");
  static_assert(detail::kSuitsWgmma<kRows, kColumns>, "a pipeline's tile must be at least 64 x 128 or 128 x 64");
  static_assert(kStages >= 2, "a pipeline needs at least two stages");
  static_assert(kSharedBytes <= kMostSharedBytes, "so many stages of this size do not fit in shared memory");

  Feed(const Tensor<const T>& x, const Tensor<const T>& y) : steps_(ceil_div(int64_t{x.columns}, kDepth)) {
    if (x.columns != y.rows) {
      throw std::invalid_argument("x has " + std::to_string(x.columns) + " columns, but y has " +
                                  std::to_string(y.rows) + " rows");
    }
    runtime::require_hopper<Feed>();
    if (x.rows <= 0 || y.columns <= 0 || x.columns <= 0) {
      steps_ = 0;
    } else {
      x_ = {x, "x"};
      y_ = {y.transposed(), "y"};
    }
  }

  [[nodiscard]] HOTGEMM_CONSTEXPR int steps() const { return steps_; }

 private:
  friend class Pipeline<T, kRows, kColumns, kDepth, kStages>;

  detail::Source<kRows> x_;
  detail::Source<kColumns> y_;
  int steps_;
};

// The way along K of output tile (i, j). There is no loading warp: while a step's wgmmas run, one thread refills the
// stage of the step before. While one warpgroup is between two steps, the other keeps the tensor cores busy.
template <class T, int kRows, int kColumns, int kDepth, int kStages>
class Pipeline {
  using Operands = Feed<T, kRows, kColumns, kDepth, kStages>;

 public:
  HOTGEMM_DEVICE Pipeline(const Feed<T, kRows, kColumns, kDepth, kStages>& feed, int i, int j)
      : feed_(feed), i_(i), j_(j) {
    ring_.initialize(1, detail::kWarps);
    ptx::fence_async_proxy();  // an mma of tiles in registers may have used these bytes
    ptx::sync_block();
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage) load_next();
  }

  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // A loop that was left early still has loads on their way.
  HOTGEMM_DEVICE ~Pipeline() {
#pragma unroll 1
    for (; multiplied_ < loaded_; ++multiplied_, ring_.advance()) ring_.wait_until_full();
  }

  // The next step's x @ y + sums. Beyond the last step, that is `sums`.
  template <class S, int kSumRows, int kSumColumns>
  [[nodiscard]] HOTGEMM_DEVICE Tile<S, kSumRows, kSumColumns> mma(Tile<S, kSumRows, kSumColumns> sums) {
    static_assert(std::is_same_v<S, float>, "mma adds up in fp32, so the sums must be a tile of float");
    static_assert(kSumRows == kRows && kSumColumns == kColumns, "mma needs sums with x's rows and y's columns");
    if (multiplied_ == feed_.steps()) return sums;
    ring_.wait_until_full();
    auto& registers = sums.arranged(false);
    detail::with_majors(feed_.x_.major(), feed_.y_.major(), [&](auto x_major, auto y_major) {
      detail::multiply_by_wgmma<T, kDepth, decltype(x_major)::value, decltype(y_major)::value>(
          registers, ring_.stage(), ring_.stage() + kYOffset, warp_, [&] { load_next(); });
    });
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(ring_.empty());
    ring_.advance();
    ++multiplied_;
    return sums;
  }

 private:
  static constexpr int kYOffset = kRows * kSlabRowBytes;

  HOTGEMM_DEVICE void load_next() {
    if (loaded_ == feed_.steps()) return;
    if (warp_ == 0) {
      if (ptx::elect_one()) {
        loading_.wait_until_empty();
        ptx::barrier_expect(loading_.full(), Operands::kStageBytes);
        feed_.x_.load(loading_.stage(), i_, loaded_, loading_.full());
        feed_.y_.load(loading_.stage() + kYOffset, j_, loaded_, loading_.full());
      }
      ptx::sync_warp();
      loading_.advance();
    }
    ++loaded_;
  }

  const Operands& feed_;
  const int i_, j_;
  const int warp_ = warp_index();
  Ring ring_{ptx::shared_base(), detail::stages_base(), kStages, Operands::kStageBytes};
  Ring loading_ = ring_;
  int loaded_ = 0, multiplied_ = 0;
};

}  // namespace hotgemm::tile
