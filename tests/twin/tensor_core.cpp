// mma.sync and wgmma. Both come down to a warp's 16 rows times 8 columns, over 32 bytes of K.
#include "tensor_core.h"

#include <algorithm>
#include <tuple>

#include "memory.h"
#include "numbers.h"

namespace hotgemm::twin {
namespace {

constexpr int kRows = 16;
constexpr int kDepthBytes = 32;

constexpr int depth(Type type) { return kDepthBytes / element_bytes(type); }

// A slice of an operand, as [k][row], so that the products vectorize along the rows.
template <Type kType, int kSide>
using Slice = std::array<std::array<float, kSide>, depth(kType)>;

template <class Visit>
void dispatch(Type type, const Visit& visit) {
  switch (type) {
    case Type::kF16:
      return visit.template operator()<Type::kF16>();
    case Type::kBf16:
      return visit.template operator()<Type::kBf16>();
    case Type::kTf32:
      return visit.template operator()<Type::kTf32>();
    case Type::kE4m3:
      return visit.template operator()<Type::kE4m3>();
    case Type::kInt8:
      return visit.template operator()<Type::kInt8>();
  }
}

// Lane l holds four bytes of row l / 4 in each register. Registers step through groups of 8 rows, then halves of K.
template <Type kType, int kSide, class Registers>
Slice<kType, kSide> from_registers(const Registers& registers_of) {
  constexpr int kPerRegister = 4 / element_bytes(kType);
  constexpr int kGroups = kSide / 8;
  Slice<kType, kSide> slice;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    const void* registers = registers_of(lane);
    for (int r = 0; r < 2 * kGroups; ++r) {
      for (int i = 0; i < kPerRegister; ++i) {
        const int k = r / kGroups * depth(kType) / 2 + lane % 4 * kPerRegister + i;
        slice[k][r % kGroups * 8 + lane / 4] = element<kType>(registers, r * kPerRegister + i);
      }
    }
  }
  return slice;
}

// A matrix descriptor, and the ISA's canonical layouts.
class Descriptor {
 public:
  Descriptor(Block& block, uint64_t bits, bool mn_major, uint64_t fence)
      : block_(block),
        start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        span_(std::array{16, 128, 64, 32}[bits >> 62]),
        mn_major_(mn_major),
        fence_(fence) {}

  static bool is_modelled(uint64_t bits) { return (bits & ~0xc0003fff'3fff3fffULL) == 0; }

  template <Type kType, int kSide>
  [[nodiscard]] Slice<kType, kSide> slice(int first_row) const {
    constexpr int kPerChunk = kChunkBytes / element_bytes(kType);
    Slice<kType, kSide> slice;
    if (!mn_major_) {
      for (int row = 0; row < kSide; ++row) {
        for (int half = 0; half < 2; ++half) {
          const std::byte* data = k_major_chunk(first_row + row, half);
          for (int i = 0; i < kPerChunk; ++i) slice[half * kPerChunk + i][row] = element<kType>(data, i);
        }
      }
    } else if constexpr (kPerChunk == 8) {
      for (int k = 0; k < depth(kType); ++k) {
        for (int row = 0; row < kSide; row += 8) {
          const std::byte* data = mn_major_chunk((first_row + row) / 8, k);
          for (int i = 0; i < 8; ++i) slice[k][row + i] = element<kType>(data, i);
        }
      }
    }
    return slice;
  }

 private:
  static uint32_t field(uint64_t bits, int shift) { return (bits >> shift & 0x3fff) << 4; }
  [[nodiscard]] bool is_swizzled() const { return span_ > kChunkBytes; }

  [[nodiscard]] const std::byte* k_major_chunk(uint32_t row, uint32_t half) const {
    return chunk(row / 8 * stride_ + row % 8 * span_ + half * (is_swizzled() ? kChunkBytes : leading_));
  }

  [[nodiscard]] const std::byte* mn_major_chunk(uint32_t group, uint32_t k) const {
    if (!is_swizzled()) return chunk(group * stride_ + k / 8 * leading_ + k % 8 * span_);
    const uint32_t byte = group * kChunkBytes;
    return chunk(byte / span_ * leading_ + byte % span_ + k / 8 * stride_ + k % 8 * span_);
  }

  [[nodiscard]] const std::byte* chunk(uint32_t offset) const {
    return Place{block_, swizzled(start_ + offset, span_)}.async_chunk("a tensor core", fence_);
  }

  Block& block_;
  uint32_t start_, leading_, stride_, span_;
  bool mn_major_;
  uint64_t fence_;
};

// Adds a * b to one fragment of each lane's accumulators. Sums of 32 products of int8 are exact in a float.
template <Type kType, class Accumulators>
void multiply(const Slice<kType, kRows>& a, const Slice<kType, 8>& b, bool accumulate, const Accumulators& d_of) {
  using Column [[gnu::vector_size(kRows * sizeof(float))]] = float;
  std::array<std::array<float, kRows>, 8> sums;
  for (int column = 0; column < 8; ++column) {
    Column sum{};
    for (int k = 0; k < depth(kType); ++k) sum += std::bit_cast<Column>(a[k]) * b[k][column];
    std::memcpy(&sums[column], &sum, sizeof(sum));
  }
  using Sum = std::conditional_t<kType == Type::kInt8, int, float>;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    Sum* d = static_cast<Sum*>(d_of(lane));
    for (int i = 0; i < 4; ++i) {
      d[i] = (accumulate ? d[i] : 0) + static_cast<Sum>(sums[lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4]);
    }
  }
}

template <Type kType>
void execute(Block& block, const Wgmma& op) {
  constexpr int kWarps = kWarpgroupThreads / kWarpThreads;
  const WgmmaShape& shape = op.shape;
  for (int thread = 0; op.from_registers && thread < kWarpgroupThreads; ++thread) {
    if (std::memcmp(op.a[thread], &op.a_at_issue[thread], sizeof(uint4)) != 0) {
      fail("the A registers of a wgmma in block ", block.index, " changed before it was waited for");
    }
  }
  std::array<Slice<kType, kRows>, kWarps> a;
  for (int warp = 0; warp < kWarps; ++warp) {
    a[warp] = op.from_registers
                  ? from_registers<kType, kRows>([&](int lane) { return op.a[warp * kWarpThreads + lane]; })
                  : Descriptor(block, shape.a, shape.transpose_a, op.proxy_fence).slice<kType, kRows>(warp * kRows);
  }
  const Descriptor b_descriptor(block, shape.b, shape.transpose_b, op.proxy_fence);
  for (int fragment = 0; fragment < shape.columns / 8; ++fragment) {
    const Slice<kType, 8> b = b_descriptor.slice<kType, 8>(8 * fragment);
    for (int warp = 0; warp < kWarps; ++warp) {
      multiply<kType>(a[warp], b, shape.accumulate, [&](int lane) -> void* {
        return static_cast<uint4*>(op.d[warp * kWarpThreads + lane]) + fragment;
      });
    }
  }
}

auto fields(const WgmmaShape& s) {
  return std::tie(s.type, s.columns, s.a, s.b, s.transpose_a, s.transpose_b, s.accumulate);
}

Warpgroup& this_warpgroup() {
  require_hopper("wgmma");
  const size_t index = this_thread().index / kWarpgroupThreads;
  if (index >= this_block().warpgroups.size()) fail("wgmma needs a whole warpgroup");
  return this_block().warpgroups[index];
}

}  // namespace

void multiply_into_columns(Block& block, const WgmmaShape& shape, uint64_t proxy_fence, int rows, float* sums) {
  dispatch(shape.type, [&]<Type kType> {
    std::vector<Slice<kType, 8>> b(shape.columns / 8);
    for (int i = 0; auto& each : b) each = Descriptor(block, shape.b, false, proxy_fence).slice<kType, 8>(8 * i++);
    for (int first_row = 0; first_row < rows; first_row += kRows) {
      const Slice<kType, kRows> a = Descriptor(block, shape.a, false, proxy_fence).slice<kType, kRows>(first_row);
      for (int column = 0; column < shape.columns; ++column) {
        float* to = sums + column * rows + first_row;
        if (!shape.accumulate) std::fill_n(to, kRows, 0);
        for (int k = 0; k < depth(kType); ++k) {
          for (int row = 0; row < kRows; ++row) to[row] += a[k][row] * b[column / 8][k][column % 8];
        }
      }
    }
  });
}

void mma(Type type, void* d, uint4 a, uint2 b) {
  struct {
    void* d;
    uint4 a;
    uint2 b;
  } mine{d, a, b};
  converge("mma.sync", mine, [&](const auto& lanes) {
    dispatch(type, [&]<Type kType> {
      multiply<kType>(from_registers<kType, kRows>([&](int lane) { return &lanes(lane).a; }),
                      from_registers<kType, 8>([&](int lane) { return &lanes(lane).b; }), true,
                      [&](int lane) { return lanes(lane).d; });
    });
  });
}

// Only notes the operands. Nothing is read or written until a warp waits for it.
void wgmma(const WgmmaShape& shape, void* d, const uint4* a) {
  Thread& thread = this_thread();
  Warpgroup& group = this_warpgroup();
  if (!thread.wgmma_fenced) fail("the first wgmma has no wgmma_fence before it");

  const size_t position = thread.wgmma_groups.issued++ - group.finished;
  if (position == group.in_flight.size()) {
    if (shape.columns > 256 || (shape.type == Type::kInt8 && shape.columns > 32 && shape.columns % 16 != 0)) {
      fail("there is no wgmma of ", shape.columns, " columns for this type");
    }
    if (!Descriptor::is_modelled(shape.a | shape.b)) fail("a wgmma descriptor has a base offset or reserved bits set");
    group.in_flight.push_back({.shape = shape, .from_registers = a != nullptr});
  }
  Wgmma& op = group.in_flight[position];
  if (fields(op.shape) != fields(shape) || op.from_registers != (a != nullptr)) {
    fail("the threads of a warpgroup disagree on a wgmma");
  }
  const int index = thread.index % kWarpgroupThreads;
  op.proxy_fence = std::min(op.proxy_fence, thread.proxy_fence);
  op.d[index] = d;
  op.a[index] = a;
  if (a) op.a_at_issue[index] = *a;
  if (++op.threads == kWarpgroupThreads) group.sleepers.wake_all();
}

// A wgmma finishes for all four warps together, but the wait is no barrier among them.
void wgmma_wait(int pending) {
  Block& block = this_block();
  Warpgroup& group = this_warpgroup();
  CommitGroups& groups = this_thread().wgmma_groups;
  const size_t due = groups.due(pending);
  converge("wgmma.wait_group", [&] {
    group.sleepers.wait_until(
        [&] { return due <= group.finished || group.in_flight[due - 1 - group.finished].threads == kWarpgroupThreads; },
        [] { return std::string("the rest of the warpgroup to issue a wgmma"); });
    if (due <= group.finished) return;
    wait_for_work([&] {
      for (; group.finished < due; ++group.finished, group.in_flight.pop_front()) {
        const Wgmma& op = group.in_flight.front();
        dispatch(op.shape.type, [&]<Type kType> { execute<kType>(block, op); });
      }
    });
  });
  groups.finished = std::max(groups.finished, due);
}

}  // namespace hotgemm::twin

namespace hotgemm::ptx {

// An unsigned byte is its low seven bits, plus twice 64 if its top bit is set.
void mma_unsigned_a(int (&d)[4], uint4 a, uint2 b) {
  const auto each = [&](auto f) { return uint4{f(a.x), f(a.y), f(a.z), f(a.w)}; };
  const uint4 top = each([](uint32_t bytes) { return bytes >> 1 & 0x40404040; });
  for (const uint4& part : {each([](uint32_t bytes) { return bytes & 0x7F7F7F7F; }), top, top}) mma<int8_t>(d, part, b);
}

bool has_wgmma() { return twin::this_cluster().launch.device.capability == 90; }

void wgmma_fence() {
  twin::require_hopper("wgmma.fence");
  twin::this_thread().wgmma_fenced = true;
}

void wgmma_commit() {
  twin::require_hopper("wgmma.commit_group");
  twin::this_thread().wgmma_groups.commit();
}

}  // namespace hotgemm::ptx
