// A slab: rows of an operand in shared memory, each one swizzle wide, as TMA writes them and tensor cores read them.
#pragma once

#include <hotgemm/tile/numbers.h>

#include <hotgemm/ptx.cuh>

namespace hotgemm {

constexpr int kSlabRowBytes = 128;
constexpr int kMmaBytes = 32;  // of K, in one mma or wgmma of any type
constexpr int kMmasPerSlab = kSlabRowBytes / kMmaBytes;

HOTGEMM_DEVICE int lane_index() { return ptx::thread_index() % kWarpThreads; }
HOTGEMM_DEVICE int warp_index() { return ptx::warp_uniform(ptx::thread_index() / kWarpThreads); }

// Keeps a value in a register. The compiler would rather derive it again and again, in a main loop's critical path.
template <class T>
HOTGEMM_DEVICE T kept(T value) {
  auto bits = static_cast<int>(value);
  ptx::pin(bits);
  return static_cast<T>(bits);
}

template <class T>
HOTGEMM_DEVICE T* kept(T* pointer) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  const uint64_t high = kept(static_cast<uint32_t>(address >> 32));
  const uint64_t low = kept(static_cast<uint32_t>(address));
  return reinterpret_cast<T*>(high << 32 | low);  // NOLINT(performance-no-int-to-ptr)
}

template <int kRowBytes = kSlabRowBytes>
struct Slab {
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128, "TMA swizzles 32, 64 or 128 bytes");

  SharedAddress base;  // aligned to eight rows

  // The swizzle spreads the same 16 bytes of eight rows over all banks.
  [[nodiscard]] HOTGEMM_DEVICE SharedAddress at(int row, int byte) const {
    return base + row * kRowBytes + (byte ^ ((row * kRowBytes >> 3) & (kRowBytes - 16)));
  }

  // A warp's 16 rows by 32 bytes. As mma's A it is one operand; as its B, {x, z} and {y, w} are two.
  [[nodiscard]] HOTGEMM_DEVICE uint4 fragment(int row, int byte) const {
    return ptx::load_matrices<false>(fragment_address(row, byte));
  }
  // The same as two of mma's B operands, {x, y} and {z, w}, which then need no moves between registers.
  [[nodiscard]] HOTGEMM_DEVICE uint4 two_columns(int row, int byte) const {
    return ptx::load_matrices<false>(
        at(row + lane_index() / 16 * 8 + lane_index() % 8, byte + lane_index() / 8 % 2 * 16));
  }

  [[nodiscard]] HOTGEMM_DEVICE SharedAddress fragment_address(int row, int byte) const {
    return at(row + lane_index() % 16, byte + lane_index() / 16 * 16);
  }
};

// Which index is contiguous in memory. An MN-major slab is a run of blocks, each 64 of K by 64 rows of the operand.
enum class Major : uint8_t { kK, kMn };

// How wgmma finds a slab of 128-byte rows.
template <Major kMajor = Major::kK>
class Descriptor {
 public:
  explicit HOTGEMM_DEVICE Descriptor(SharedAddress slab) : low_((slab & 0x3FFFF) >> 4 | kBlockBytes >> 4 << 16) {}

  // The operand of the slab's i-th wgmma.
  HOTGEMM_DEVICE uint64_t operator[](int i) const { return kHigh | (low_ + i * (kAdvanceBytes >> 4)); }

 private:
  static constexpr uint32_t kAdvanceBytes = kMajor == Major::kK ? kMmaBytes : 16 * kSlabRowBytes;
  static constexpr uint32_t kBlockBytes = kMajor == Major::kK ? 16 : 64 * kSlabRowBytes;
  static constexpr uint64_t kHigh = uint64_t{8 * kSlabRowBytes >> 4} << 32 | uint64_t{1} << 62;  // 128-byte swizzle

  uint32_t low_;
};

}  // namespace hotgemm
