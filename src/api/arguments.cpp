#include "api/arguments.h"

#include <algorithm>

#include "formats/all.h"
#include "formats/packed_layout.h"
#include "kernels/params.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

constexpr std::array kDtypeNames{
    "no hotgemm_dtype", "float16", "bfloat16", "float32", "int32", "int64", "int8", "E4M3"};

const char* name_of(int dtype) { return kDtypeNames.at(dtype > 0 && dtype <= HOTGEMM_E4M3 ? dtype : 0); }

std::string names_of(Dtypes dtypes) {
  std::string names;
  for (int dtype = HOTGEMM_F16; dtype <= HOTGEMM_E4M3; ++dtype) {
    if (dtypes.has(dtype)) names += concat(names.empty() ? "" : " or ", name_of(dtype));
  }
  return names;
}

bool same_elements(const Matrix& a, const Matrix& b, const std::array<int64_t, 3>& sizes) {
  return a.data == b.data && a.dtype == b.dtype && (sizes[0] == 1 || a.batch_stride == b.batch_stride) &&
         (sizes[1] == 1 || a.row_stride == b.row_stride) && (sizes[2] == 1 || a.column_stride == b.column_stride);
}

void check_output(const Argument& output, Arguments arguments) {
  const Footprint written = output.footprint();
  const Matrix& out = output.matrix;
  require(!written.overlaps_itself(), output.name, "'s elements overlap each other: its strides are (",
          out.batch_stride, ", ", out.row_stride, ", ", out.column_stride, ")");
  for (const Argument& other : arguments) {
    if (&other == &output || (other.use == Use::kResidual && same_elements(other.matrix, out, other.sizes))) continue;
    require(!other.footprint().overlaps(written), output.name, " must not overlap ", other.name);
  }
}

}  // namespace

Footprint Argument::footprint() const {
  if (is_absent()) return {};
  return is_packed() ? Footprint::of_bytes(matrix.data, packed_bytes) : Footprint::of(matrix, sizes);
}

Argument weight_argument(const char* name, const hotgemm_matrix& weight, const hotgemm_quantization& quantization,
                         const std::array<int64_t, 3>& sizes, int dtype, bool stacked) {
  Argument argument{name, weight, sizes, {dtype}};
  if (quantization.format == HOTGEMM_DENSE) return argument;
  const PackedLayout layout = packed_layout(*find_format(quantization.format), sizes[1], sizes[2], quantization);
  argument.packed_bytes = layout.bytes_of_all(stacked ? sizes[0] : 0);
  return argument;
}

void check_strides(const char* name, const hotgemm_matrix& matrix, const std::array<int64_t, 3>& sizes) {
  require(std::min({matrix.batch_stride, matrix.row_stride, matrix.column_stride}) >= 0, name,
          " must have no negative stride, but has (", matrix.batch_stride, ", ", matrix.row_stride, ", ",
          matrix.column_stride, ")");
  const auto reach = [&](int i, int64_t stride) {
    return static_cast<double>(sizes.at(i) - 1) * static_cast<double>(stride);
  };
  require(reach(0, matrix.batch_stride) + reach(1, matrix.row_stride) + reach(2, matrix.column_stride) < 1e17, name,
          "'s strides reach beyond any memory");
}

void check_layouts(Arguments arguments) {
  for (const Argument& argument : arguments) {
    if (argument.is_absent() || argument.is_packed()) continue;
    if (const int dtype = argument.matrix.dtype; !argument.dtypes.has(dtype)) {
      require(false, argument.name, " must have the dtype ", names_of(argument.dtypes), ", but has ", name_of(dtype));
    }
    check_strides(argument.name, argument.matrix, argument.sizes);
  }
}

void check_memory(Arguments arguments, const void* scratch, size_t scratch_bytes, int64_t needed) {
  if (needed > 0) {
    require(scratch != nullptr && scratch_bytes >= static_cast<size_t>(needed), "scratch must have ", needed,
            " bytes, but has ", scratch != nullptr ? scratch_bytes : 0);
    require(reinterpret_cast<uintptr_t>(scratch) % 16 == 0, "scratch must be aligned to 16 bytes");
  }
  const Footprint spare = Footprint::of_bytes(scratch, needed);
  for (const Argument& argument : arguments) {
    const Footprint used = argument.footprint();
    if (used.empty()) continue;
    const int alignment = argument.is_packed() ? 16 : bytes_of_any(argument.matrix.dtype);
    require(argument.matrix.data != nullptr, argument.name, ".data is null");
    require(reinterpret_cast<uintptr_t>(argument.matrix.data) % alignment == 0, argument.name,
            ".data must be aligned to ", alignment, " bytes");
    require(!used.overlaps(spare), "scratch must not overlap ", argument.name);
  }
  for (const Argument& argument : arguments) {
    if (argument.use == Use::kWritten) check_output(argument, arguments);
  }
}

}  // namespace hotgemm
