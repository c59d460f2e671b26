// The host's side of kernels/sm90/swapped.cuh. The narrow kernel has the same frame, and builds on it.
#pragma once

#include "families/ring.h"

namespace hotgemm {

class Swapped : public FamilyHost {
 public:
  [[nodiscard]] std::string_view name() const override { return "swapped"; }
  void add_candidates(Search& search, Choice choice) const override;
  void add_grouped_candidates(Search& search, Choice choice) const override;
  const char* complete(Plan& plan, const Shape& shape, const Device& device) const override;
  [[nodiscard]] bool reads_in_place(const Choice& choice, const Shape& shape, Layout layout,
                                    bool is_weight) const override {
    return wgmma_transposes(choice, shape, layout, is_weight);
  }
  [[nodiscard]] Pace pace(const Plan& plan, const Shape& shape) const override;
  void launch(const Call& call, const Operands& operands) const override;

 protected:
  [[nodiscard]] virtual int max_warpgroups(const KernelInfo& kernel) const;

  // Adds a choice whose ring has been settled.
  virtual void add_with_ring(Search& search, Choice choice) const { search.add(choice); }

 private:
  void add_k_partitions(Search& search, Choice choice) const;
  void add_rings(Search& search, Choice choice) const;
  void add_grouped_rings(Search& search, Choice choice) const;
  [[nodiscard]] int epilogue_warpgroups_for(const Choice& choice) const;
};

}  // namespace hotgemm
