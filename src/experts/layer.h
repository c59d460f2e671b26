// A layer of experts, or one grouped product, on its way to the GPU.
//
//     layer:     sort -> [prepare] -> gate_up -> [prepare] -> down -> combine      a lone token needs no sort
//     grouped:   sort -> [prepare] -> product
//
// An upright gate_up does the second prepare's work in its epilogue.
//
// The kernel after the sort lets the next one start only once its own wait is over. From there on the routing is
// settled, and a product can stream its experts' weights while the kernels ahead of it still run.
#pragma once

#include "plan/plan.h"

namespace hotgemm {

// One grouped product. An operand that lies in scratch has null data until the launch.
struct GroupedProduct {
  hotgemm_problem problem;
  Shape shape;
};

// The problems must have been checked.
GroupedProduct product_of(const hotgemm_grouped_problem& given, const hotgemm_options& options);
GroupedProduct gate_up_of(const hotgemm_experts_problem& layer, const hotgemm_options& options);
GroupedProduct down_of(const hotgemm_experts_problem& layer, const hotgemm_options& options);

struct GroupedPlan {
  GroupedPlan(const GroupedProduct& product, const Plan& plan);

  GroupedProduct product;
  Plan plan;
  Region table, claimed, slot_experts, operands;
  int64_t scratch_bytes = 0;
};

struct LayerPlan {
  LayerPlan(const hotgemm_experts_problem& layer, const GroupedProduct& gate_up, const Plan& gate_up_plan,
            const GroupedProduct& down, const Plan& down_plan);

  [[nodiscard]] double predicted_us(const Device& device) const;

  GroupedProduct gate_up, down;
  Plan gate_up_plan, down_plan;
  Region gate_up_table, down_table, claimed, counts, positions, rows_of_x, slot_experts;
  Region hidden, hidden_scales;  // it has scales if gate_up quantizes it
  Region down_operands;
  Region results;  // before them, it holds gate_up's prepared x
  int64_t scratch_bytes = 0;

 private:
  void hand_on_quantized();
};

// Where and how the kernels of one call run.
struct Queue {
  const Device& device;
  const hotgemm_options& options;
  uint8_t* scratch;
  void* stream;
};

void launch(const hotgemm_route_problem& problem, const Queue& queue);
void launch(const hotgemm_grouped_problem& problem, const GroupedPlan& plan, const Queue& queue);
void launch(const hotgemm_experts_problem& layer, const LayerPlan& plan, const Queue& queue);

}  // namespace hotgemm
