#include "api/describe.h"

#include <iomanip>

#include "families/family.h"
#include "plan/error.h"
#include "plan/estimate.h"
#include "plan/outlook.h"

namespace hotgemm {
namespace {

std::string json_string(std::string_view text) { return concat(std::quoted(text)); }

const char* reason_for_no_wgmma(const Shape& shape, const Device& device) {
  if (shape.portable) return "the portable family was asked for";
  return device.has(kWgmma) ? "only the portable family takes this shape" : "this card has no wgmma";
}

std::string why(const Plan& plan, const Shape& shape, const Device& device) {
  std::string text = concat("limited by ", estimate(plan, shape, device).tightest_limit());
  if (!suits_wgmma_families(shape, device)) text += concat("; ", reason_for_no_wgmma(shape, device));
  if (shape.grouping) {
    text += concat("; tokens an expert, on average: ", std::setprecision(3), 1.0 * shape.m / shape.grouping.experts);
  }
  if (plan.split > 1)
    text += concat("; ", plan.units * plan.share(), " tiles alone would not fill ", device.sms, " SMs evenly");
  if (shape.batch_invariant) text += "; K is divided alike for every M";
  if (plan.scratch.prepared_x) text += "; a small kernel norms, reorders or quantizes x first";
  if (plan.info().family == Family::kGemv) {
    text += "; each block turns x into fixed point, for the integer tensor cores";
  } else if (plan.fused_prologue != 0) {
    text += "; each block norms or quantizes x for itself";
  }
  if (shape.format->terms() > 1) {
    text += "; each fp32 value is split into three bf16 terms first";
  } else if (plan.scratch.relaid_x || plan.scratch.relaid_weight) {
    text += "; an operand's strides or alignment call for a copy";
  }
  return text;
}

std::string describe_as(const std::string& text, const std::string& kernel, std::string_view family, int tokens,
                        const Plan& plan, const Device& device, const std::string& reason,
                        const char* cublas_is_faster = nullptr) {
  std::vector<std::string> packs;
  if (plan.scratch.relaid_x || plan.scratch.prepared_x) packs.emplace_back("x");
  if (plan.scratch.relaid_weight) packs.emplace_back("weight");
  // clang-format off
  return concat(
      R"({"plan": )", json_string(text), R"(, "kernel": )", json_string(kernel), R"(, "family": )", json_string(family),
      R"(, "tile": [)", plan.rows, ", ", tokens, R"(], "split": )", plan.split,
      R"(, "share": [)", plan.share_x, ", ", plan.share_weight, R"(], "stages": )", plan.stages,
      R"(, "blocks": )", plan.blocks, R"(, "threads": )", plan.threads, R"(, "cluster": )", plan.cluster(),
      R"(, "shared_bytes": )", plan.shared_bytes, R"(, "scratch_bytes": )", plan.scratch.bytes,
      R"(, "packs": )", json_array(packs, json_string), R"(, "predicted_us": )", plan.predicted_us,
      R"(, "premium_us": )", plan.premium_us,
      R"(, "card": )", json_string(device.name), R"(, "why": )", json_string(reason),
      R"(, "prefer_cublas": )", cublas_is_faster != nullptr ? json_string(cublas_is_faster) : "null", "}");
  // clang-format on
}

}  // namespace

std::string describe(const Plan& plan, const Shape& shape, const Device& device) {
  const KernelInfo& kernel = plan.info();
  return describe_as(to_text(plan), name_of(kernel), kernel.host().name(), kernel.tokens, plan, device,
                     why(plan, shape, device), why_cublas_is_faster(plan, shape, device));
}

std::string describe(const LayerPlan& layer, const Device& device) {
  // clang-format off
  return concat(
      R"({"plan": )", json_string(to_text(layer.gate_up_plan) + "; " + to_text(layer.down_plan)),
      R"(, "predicted_us": )", layer.predicted_us(device), R"(, "scratch_bytes": )", layer.scratch_bytes,
      R"(, "card": )", json_string(device.name),
      R"(, "gate_up": )", describe(layer.gate_up_plan, layer.gate_up.shape, device),
      R"(, "down": )", describe(layer.down_plan, layer.down.shape, device), "}");
  // clang-format on
}

std::string describe_empty(const Device& device) {
  return describe_as("none", "none", "none", 0, Plan{}, device, "the output is empty");
}

std::string describe_build() {
  const std::vector<std::string_view> architectures{"sm_90a",
#ifdef HOTGEMM_OTHER_GPUS
                                                    "sm_80", "sm_100", "sm_120", "compute_90"
#endif
  };
  return concat(R"({"version": ")", HOTGEMM_VERSION, R"(", "cuda": ")", CUDA_VERSION / 1000, '.',
                CUDA_VERSION % 1000 / 10, R"(", "architectures": )", json_array(architectures, json_string),
                R"(, "cards": )", json_array(known_cards(), [](const Device& card) { return json_string(card.name); }),
                R"(, "kernels": )",
                json_array(kCatalog, [](const KernelInfo& kernel) { return json_string(name_of(kernel)); }), "}");
}

}  // namespace hotgemm
