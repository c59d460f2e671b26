// The one list of compiled product kernels.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>

#include "formats/format.h"

namespace hotgemm {

enum class Family : uint8_t { kDirect, kSwapped, kWide, kUpright, kPortable };

struct KernelInfo {
  Family family;
  Format format;
  int rows;  // 0 for swapped, where the launch decides
  int tokens;
  int depth;  // direct only

  [[nodiscard]] constexpr bool persistent() const { return family == Family::kWide || family == Family::kUpright; }
  [[nodiscard]] constexpr bool has_ring() const { return family == Family::kSwapped || persistent(); }
};

namespace detail {

template <class Add>
constexpr void list_kernels(Add add) {
  const auto direct = [&](Format format, int rows, int tokens) {
    for (const int depth : {1, 2}) add({Family::kDirect, format, rows, tokens, depth});
  };
  const auto swapped = [&](Format format, std::initializer_list<int> widths) {
    for (const int tokens : widths) add({Family::kSwapped, format, 0, tokens, 0});
  };
  const auto wide = [&](Format format, int rows, std::initializer_list<int> widths) {
    for (const int tokens : widths) add({Family::kWide, format, rows, tokens, 0});
  };
  const auto upright = [&](Format format, int rows, int tokens) { add({Family::kUpright, format, rows, tokens, 0}); };
  const auto portable = [&](Format format) {
    add({Family::kPortable, format, 128, 128, 0});
    add({Family::kPortable, format, 32, 16, 0});
  };

  for (const Format format : {Format::kF16, Format::kBf16}) {
    direct(format, 16, 8);
    direct(format, 16, 16);
    direct(format, 32, 8);
    swapped(format, {8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 144, 160, 176, 192, 224, 256});
    wide(format, 128, {104, 128, 136, 144, 152, 160, 168, 176, 184, 192, 200, 208, 216, 232, 248, 256});
    wide(format, 256, {112, 128, 144, 160});
    for (const int rows : {64, 72, 80, 88, 96, 112, 128, 144, 160, 176, 192, 224, 256}) upright(format, rows, 128);
    portable(format);
  }

  swapped(Format::kTf32, {8, 32, 64, 128});
  wide(Format::kTf32, 128, {128, 256});
  portable(Format::kTf32);

  swapped(Format::kF32, {8, 32, 64});
  wide(Format::kF32, 128, {128});
  add({Family::kPortable, Format::kF32, 64, 64, 0});

  for (const Format format :
       {Format::kInt4F16, Format::kInt4Bf16, Format::kTernary, Format::kInt8, Format::kFp8, Format::kFp8Block}) {
    swapped(format, {8, 16, 24, 32, 48, 64, 96, 128});
    wide(format, 128, {128});
    if (format != Format::kFp8Block) {  // whose prefill is upright, unless the epilogue is general
      wide(format, 128, {format == Format::kInt8 ? 256 : (is_promoted(format) ? 160 : 192)});
      wide(format, 256, {96});
    }
    wide(format, 256, {128});
    portable(format);
  }
  for (const int tokens : {128, 256}) upright(Format::kFp8Block, 128, tokens);
}

constexpr size_t count_kernels() {
  size_t count = 0;
  list_kernels([&](const KernelInfo&) { ++count; });
  return count;
}

constexpr auto make_catalog() {
  std::array<KernelInfo, count_kernels()> catalog{};
  size_t next = 0;
  list_kernels([&](const KernelInfo& kernel) { catalog[next++] = kernel; });
  return catalog;
}

}  // namespace detail

// Within a family, format and row count, widths ascend.
inline constexpr auto kCatalog = detail::make_catalog();

std::string_view name_of(Family family);
std::string_view name_of(Format format);

// Such as "wide_bf16_128x256".
std::string name_of(const KernelInfo& kernel);

}  // namespace hotgemm
