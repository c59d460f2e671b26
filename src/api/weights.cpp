// The C API's functions that make and read quantized weights.
#include <vector>

#include "api/arguments.h"
#include "api/check.h"
#include "api/status.h"
#include "formats/all.h"
#include "kernels/params.h"
#include "kernels/weights/params.h"
#include "launch/kernels.h"

namespace hotgemm {
namespace {

hotgemm_plain_weight read_weight(const hotgemm_plain_weight* given) {
  const hotgemm_plain_weight weight = read_sized(given, offsetof(hotgemm_plain_weight, block_scales), "plain_weight");
  check_size("n", weight.n);
  check_size("k", weight.k);
  check_size("experts", weight.experts);
  require(1.0 * weight.experts * weight.n * weight.k < 1e17, "the weight is larger than any memory");
  require(weight.quantization.format != HOTGEMM_DENSE, "quantization.format must not be HOTGEMM_DENSE");
  check_quantization(weight.quantization, weight.k);
  return weight;
}

const Format& format_of(const hotgemm_plain_weight& weight) { return *find_format(weight.quantization.format); }

PackedLayout packed_layout(const hotgemm_plain_weight& weight) {
  return packed_layout(format_of(weight), weight.n, weight.k, weight.quantization);
}

struct Buffer {
  const char* name;
  const void* data;
  int alignment;
  Footprint footprint;
};

Buffer buffer(const char* name, const void* data, int alignment, int64_t bytes) {
  return {name, data, alignment, Footprint::of_bytes(data, bytes)};
}

// The plain form's arrays and `other` must be there, aligned and apart.
void check_buffers(const hotgemm_plain_weight& weight, bool is_written, const Buffer& other) {
  const PlainLayout plain = plain_layout(format_of(weight), weight);
  const bool affine = format_of(weight).scales.zero_point_bits != 0;
  const bool reordered = weight.quantization.reordered != 0;
  require(affine || weight.zero_points == nullptr, "format ", weight.quantization.format, " has no zero_points");
  require(reordered || weight.order == nullptr, "order must be null unless quantization.reordered is set");
  const bool has_scales = !format_of(weight).scales.derived_per_row;
  require(has_scales || weight.scales == nullptr, "format ", weight.quantization.format, " has only block_scales");
  require(plain.block_scale_columns != 0 || weight.block_scales == nullptr, "format ", weight.quantization.format,
          " has no block_scales");
  const bool has_zero_points = affine && (is_written || weight.zero_points != nullptr);
  const auto array = [&](const char* name, const void* data, int bytes, int64_t count) {
    return buffer(name, data, bytes, matrices_of(weight) * count * bytes);
  };
  const std::vector<Buffer> buffers{array("codes", weight.codes, 1, weight.n * plain.row_bytes),
                                    array("scales", weight.scales, 4, has_scales ? plain.scales() : 0),
                                    array("block_scales", weight.block_scales, 1, weight.n * plain.block_scale_columns),
                                    array("zero_points", weight.zero_points, 1, has_zero_points ? plain.scales() : 0),
                                    array("order", weight.order, 4, reordered ? weight.k : 0),
                                    other};
  for (auto one = buffers.begin(); one != buffers.end(); ++one) {
    if (one->footprint.empty()) continue;
    require(one->data != nullptr, one->name, " is null");
    require(reinterpret_cast<uintptr_t>(one->data) % one->alignment == 0, one->name, " must be aligned to ",
            one->alignment, " bytes");
    for (auto earlier = buffers.begin(); earlier != one; ++earlier) {
      require(!one->footprint.overlaps(earlier->footprint), one->name, " must not overlap ", earlier->name);
    }
  }
}

// The kernels loop over their work, so the grid need only fill the device.
void launch_over(int64_t threads, const driver::Kernel& kernel, const void* params, void* stream) {
  if (threads == 0) return;
  const int64_t blocks = std::min(ceil_div(threads, kWeightThreads), int64_t{32} * driver::current_device().sms);
  driver::launch(kernel, params, {static_cast<int>(blocks), kWeightThreads, 1, 0, false, true}, stream);
}

void repack(const hotgemm_plain_weight& weight, const void* packed, bool to_packed, void* stream) {
  const PackParams params{weight, plain_layout(format_of(weight), weight), packed_layout(weight),
                          static_cast<uint8_t*>(const_cast<void*>(packed))};
  const int64_t bytes = params.packed.bytes_of_all(weight.experts);
  check_buffers(weight, !to_packed, buffer("packed", packed, 16, bytes));
  const WeightKernels kernels = weight_kernels(format_of(weight));
  launch_over(ceil_div(bytes, kPieceBytes), to_packed ? kernels.pack : kernels.unpack, &params, stream);
}

void quantize(const hotgemm_matrix* matrix, const hotgemm_plain_weight& weight, void* stream) {
  require(matrix != nullptr, "matrix is null");
  require(matrix->dtype >= HOTGEMM_F16 && matrix->dtype <= HOTGEMM_F32, "matrix.dtype must be a hotgemm_dtype, but is ",
          matrix->dtype);
  require(weight.quantization.reordered == 0, "quantization.reordered must be 0: hotgemm_quantize chooses no order");
  const std::array<int64_t, 3> sizes{matrices_of(weight), weight.n, weight.k};
  check_strides("matrix", *matrix, sizes);
  check_buffers(weight, true, {"matrix.data", matrix->data, bytes_of(matrix->dtype), Footprint::of(*matrix, sizes)});
  const QuantizeParams params{weight, plain_layout(format_of(weight), weight), *matrix};
  launch_over(matrices_of(weight) * params.plain.scales() * kWarpThreads, weight_kernels(format_of(weight)).quantize,
              &params, stream);
}

}  // namespace
}  // namespace hotgemm

using namespace hotgemm;  // NOLINT(google-build-using-namespace)

hotgemm_status hotgemm_quantize(const hotgemm_matrix* matrix, const hotgemm_plain_weight* plain, void* stream) {
  return status_of([&] { quantize(matrix, read_weight(plain), stream); });
}

hotgemm_status hotgemm_packed_bytes(const hotgemm_plain_weight* plain, size_t* bytes) {
  return status_of([&] {
    require(bytes != nullptr, "bytes is null");
    const hotgemm_plain_weight weight = read_weight(plain);
    *bytes = packed_layout(weight).bytes_of_all(weight.experts);
  });
}

hotgemm_status hotgemm_pack(const hotgemm_plain_weight* plain, void* packed, void* stream) {
  return status_of([&] { repack(read_weight(plain), packed, true, stream); });
}

hotgemm_status hotgemm_unpack(const void* packed, const hotgemm_plain_weight* plain, void* stream) {
  return status_of([&] { repack(read_weight(plain), packed, false, stream); });
}
