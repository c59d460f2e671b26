// Reads lines of "CARD" CODE FORMAT M N K LAYOUT EPILOGUE PLAN, where CODE is a hotgemm_format and the next six are a
// Case of cases.py. For each it prints the estimate of the staging kernels, that of the product, and the features, or
// else "refused: " and the reason.
#include <iomanip>
#include <iostream>
#include <sstream>

#include "formats/packed_layout.h"
#include "plan/cost.h"
#include "plan/error.h"

namespace hotgemm {
namespace {

// Quantized weights are swept with an fp16 x.
XType x_type_of(const std::string& format) {
  if (format == "bf16") return XType::kBf16;
  if (format == "tf32") return XType::kTf32;
  return format == "f32" ? XType::kF32 : XType::kF16;
}

Shape read_shape(std::istream& words) {
  int code = 0;
  std::string format, layout, epilogue;
  Shape shape;
  words >> code >> format >> shape.m >> shape.n >> shape.k >> layout >> epilogue;
  shape.format = find_format(code, x_type_of(format));
  require(words && shape.format != nullptr, "no kernel takes a product of format ", format);
  shape.x_layout = layout[0] == 'n' ? Layout::kKMajor : Layout::kMnMajor;
  shape.weight_layout = layout[1] == 't' ? Layout::kKMajor : Layout::kMnMajor;
  shape.gated = epilogue == "swiglu";
  shape.prepared = shape.gated || epilogue == "norm" || shape.format->quantizes_x();
  shape.raw_x_regular = shape.prepared && shape.k % 8 == 0;
  shape.entries_per_step = entries_per_step(*shape.format, 128);
  if (shape.gated) shape.output = Output::kGated;
  if (epilogue == "residual") shape.output = Output::kAdded;
  if (epilogue == "gelu" || format == "f32" || format == "tf32") shape.output = Output::kGeneral;
  return shape;
}

void print_features(const Device& device, const Shape& shape, const std::string& text) {
  const Plan plan = complete(choice_from_text(text), shape, device);
  if (plan.flaw != nullptr) throw std::runtime_error(plan.flaw);
  const Estimate e = estimate(plan, shape, device);
  std::cout << e.staging << ' ' << e.product();
  for (const float feature : features_of(plan, shape, e)) std::cout << ' ' << feature;
}

}  // namespace
}  // namespace hotgemm

int main() {
  for (std::string card, text; std::cin >> std::quoted(card); std::cout << '\n') {
    try {
      std::getline(std::cin, text);
      std::istringstream words(text);
      const hotgemm::Shape shape = hotgemm::read_shape(words);
      std::getline(words >> std::ws, text);
      hotgemm::print_features(hotgemm::card_named(card), shape, text);
    } catch (const std::exception& error) {
      std::cout << "refused: " << error.what();
    }
  }
}
