// All that the host knows of a kernel family: which plans to consider, what they take, how fast they go, and how to
// launch them. Each family says so in one file beside this one.
#pragma once

#include <optional>
#include <string_view>

#include "launch/call.h"
#include "plan/estimate.h"
#include "plan/search.h"

namespace hotgemm {

// See Plan.
struct Price {
  double predicted_us, premium_us;
};

class FamilyHost {
 public:
  virtual ~FamilyHost() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual bool takes(const Shape& shape, const Device& device) const {
    return suits_wgmma_families(shape, device);
  }

  // Adds the plans that are worth pricing for the kernel that `choice` names.
  virtual void add_candidates(Search& search, Choice choice) const = 0;
  virtual void add_grouped_candidates(Search& /*search*/, Choice /*choice*/) const {}

  // Fills in the plan's threads and shared memory, and its blocks unless there is one for each tile or slice of one.
  // Returns why the plan cannot run, or null.
  virtual const char* complete(Plan& plan, const Shape& shape, const Device& device) const = 0;

  // Whether an operand that is not K-major can do without a copy.
  [[nodiscard]] virtual bool reads_in_place(const Choice& /*choice*/, const Shape& /*shape*/, Layout /*layout*/,
                                            bool /*is_weight*/) const {
    return false;
  }
  [[nodiscard]] virtual bool may_fuse_prologue(const Choice& /*choice*/, const Shape& /*shape*/) const { return false; }

  [[nodiscard]] virtual Pace pace(const Plan& plan, const Shape& shape) const = 0;

  // A family may price its plans itself, in place of the estimate and its correction.
  [[nodiscard]] virtual std::optional<Price> own_price(const Plan& /*plan*/, const Shape& /*shape*/,
                                                       const Device& /*device*/) const {
    return std::nullopt;
  }

  // What the plan costs or saves the kernels around it, in microseconds. The fit sees only chains of one product.
  [[nodiscard]] virtual double premium_in_a_layer(const Plan& /*plan*/, const Shape& /*shape*/,
                                                  const Device& /*device*/) const {
    return 0;
  }

  // Whether its loads wait in L1, so that it needs a large one.
  [[nodiscard]] virtual bool needs_roomy_l1() const { return false; }

  virtual void launch(const Call& call, const Operands& operands) const = 0;
};

}  // namespace hotgemm
