// Uses every name of the C++ wrapper of 0.1.1, on the twin's host pointers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <hotgemm/hotgemm.hpp>
#include <vector>

#include "../expect.h"

namespace {

constexpr int kM = 2, kN = 8, kK = 32;

template <class T>
std::vector<T> signs(int count) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(static_cast<float>(i * i / 7 % 3 - 1));
  return values;
}

// Element (i, j) of x @ weight^T, where both are made by `signs` and have rows of kK.
float product(int i, int j) {
  const std::vector<float> values = signs<float>(kN * kK);
  float sum = 0;
  for (int k = 0; k < kK; ++k) sum += values[i * kK + k] * values[j * kK + k];
  return sum;
}

template <class T>
void test_batch(hotgemm_dtype dtype) {
  const std::vector<T> x = signs<T>(2 * kM * kK), weight = signs<T>(kN * kK);
  std::vector<float> out(2 * kM * kN);
  hotgemm::Problem problem(kM, kN, kK);
  problem.batch = 2;
  problem.x = hotgemm::matrix(x.data(), kK, 1, kM * kK);
  problem.weight = hotgemm::matrix(weight.data(), kK);
  problem.out = hotgemm::matrix(out.data(), kN, 1, kM * kN);
  EXPECT(problem.x.dtype == dtype && hotgemm::dtype_of(x.data()) == dtype);

  hotgemm::Options options;
  options.portable = 1;
  std::vector<char> scratch(hotgemm::scratch_bytes(problem, options));
  hotgemm::gemm(problem, scratch.data(), scratch.size(), nullptr, options);
  for (int i = 0; i < 2 * kM * kN; ++i) EXPECT(out[i] == product(i / kN, i % kN));

  EXPECT(hotgemm::explain(problem).find("\"kernel\"") != std::string::npos);
  EXPECT(hotgemm::explain(problem, options).find("\"portable\"") != std::string::npos);
  EXPECT(hotgemm::explain(problem, options, "H200").find("H200") != std::string::npos);
}

void test_quantized() {
  const std::vector<__half> x = signs<__half>(kM * kK), weight = signs<__half>(kN * kK);
  std::vector<uint8_t> codes(kN * kK / 4), unpacked(codes.size());
  std::vector<float> scales(kN), out(kM * kN);
  hotgemm::PlainWeight plain(kN, kK, HOTGEMM_TERNARY);
  plain.codes = codes.data();
  plain.scales = scales.data();
  hotgemm::quantize(hotgemm::matrix(weight.data(), kK), plain, nullptr);
  std::vector<char> packed(hotgemm::packed_bytes(plain));
  hotgemm::pack(plain, packed.data(), nullptr);

  hotgemm::Problem problem(kM, kN, kK);
  problem.x = hotgemm::matrix(x.data(), kK);
  problem.weight.data = packed.data();
  problem.quantization = plain.quantization;
  problem.out = hotgemm::matrix(out.data(), kN, 1);
  std::vector<char> scratch(hotgemm::scratch_bytes(problem));
  hotgemm::gemm(problem, scratch.data(), scratch.size(), nullptr);
  for (int i = 0; i < kM * kN; ++i) EXPECT(std::abs(out[i] - product(i / kN, i % kN)) < 1e-3F);

  plain.codes = unpacked.data();
  hotgemm::unpack(packed.data(), plain, nullptr);
  EXPECT(unpacked == codes);
}

void test_error() {
  hotgemm::check(HOTGEMM_OK);
  hotgemm_status status = HOTGEMM_OK;
  try {
    hotgemm::packed_bytes(hotgemm::PlainWeight(kN, kK, HOTGEMM_INT4, -5));
  } catch (const hotgemm::Error& error) {
    const std::runtime_error& standard = error;
    EXPECT(std::string(standard.what()) == hotgemm_last_error());
    status = error.status;
  }
  EXPECT(status == HOTGEMM_INVALID_ARGUMENT);
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): one that escapes fails the test
  test_batch<__half>(HOTGEMM_F16);
  test_batch<__nv_bfloat16>(HOTGEMM_BF16);
  test_batch<float>(HOTGEMM_F32);
  test_quantized();
  test_error();
}
