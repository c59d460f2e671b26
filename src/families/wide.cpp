// The host's side of kernels/sm90/wide.cuh.
#include "kernels/sm90/wide.h"

#include "families/persistent.h"

namespace hotgemm {
namespace {

int staging_bytes(const KernelInfo& kernel) { return staging_bytes(*kernel.format, kernel.rows, kernel.tokens); }
int epilogue_bytes(const KernelInfo& kernel) { return kPersistentGroups * staging_bytes(kernel); }

// The generic epilogue goes in rounds, and a round in batches that take as long however full they are.
double epilogue_padding(const KernelInfo& kernel) {
  const int batch = wide_batch(kernel.rows, kernel.tokens);
  if (batch == 1) return 1.6;  // nothing hides one patch's latency
  const int fragments = kernel.tokens / 8, round = staging_bytes(kernel) / kPatchBytes;
  const int padded = fragments / round * round_up(round, batch) + round_up(fragments % round, batch);
  return 1.0 * padded / fragments;
}

class Wide : public Persistent {
 public:
  [[nodiscard]] std::string_view name() const override { return "wide"; }

  void add_candidates(Search& search, Choice choice) const override {
    if (!is_worth_adding(search, choice)) return;
    choice.stages = most_stages(search, choice, epilogue_bytes(choice.info()));
    for (const Choice& each : search.traversals(choice)) search.add(each);
  }

  void add_grouped_candidates(Search& search, Choice choice) const override {
    choice.stages = most_stages(search, choice, epilogue_bytes(choice.info()));
    add_grouped_traversals(search, choice);
  }

  [[nodiscard]] bool reads_in_place(const Choice& choice, const Shape& shape, Layout layout,
                                    bool is_weight) const override {
    return wgmma_transposes(choice, shape, layout, is_weight);
  }

  [[nodiscard]] Pace pace(const Plan& plan, const Shape& /*shape*/) const override {
    Pace pace = pace_with(plan, 1.0 * plan.rows / kRepeatRows, pause_between_steps(plan.info()));
    pace.epilogue_padding = epilogue_padding(plan.info());
    return pace;
  }

 protected:
  const char* complete_epilogue(Plan& plan, const Shape& shape, const Device& /*device*/) const override {
    if (tma_epilogue_takes(shape.output, *shape.format, plan.rows, plan.info().tokens)) plan.output = shape.output;
    plan.shared_bytes += epilogue_bytes(plan.info());
    return nullptr;
  }
};

}  // namespace

const FamilyHost& wide_host() {
  static const Wide host;
  return host;
}

}  // namespace hotgemm
