// A matrix for the tile tests: values on the host, and a copy with NaN (or 99) around and between its lines on the
// backend.
#pragma once

#include <gtest/gtest.h>
#include <hotgemm/tile/tensor.h>

#include <cstring>
#include <random>
#include <vector>

#include "backend.h"

namespace hotgemm::test {

// Padded lines are aligned to 16 bytes, with a gap after each. Odd ones are aligned to nothing.
enum class Lines : uint8_t { kPaddedRows, kPaddedColumns, kOddRows };

inline unsigned matrices_made = 0;

template <class T>
class HostMatrix {
 public:
  // Integers from -2 to 2, whose sums are exact, or with `fractions` any values between those.
  HostMatrix(int rows, int columns, Lines lines, Access access, bool fractions = false)
      : shape_{nullptr, rows, columns}, first_(lines == Lines::kOddRows ? kMargin + 1 : kMargin) {
    const bool by_columns = lines == Lines::kPaddedColumns;
    const int pitch = round_up(by_columns ? rows : columns, 16) + (lines == Lines::kOddRows ? 1 : 16);
    shape_.row_stride = by_columns ? 1 : pitch;
    shape_.column_stride = by_columns ? pitch : 1;
    host_.resize(2 * kMargin + pitch * (by_columns ? columns : rows), static_cast<T>(std::is_integral_v<T> ? 99 : NAN));

    std::mt19937 random(++matrices_made);
    std::uniform_real_distribution<float> values(-2.4F, 2.4F);
    for_each(
        [&](int i, int j) { at(i, j) = static_cast<T>(fractions ? values(random) : std::round(values(random)) + 0); });
    upload(access);
  }

  // One row of these values, as an input.
  explicit HostMatrix(const std::vector<T>& values)
      : shape_{nullptr, 1, static_cast<int>(values.size())}, first_(0), host_(values) {
    upload(Access::kInput);
  }

  HostMatrix(const HostMatrix&) = delete;
  HostMatrix& operator=(const HostMatrix&) = delete;
  ~HostMatrix() { backend::release(device_); }

  [[nodiscard]] tile::Tensor<T> tensor() const {
    tile::Tensor<T> tensor = shape_;
    tensor.data = reinterpret_cast<T*>(device_) + first_;
    return tensor;
  }

  float operator()(int i, int j) const { return static_cast<float>(host_[index(i, j)]); }

  // The backend must hold expected(i, j), rounded once, and the same filler as before everywhere else.
  template <class Expected>
  void expect(Expected expected) {
    ASSERT_EQ(backend::finish(), std::nullopt);
    for_each([&](int i, int j) { at(i, j) = static_cast<T>(static_cast<float>(expected(i, j))); });
    const std::vector<std::byte> found = backend::download(device_, bytes());
    for (size_t i = 0; i < host_.size(); ++i) {
      T value;
      std::memcpy(static_cast<void*>(&value), &found[i * sizeof(T)], sizeof(T));
      const auto got = static_cast<float>(value);
      const auto wanted = static_cast<float>(host_[i]);
      ASSERT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted)))
          << got << " in place of " << wanted << " at offset " << static_cast<int>(i) - first_;
    }
  }

 private:
  static constexpr int kMargin = 64;

  [[nodiscard]] size_t bytes() const { return host_.size() * sizeof(T); }
  [[nodiscard]] size_t index(int i, int j) const { return first_ + i * shape_.row_stride + j * shape_.column_stride; }
  T& at(int i, int j) { return host_[index(i, j)]; }

  void upload(Access access) {
    device_ = backend::allocate(bytes());
    backend::upload(device_, std::as_bytes(std::span(host_)));
    backend::declare(device_, bytes(), access);
  }

  template <class F>
  void for_each(F f) {
    for (int i = 0; i < shape_.rows; ++i) {
      for (int j = 0; j < shape_.columns; ++j) f(i, j);
    }
  }

  tile::Tensor<T> shape_;
  int first_;
  std::vector<T> host_;
  std::byte* device_ = nullptr;
};

}  // namespace hotgemm::test
