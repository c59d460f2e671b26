// Tensor maps, with the limits that cuda.h documents for cuTensorMapEncodeTiled, and the copies that use them.
#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "memory.h"

namespace hotgemm::twin {
namespace {

constexpr uint64_t kMapSignature = 0x70616d20'6e697774;
constexpr size_t kTileAlignment = 128;

// What the twin keeps in a CUtensorMap's opaque bytes.
struct Map {
  uint64_t signature;
  driver::TensorLayout layout;
  uint32_t element_bytes, swizzle_span;

  [[nodiscard]] uint32_t row_bytes() const { return layout.box[0] * element_bytes; }
  [[nodiscard]] int box_bytes() const { return static_cast<int>(row_bytes() * layout.box[1] * layout.box[2]); }
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

uint32_t element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
      return 4;
    default:
      fail("tensor map: data type ", type, " is not modelled");
  }
}

Map decode(const CUtensorMap& opaque) {
  require_sm90("TMA");
  Map map{};
  std::memcpy(static_cast<void*>(&map), &opaque, sizeof(map));
  if (map.signature != kMapSignature) fail("uses a tensor map that was never encoded");
  return map;
}

// One box of a tensor.
class Box {
 public:
  Box(const CUtensorMap& map, int3 at) : Box(map, {at.x, at.y, at.z, 0}, 3) {}
  Box(const CUtensorMap& map, int4 at, unsigned rank = 4) : map_(decode(map)), at_(at) {
    if (rank != map_.layout.rank()) fail(rank, " coordinates for a tensor map of ", map_.layout.rank(), " dimensions");
    if (int64_t{at.x} * map_.element_bytes % kChunkBytes != 0) fail("a box at column ", at.x, " is not aligned to 16");
  }

  [[nodiscard]] int bytes() const { return map_.box_bytes(); }

  void check(Direction direction) const {
    for_each_chunk([&](uint32_t /*offset*/, const std::byte* global, size_t bytes) {
      if (bytes > 0) check_global(global, bytes, kChunkBytes, direction);
    });
  }

  void load(Place tile) const {
    for_each_chunk([&](uint32_t offset, const std::byte* global, size_t inside) {
      std::array<uint32_t, 4> words{};
      if (inside > 0) std::memcpy(words.data(), global, inside);
      if (map_.layout.type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) std::ranges::transform(words, words.begin(), to_tf32);
      std::memcpy(chunk(tile, offset).bytes(kChunkBytes, kChunkBytes), words.data(), kChunkBytes);
    });
  }

  // Reads the tile, and returns the bytes that a store would write.
  [[nodiscard]] std::vector<std::byte> read(Place tile, uint64_t fence) const {
    std::vector<std::byte> image(bytes());
    for_each_chunk([&](uint32_t offset, std::byte* /*global*/, size_t inside) {
      if (inside > 0) std::memcpy(&image[offset], chunk(tile, offset).async_chunk("a TMA store", fence), inside);
    });
    return image;
  }

  void write(const std::vector<std::byte>& image) const {
    for_each_chunk([&](uint32_t offset, std::byte* global, size_t inside) {
      if (inside > 0) std::memcpy(global, &image[offset], inside);
    });
  }

 private:
  static uint32_t to_tf32(uint32_t bits) {
    if (std::isnan(std::bit_cast<float>(bits))) return 0x7fffe000;
    return (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU;
  }

  [[nodiscard]] Place chunk(Place tile, uint32_t offset) const {
    return {tile.block, swizzled(tile.offset + offset, map_.swizzle_span)};
  }

  // Visits every 16 bytes: their offset in the unswizzled tile, their address, and how many lie inside the tensor.
  template <class Visit>
  void for_each_chunk(const Visit& visit) const {
    const driver::TensorLayout& layout = map_.layout;
    const auto width = static_cast<int64_t>(layout.sizes[0] * map_.element_bytes);
    const bool matrix_inside = at_.w >= 0 && std::cmp_less(at_.w, std::max<uint64_t>(layout.sizes[3], 1));
    uint32_t offset = 0;
    for (int64_t z = at_.z; z < at_.z + int64_t{layout.box[2]}; ++z) {
      for (int64_t y = at_.y; y < at_.y + int64_t{layout.box[1]}; ++y) {
        const bool row_inside =
            matrix_inside && y >= 0 && z >= 0 && std::cmp_less(y, layout.sizes[1]) && std::cmp_less(z, layout.sizes[2]);
        int64_t x = int64_t{at_.x} * map_.element_bytes;
        for (const uint32_t end = offset + map_.row_bytes(); offset < end; offset += kChunkBytes, x += kChunkBytes) {
          if (row_inside && x >= 0 && x < width) {
            auto* global = static_cast<std::byte*>(const_cast<void*>(layout.data)) + at_.w * layout.pitches[2] +
                           z * layout.pitches[1] + y * layout.pitches[0] + x;
            visit(offset, global, std::min<size_t>(width - x, kChunkBytes));
          } else {
            visit(offset, nullptr, 0);
          }
        }
      }
    }
  }

  Map map_;
  int4 at_;
};

void start_load(const Box& box, Place tile, Place barrier) {
  box.check(Direction::kRead);
  static_cast<void>(tile.bytes(box.bytes(), kTileAlignment));
  tile.check_async_overwrite(box.bytes());
  send(tile, box.bytes(), barrier, [=] { box.load(tile); });
}

}  // namespace

void tma_store_wait(int pending) {
  require_sm90("cp.async.bulk.wait_group");
  Thread& thread = this_thread();
  CommitGroups& groups = thread.store_groups;
  while (groups.finished < groups.due(pending)) {
    wait_for_work(thread.stores[groups.finished]);
    ++groups.finished;
  }
}

}  // namespace hotgemm::twin

namespace hotgemm::driver {

using namespace twin;

CUtensorMap tensor_map(const TensorLayout& layout) {
  const Device& device = current_device();
  const auto check = [](bool condition, const auto&... message) {
    if (!condition) throw Error(HOTGEMM_RUNTIME_ERROR, concat("twin: tensor map: ", message...));
  };
  check(device.capability >= 90, "sm_", device.capability, " has none");
  check(layout.swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, "swizzle ", layout.swizzle, " is not modelled");
  const Map map{kMapSignature, layout, element_bytes(layout.type), kChunkBytes << layout.swizzle};

  check(layout.data && reinterpret_cast<uintptr_t>(layout.data) % 16 == 0, "address ", layout.data,
        " is null or not aligned to 16");
  for (const uint64_t size : std::span(layout.sizes).first(layout.rank()))
    check(size >= 1 && size <= 1ULL << 32, "size ", size, " is out of range");
  for (const uint64_t pitch : layout.pitches) {
    check(pitch % 16 == 0 && pitch < 1ULL << 40, "pitch ", pitch, " is not a multiple of 16 below 2^40");
  }
  for (const uint32_t side : std::span(layout.box).first(layout.rank()))
    check(side >= 1 && side <= 256, "box side ", side, " is not from 1 to 256");
  check(layout.box[3] <= 1, "a box that spans the fourth dimension is not modelled");
  check(map.row_bytes() % 16 == 0, "a box row of ", map.row_bytes(), " bytes is not a multiple of 16");
  check(map.box_bytes() <= device.shared_bytes, "a box of ", map.box_bytes(), " bytes exceeds shared memory");
  // The driver accepts a narrower row too, but the ISA does not say where its bytes go.
  check(layout.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map.row_bytes() == map.swizzle_span, "a box row of ",
        map.row_bytes(), " bytes does not match the swizzle of ", map.swizzle_span);

  CUtensorMap opaque{};
  std::memcpy(&opaque, &map, sizeof(map));
  return opaque;
}

}  // namespace hotgemm::driver

namespace hotgemm::ptx {

using namespace twin;

void prefetch_tensor_map(const CUtensorMap& /*map*/) { require_sm90("prefetch.tensormap"); }

void tma_load(SharedAddress to, const CUtensorMap& map, int3 at, SharedAddress barrier, Eviction /*eviction*/) {
  start_load({map, at}, local(to), local(barrier));
}

void tma_load(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier, Eviction /*eviction*/) {
  start_load({map, at}, local(to), local(barrier));
}

void tma_multicast(SharedAddress to, const CUtensorMap& map, int4 at, SharedAddress barrier, Eviction /*eviction*/,
                   uint16_t ranks) {
  const Box box(map, at);
  require_hopper("a TMA multicast");
  if (ranks == 0) fail("a multicast to no block");
  for (uint32_t left = ranks; left != 0; left &= left - 1) {
    const int rank = std::countr_zero(left);
    start_load(box, remote(in_block(to, rank)), remote(in_block(barrier, rank)));
  }
}

void tma_store(const CUtensorMap& map, int3 at, SharedAddress from) {
  const Box box(map, at);
  const Place tile = local(from);
  if (std::min({at.x, at.y, at.z}) < 0) fail("a TMA store at a negative coordinate");
  static_cast<void>(tile.bytes(box.bytes(), kTileAlignment));
  box.check(Direction::kWrite);
  // TMA may read at any time until the wait, so the tile must be the same at both ends.
  this_thread().stores.emplace_back([=, image = box.read(tile, this_thread().proxy_fence)] {
    if (box.read(tile, UINT64_MAX) != image) {
      fail("the tile at shared offset ", tile.offset - kSharedStart, " of block ", tile.block.index,
           " changed while a TMA store was reading it");
    }
    box.write(image);
  });
  ++this_thread().store_groups.issued;
}

void tma_store_commit() {
  require_sm90("cp.async.bulk.commit_group");
  this_thread().store_groups.commit();
}

void fence_async_proxy() {
  require_sm90("fence.proxy.async");
  Thread& thread = this_thread();
  thread.proxy_fence = ++this_block().clock;
  for (const uint32_t chunk : std::exchange(thread.unfenced_reads, {})) --this_block().accesses[chunk].unfenced_reads;
}

}  // namespace hotgemm::ptx
