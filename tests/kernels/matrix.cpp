#include "matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace hotgemm::test {
namespace {

constexpr std::byte kGuard{0xff};

bool is_all_guard(std::span<const std::byte> bytes) {
  return bytes.empty() || (bytes[0] == kGuard && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// The compiler's _Float16 and a shift, not CUDA's conversions, which the twin uses.
void encode(float value, hotgemm_dtype dtype, std::byte* to) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == HOTGEMM_F16) bits = std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  if (dtype == HOTGEMM_BF16) bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (dtype == HOTGEMM_I8) bits = static_cast<int>(value);
  if (dtype == HOTGEMM_E4M3) bits = e4m3_bits(value);
  std::memcpy(to, &bits, size_of(dtype));
}

float decode(const std::byte* from, hotgemm_dtype dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype == HOTGEMM_I8) return static_cast<int8_t>(bits);
  if (dtype == HOTGEMM_E4M3) return e4m3_value(static_cast<int>(bits));
  if (dtype == HOTGEMM_F16) return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(dtype == HOTGEMM_BF16 ? bits << 16 : bits);
}

size_t elements_spanned(Shape shape, const hotgemm_matrix& view) {
  if (shape.size() == 0) return 0;
  return (shape.batch - 1) * view.batch_stride + (shape.rows - 1) * view.row_stride +
         (shape.columns - 1) * view.column_stride + 1;
}

}  // namespace

int size_of(hotgemm_dtype dtype) { return dtype >= HOTGEMM_I8 ? 1 : (dtype == HOTGEMM_F32 ? 4 : 2); }

float e4m3_value(int bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits % 8 + (exponent != 0 ? 8 : 0);
  return std::ldexp(static_cast<float>(bits < 128 ? mantissa : -mantissa), std::max(exponent, 1) - 10);
}

int e4m3_bits(float value) {
  const auto bits = std::bit_cast<uint32_t>(std::ldexp(value, -120));
  return static_cast<int>((bits >> 24 & 0x80) | (bits >> 20 & 0x7F));
}

double rounded(double value, hotgemm_dtype dtype) {
  std::array<std::byte, 4> bytes{};
  encode(static_cast<float>(value), dtype, bytes.data());
  return decode(bytes.data(), dtype);
}

hotgemm_matrix outline(Shape shape, hotgemm_dtype dtype, const Layout& layout) {
  const int64_t inner = layout.transposed ? shape.rows : shape.columns;
  const int64_t outer = layout.transposed ? shape.columns : shape.rows;
  const int64_t unit = layout.pitch_unit;
  const int64_t pitch = ((inner * layout.step + unit - 1) / unit + layout.gap) * unit;
  auto* data = reinterpret_cast<void*>(uintptr_t{256} + layout.offset * size_of(dtype));  // NOLINT(*-int-to-ptr)
  hotgemm_matrix view{data, dtype, outer * pitch + layout.gap * unit, pitch, layout.step};
  if (layout.transposed) std::swap(view.row_stride, view.column_stride);
  if (layout.one_matrix) view.batch_stride = 0;
  if (layout.one_row) view.row_stride = 0;
  return view;
}

Buffer::Buffer(size_t bytes)
    : image_(bytes + 2 * kGuardBytes, kGuard), memory_(backend::allocate(image_.size()), backend::release) {}

void Buffer::upload(Access access, size_t first) const {
  backend::upload(memory_.get(), image_);
  backend::declare(device() + first, size() - first, access);
}

std::optional<std::vector<std::byte>> Buffer::download() const {
  const std::vector<std::byte> copy = backend::download(memory_.get(), image_.size());
  const std::span all(copy);
  if (!is_all_guard(all.first(kGuardBytes)) || !is_all_guard(all.last(kGuardBytes))) return std::nullopt;
  return std::vector(copy.begin() + kGuardBytes, copy.end() - kGuardBytes);
}

// Visits each element's row-major index and its byte in the buffer.
template <class Visit>
void Matrix::for_each_element(const Visit& visit) const {
  size_t index = 0;
  for (int64_t b = 0; b < shape_.batch; ++b) {
    for (int64_t i = 0; i < shape_.rows; ++i) {
      for (int64_t j = 0; j < shape_.columns; ++j) {
        const int64_t element = b * view_.batch_stride + i * view_.row_stride + j * view_.column_stride;
        visit(index++, first_byte_ + element * size_of(dtype_));
      }
    }
  }
}

Matrix::Matrix(Shape shape, hotgemm_dtype dtype, const Layout& layout, const std::vector<float>& values)
    : shape_(shape),
      dtype_(dtype),
      view_(outline(shape, dtype, layout)),
      first_byte_(size_t{1} * layout.offset * size_of(dtype)),
      buffer_(first_byte_ + elements_spanned(shape, view_) * size_of(dtype)),
      values_(shape.size()) {
  view_.data = buffer_.device() + first_byte_;
  for_each_element([&](size_t index, size_t byte) { encode(values[index], dtype, buffer_.host() + byte); });
  for_each_element([&](size_t index, size_t byte) { values_[index] = decode(buffer_.host() + byte, dtype); });
}

std::optional<std::vector<float>> Matrix::download() const {
  std::optional<std::vector<std::byte>> bytes = buffer_.download();
  if (!bytes) return std::nullopt;
  std::vector<float> values(values_.size());
  for_each_element([&](size_t index, size_t byte) { values[index] = decode(&(*bytes)[byte], dtype_); });
  for_each_element([&](size_t /*index*/, size_t byte) { std::fill_n(&(*bytes)[byte], size_of(dtype_), kGuard); });
  if (!is_all_guard(*bytes)) return std::nullopt;
  return values;
}

}  // namespace hotgemm::test
