// Operands as the C API takes them, with guard bytes before, after and between their elements.
#pragma once

#include <hotgemm/hotgemm.h>

#include <memory>

#include "backend.h"

namespace hotgemm::test {

int size_of(hotgemm_dtype dtype);

float e4m3_value(int bits);
int e4m3_bits(float value);  // which must be an E4M3 number

double rounded(double value, hotgemm_dtype dtype);

// Bytes on the device between two guards. All start as ones, which is a NaN in every floating type.
class Buffer {
 public:
  explicit Buffer(size_t bytes);

  [[nodiscard]] std::byte* device() const { return memory_.get() + kGuardBytes; }
  [[nodiscard]] std::byte* host() { return image_.data() + kGuardBytes; }
  [[nodiscard]] size_t size() const { return image_.size() - 2 * kGuardBytes; }

  // Kernels may touch the bytes from `first` on.
  void upload(Access access, size_t first = 0) const;
  // What the device now holds between the guards. Nothing, if a guard was written.
  [[nodiscard]] std::optional<std::vector<std::byte>> download() const;
  [[nodiscard]] bool is_unchanged() const { return backend::download(memory_.get(), image_.size()) == image_; }

 private:
  static constexpr size_t kGuardBytes = 1024;

  std::vector<std::byte> image_;
  std::unique_ptr<std::byte, decltype(&backend::release)> memory_;
};

struct Shape {
  int64_t batch, rows, columns;

  [[nodiscard]] int64_t size() const { return batch * rows * columns; }
};

// The default starts every row at a multiple of 16 bytes. Distances count elements.
struct Layout {
  bool transposed = false;
  int offset = 0;           // of the first element from an aligned address
  int step = 1;             // between neighbours in a row, or in a column if transposed
  int pitch_unit = 8;       // rows are padded to a multiple of this
  int gap = 0;              // further units of padding, after each row and each matrix
  bool one_matrix = false;  // the batch stride is 0
  bool one_row = false;     // the row stride is 0
};

// The strides of a layout, and a pointer that has its alignment but points at nothing.
hotgemm_matrix outline(Shape shape, hotgemm_dtype dtype, const Layout& layout);

class Matrix {
 public:
  // Where the layout repeats an element, the last of its values stands.
  Matrix(Shape shape, hotgemm_dtype dtype, const Layout& layout, const std::vector<float>& values);

  [[nodiscard]] const hotgemm_matrix& view() const { return view_; }
  // In row-major order.
  [[nodiscard]] const std::vector<float>& values() const { return values_; }

  // Puts the values on the device afresh.
  void upload(Access access) const { buffer_.upload(access, first_byte_); }
  // What the device now holds. Nothing, if any byte outside the elements was written.
  [[nodiscard]] std::optional<std::vector<float>> download() const;
  [[nodiscard]] bool is_unchanged() const { return buffer_.is_unchanged(); }

 private:
  template <class Visit>
  void for_each_element(const Visit& visit) const;

  Shape shape_;
  hotgemm_dtype dtype_;
  hotgemm_matrix view_;
  size_t first_byte_;
  Buffer buffer_;
  std::vector<float> values_;
};

}  // namespace hotgemm::test
