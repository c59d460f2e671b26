#include "operands.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "quantized.h"

namespace hotgemm::test {

hotgemm_matrix Operands::input(Shape shape, hotgemm_dtype dtype, const Layout& layout,
                               const std::vector<float>& values) {
  return matrices_.emplace_back(Matrix(shape, dtype, layout, values), Access::kInput).first.view();
}

hotgemm_matrix Operands::integers(int64_t columns, hotgemm_dtype dtype, const std::vector<int64_t>& values) {
  const size_t bytes = dtype == HOTGEMM_I64 ? 8 : 4;
  Buffer& buffer = buffers_.emplace_back(Buffer(values.size() * bytes), Access::kInput).first;
  for (size_t i = 0; i < values.size(); ++i) std::memcpy(buffer.host() + i * bytes, &values[i], bytes);
  return {buffer.device(), dtype, 0, columns, 1};
}

hotgemm_matrix Operands::weights(const Case& c, const std::vector<Values>& experts) {
  const int64_t count = std::ssize(experts);
  if (!c.is_quantized()) {
    Matrix matrix({count, c.n, c.k}, c.dtype, c.weight, joined(experts, &Values::weight));
    return matrices_.emplace_back(std::move(matrix), weight_access()).first.view();
  }
  std::vector<PlainWeight> each;
  each.reserve(count);
  for (const Values& expert : experts) each.push_back(expert.plain_weight);
  const PlainWeight stack{joined(each, &PlainWeight::codes), joined(each, &PlainWeight::scales),
                          joined(each, &PlainWeight::zero_points), joined(each, &PlainWeight::order),
                          joined(each, &PlainWeight::block_scales)};
  return {buffers_.emplace_back(pack(c, stack, count), weight_access()).first.device()};
}

hotgemm_matrix Operands::biases(const Case& c, const std::vector<Values>& experts) {
  if (!c.bias) return {};
  return input({1, std::ssize(experts), c.n}, c.bias->dtype, c.bias->layout, joined(experts, &Values::bias));
}

hotgemm_matrix Operands::output(Shape shape, hotgemm_dtype dtype, const Layout& layout, std::vector<float> values) {
  values.resize(shape.size(), NAN);
  return out_.emplace(shape, dtype, layout, values).view();
}

testing::AssertionResult Operands::runs(size_t scratch_bytes, const std::string& plan,
                                        const std::function<hotgemm_status(void*)>& run) {
  if (!out_) return failure("there is no output", plan);
  backend::begin(case_.card, case_.seed);
  for (const auto& [matrix, access] : matrices_) matrix.upload(access);
  for (const auto& [buffer, access] : buffers_) buffer.upload(access);
  out_->upload(Access::kOutput);
  const Buffer scratch(scratch_bytes);
  scratch.upload(Access::kOutput);

  if (run(scratch.device()) != HOTGEMM_OK) return failure(hotgemm_last_error(), plan);
  if (const auto complaint = backend::finish()) return failure(*complaint, plan);
  if (backend::triggered_early().value_or(false)) return failure("triggered before its wait", plan);

  const auto is_unchanged = [](const auto& operand) { return operand.first.is_unchanged(); };
  if (!std::ranges::all_of(matrices_, is_unchanged) || !std::ranges::all_of(buffers_, is_unchanged)) {
    return failure("wrote to an input or its guards", plan);
  }
  std::optional<std::vector<float>> elements = out_->download();
  if (!elements || !scratch.download()) return failure("wrote outside out or the scratch memory", plan);
  result = std::move(*elements);
  return testing::AssertionSuccess();
}

testing::AssertionResult Operands::gave(const std::vector<Expected>& expected, const std::string& plan) const {
  const std::string wrong = differences(result, expected, case_.out_columns());
  return wrong.empty() ? testing::AssertionSuccess() : failure(wrong, plan);
}

testing::AssertionResult Operands::failure(const std::string& what, const std::string& plan) const {
  return testing::AssertionFailure() << "\n" << what << "\nproblem: " << case_ << "\nplan: " << plan << "\n";
}

}  // namespace hotgemm::test
