// Reads lines of "CARD" CODE FIELDS PLAN, where CODE is a hotgemm_format, and FIELDS are a Case of cases.py or, with
// the argument --experts, a Layer of layers.py. For each product it prints the estimate of the staging kernels, that of
// the product, and the features. For a plan that cannot run it prints "refused: " and the reason.
#include <iomanip>
#include <iostream>
#include <sstream>

#include "experts/layer.h"
#include "families/family.h"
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
  shape.raw_x_regular = shape.k % 8 == 0;
  shape.entries_per_step = entries_per_step(*shape.format, 128);
  if (shape.gated) shape.output = Output::kGated;
  if (epilogue == "residual") shape.output = Output::kAdded;
  if (epilogue == "gelu" || format == "f32" || format == "tf32") shape.output = Output::kGeneral;
  return shape;
}

Plan plan_of(const std::string& text, const Shape& shape, const Device& device) {
  const Plan plan = complete(choice_from_text(text), shape, device);
  if (plan.flaw != nullptr) throw std::runtime_error(plan.flaw);
  if (plan.info().host().own_price(plan, shape, device)) throw std::runtime_error("its family has prices of its own");
  return plan;
}

template <class FeaturesOf>
void print(const Plan& plan, const Shape& shape, const Device& device, FeaturesOf features_of) {
  const Estimate e = estimate(plan, shape, device);
  std::cout << e.staging << ' ' << e.product() << ' ';
  for (const float feature : features_of(plan, shape, e)) std::cout << feature << ' ';
}

void print_product(std::istream& words, const Device& device) {
  const Shape shape = read_shape(words);
  std::string text;
  std::getline(words >> std::ws, text);
  print(plan_of(text, shape, device), shape, device, features_of);
}

void print_layer(std::istream& words, const Device& device) {
  hotgemm_experts_problem layer = HOTGEMM_EXPERTS_PROBLEM_INIT;
  hotgemm_quantization& how = layer.gate_up_quantization;
  std::string name, first, second;
  words >> how.format >> name >> layer.tokens >> layer.experts >> layer.top_k >> layer.hidden >> layer.intermediate;
  std::getline(std::getline(words >> std::ws, first, ';'), second);
  how.group_size = find_format(how.format)->takes_group_size() ? 128 : 0;
  layer.down_quantization = how;
  layer.x = {nullptr, HOTGEMM_BF16, 0, layer.hidden, 1};
  layer.gate_up = {nullptr, HOTGEMM_BF16, 2 * layer.intermediate * layer.hidden, layer.hidden, 1};
  layer.down = {nullptr, HOTGEMM_BF16, layer.hidden * layer.intermediate, layer.intermediate, 1};
  const GroupedProduct gate_up = gate_up_of(layer, {}), down = down_of(layer, {});
  const LayerPlan plan(layer, gate_up, plan_of(first, gate_up.shape, device), down,
                       plan_of(second, down.shape, device));
  print(plan.gate_up_plan, gate_up.shape, device, grouped_features_of);
  print(plan.down_plan, down.shape, device, grouped_features_of);
}

}  // namespace
}  // namespace hotgemm

int main(int argc, char** argv) {
  const bool experts = argc > 1 && std::string_view(argv[1]) == "--experts";
  for (std::string card, line; std::cin >> std::quoted(card); std::cout << '\n') {
    try {
      std::getline(std::cin, line);
      std::istringstream words(line);
      const hotgemm::Device device = hotgemm::card_named(card);
      experts ? hotgemm::print_layer(words, device) : hotgemm::print_product(words, device);
    } catch (const std::exception& error) {
      std::cout << "refused: " << error.what();
    }
  }
}
