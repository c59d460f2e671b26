// The one list of kernel families, and of the compiled product kernels.
#pragma once

#include <array>
#include <initializer_list>
#include <string>

#include "formats/all.h"
#include "kernels/sm90/gemv.h"

namespace hotgemm {

enum class Family : uint8_t { kDirect, kNarrow, kSwapped, kWide, kUpright, kPortable, kTcgen05, kGemv };

// Each is defined in src/families/.
class FamilyHost;
const FamilyHost& direct_host();
const FamilyHost& narrow_host();
const FamilyHost& swapped_host();
const FamilyHost& wide_host();
const FamilyHost& upright_host();
const FamilyHost& portable_host();
const FamilyHost& tcgen05_host();
const FamilyHost& gemv_host();

inline const FamilyHost& host_of(Family family) {
  static const std::array hosts{&direct_host(),  &narrow_host(),   &swapped_host(), &wide_host(),
                                &upright_host(), &portable_host(), &tcgen05_host(), &gemv_host()};
  return *hosts.at(static_cast<size_t>(family));
}

struct KernelInfo {
  Family family{};
  const Format* format = kFormats.data();
  int rows = 0;  // 0 where the launch decides
  int tokens = 0;
  int depth = 0;  // direct only
  bool grouped = false;

  // The gemv kernel shares the narrow one's ring.
  [[nodiscard]] constexpr bool narrow() const { return family == Family::kNarrow || family == Family::kGemv; }
  [[nodiscard]] constexpr Geometry step() const { return narrow() ? narrow_step(*format) : format->step(); }
  [[nodiscard]] constexpr bool persistent() const { return family == Family::kWide || family == Family::kUpright; }
  [[nodiscard]] const FamilyHost& host() const { return host_of(family); }
};

namespace detail {

// Two steps of it must fit in shared memory.
constexpr int widest_portable_tile(const Format& format) {
  return format.is_dequantized() && format.weight.bits == 8 ? 96 : 128;
}

// A format's kernels follow from its description, so a new format needs no entry here.
template <class Add>
constexpr void list_kernels(const Format& format, Add add) {
  const auto list = [&](Family family, int rows, std::initializer_list<int> widths) {
    for (const int tokens : widths) add(KernelInfo{family, &format, rows, tokens});
  };
  if (format.is_16_bit()) {
    for (const auto& [rows, tokens] : {std::pair{16, 8}, {16, 16}, {32, 8}}) {
      for (const int depth : {1, 2}) add(KernelInfo{Family::kDirect, &format, rows, tokens, depth});
    }
    list(Family::kSwapped, 0, {8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128});
    list(Family::kSwapped, 0, {144, 160, 176, 192, 224, 256});
    list(Family::kWide, 128, {104, 128, 136, 144, 152, 160, 168, 176, 184, 192, 200, 208, 216, 232, 248, 256});
    list(Family::kWide, 256, {112, 128, 144, 160});
    for (const int rows : {64, 72, 80, 88, 96, 112, 128, 144, 160, 176, 192, 224, 256})
      list(Family::kUpright, rows, {128});
    list(Family::kTcgen05, 0, {16, 32, 48, 64, 96, 128, 160, 192, 224, 256});
    list(Family::kPortable, 256, {128});
  } else if (format.is_quantized()) {
    if (has_gemv(format)) list(Family::kGemv, 0, {8});
    list(format.is_dequantized() ? Family::kNarrow : Family::kSwapped, 0, {8, 16, 24});
    list(Family::kSwapped, 0, {32, 48, 64, 96, 128});
    list(Family::kWide, 128, {128});
    if (format.has_blocks()) {  // their prefill is upright, unless it needs the generic epilogue
      list(Family::kUpright, 128, {128, 256});
    } else {
      list(Family::kWide, 128, {format.is_promoted() ? 160 : (format.is_dequantized() ? 192 : 256)});
      list(Family::kWide, 256, {96});
    }
    list(Family::kWide, 256, {128});
  } else if (format.x == XType::kTf32) {
    list(Family::kSwapped, 0, {8, 32, 64, 128});
    list(Family::kWide, 128, {128, 256});
  } else {
    list(Family::kSwapped, 0, {8, 32, 64});
    list(Family::kWide, 128, {128});
    return list(Family::kPortable, 64, {64});
  }
  if (format.is_dequantized()) list(Family::kPortable, 128, {32});
  if (format.x != XType::kTf32) list(Family::kPortable, 128, {64});
  list(Family::kPortable, 128, {widest_portable_tile(format)});
  list(Family::kPortable, 32, {16});
}

// Each expert has only some of the tokens, and how many is not known, so a few widths serve.
template <class Add>
constexpr void list_grouped_kernels(const Format& format, Add add) {
  if (!format.is_16_bit() && !format.is_quantized()) return;
  const auto list = [&](Family family, int rows, std::initializer_list<int> widths) {
    for (const int tokens : widths) add(KernelInfo{family, &format, rows, tokens, 0, true});
  };
  if (has_gemv(format)) list(Family::kGemv, 0, {8});
  list(format.is_dequantized() ? Family::kNarrow : Family::kSwapped, 0, {8, 16});
  list(Family::kSwapped, 0, {32, 64});
  list(Family::kWide, 256, {format.quantizes_x() ? 96 : 128});
  if (!format.is_quantized()) list(Family::kWide, 256, {160});
  if (format.has_blocks()) list(Family::kUpright, 256, {128});
  list(Family::kPortable, 128, {widest_portable_tile(format)});
  list(Family::kPortable, 32, {16});
}

template <class Add>
constexpr size_t list_all_kernels(Add add) {
  size_t count = 0;
  const auto number = [&](const KernelInfo& kernel) { add(count++, kernel); };
  for (const Format& format : kFormats) list_kernels(format, number);
  for (const Format& format : kFormats) list_grouped_kernels(format, number);
  return count;
}

constexpr size_t kKernels = list_all_kernels([](size_t, const KernelInfo&) {});

constexpr auto make_catalog() {
  std::array<KernelInfo, kKernels> catalog{};
  list_all_kernels([&](size_t index, const KernelInfo& kernel) { catalog[index] = kernel; });
  return catalog;
}

}  // namespace detail

// Within a format, family and row count, widths ascend.
inline constexpr auto kCatalog = detail::make_catalog();

// Such as "wide_bf16_128x256" or "grouped_swapped_fp8_16".
std::string name_of(const KernelInfo& kernel);

}  // namespace hotgemm
