// Reads lines of "CARD FORMAT M N K LAYOUT EPILOGUE PLAN", and prints for each the estimate of the staging kernels,
// that of the product, and the features. A plan that no longer runs gets "nan".
#include <algorithm>
#include <iostream>
#include <sstream>

#include "formats/packed_layout.h"
#include "plan/cost.h"

namespace hotgemm {
namespace {

Shape read_shape(std::istream& words) {
  std::string format, layout, epilogue;
  Shape shape;
  words >> format >> shape.m >> shape.n >> shape.k >> layout >> epilogue;
  const auto* named = std::find_if(kFormats.begin(), kFormats.end(), [&](const Format& f) { return f.name == format; });
  shape.format = &kFormats.at(named - kFormats.begin());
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
  for (std::string card, text; std::cin >> card; std::cout << '\n') {
    try {
      std::getline(std::cin, text);
      std::istringstream words(text);
      const hotgemm::Shape shape = hotgemm::read_shape(words);
      std::getline(words, text);
      hotgemm::print_features(hotgemm::card_named(card), shape, text);
    } catch (const std::exception&) {
      std::cout << "nan";
    }
  }
}
