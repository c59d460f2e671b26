// Chooses each token's experts. A warp takes a token, and lane l has experts l, l + 32 and so on in its registers.
#pragma once

#include <cmath>
#include <hotgemm/tile/slab.cuh>

#include "kernels/element.cuh"
#include "kernels/experts/params.h"
#include "kernels/lanes.cuh"
#include "kernels/warm_params.cuh"

namespace hotgemm {

// A key orders as its value does, with NaN below all numbers. 0 is left for experts that are out of the running.
HOTGEMM_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = ptx::bits_of(value + 0.0F);  // which makes the two zeros one
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 1;
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

HOTGEMM_DEVICE float value_of(uint32_t key) { return ptx::float_of(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key); }

// The keys of a warp's candidates, kPerLane to a lane.
template <int kPerLane>
struct Candidates {
  struct Winner {
    uint32_t key;
    int index;
  };

  uint32_t keys[kPerLane];

  // Takes out the best, and the lowest index in a tie.
  HOTGEMM_DEVICE Winner take_best() {
    Winner own{0, 0};
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) {
      if (keys[i] >= own.key) own = {keys[i], i * kWarpThreads + lane_index()};
    }
    const uint32_t key = ptx::warp_max(own.key);
    const auto index = static_cast<int>(~ptx::warp_max(own.key == key ? ~static_cast<uint32_t>(own.index) : 0));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (index == i * kWarpThreads + lane_index()) keys[i] = 0;
    }
    return {key, index};
  }
};

template <int kPerLane>
class Router {
 public:
  // It may come before the wait for the previous kernel.
  HOTGEMM_DEVICE Router(const hotgemm_route_problem& p, int token)
      : p_(p),
        logits_(kept(address_of(p.logits, 0, token, 0))),
        id_(kept(static_cast<int*>(p.ids.data) + token * p.ids.row_stride + lane_index() * p.ids.column_stride)),
        weight_(kept(address_of(p.weights, 0, token, lane_index()))) {
    ptx::prefetch_l2(logits_);  // or the compiler works out the address after the wait
  }

  HOTGEMM_DEVICE void run() {
    uint32_t logits[kPerLane], biases[kPerLane] = {};
    load_row(logits, p_.logits, logits_);
    if (p_.bias.data != nullptr) load_row(biases, p_.bias, static_cast<const uint8_t*>(p_.bias.data));
    for_each([&](int i, int expert) {
      scores_[i] = expert < p_.experts ? widen_bits(logits[i], p_.logits.dtype) : -INFINITY;
    });
    if (p_.score == HOTGEMM_SOFTMAX) {
      softmax();
    } else {
      for_each([&](int i, int) { scores_[i] = 1 / (1 + expf(-scores_[i])); });
    }
    for_each([&](int i, int expert) {
      experts_.keys[i] = expert < p_.experts ? key_of(scores_[i] + widen_bits(biases[i], p_.bias.dtype)) : 0;
    });
    if (p_.groups != 0) drop_weak_groups();
    choose();
  }

 private:
  template <class Function>
  static HOTGEMM_DEVICE void for_each(Function f) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) f(i, i * kWarpThreads + lane_index());
  }

  // The dtype is settled first, so that all loads are in flight together.
  HOTGEMM_DEVICE void load_row(uint32_t (&bits)[kPerLane], const Matrix& matrix, const uint8_t* row) const {
    const auto load_as = [&](auto word) {
      const int64_t stride = matrix.column_stride * int{sizeof(word)};
      const uint8_t* from = row + lane_index() * stride;
      for_each([&](int i, int expert) {
        bits[i] = expert < p_.experts ? ptx::load_global<decltype(word)>(from) : 0;
        from = kept(from + kWarpThreads * stride);
      });
    };
    matrix.dtype == HOTGEMM_F32 ? load_as(uint32_t{}) : load_as(uint16_t{});
  }

  HOTGEMM_DEVICE void softmax() {
    uint32_t largest = 0;
    for_each([&](int i, int) { largest = greater(largest, key_of(scores_[i])); });
    const float shift = value_of(ptx::warp_max(largest));
    float sum = 0;
    for_each([&](int i, int) { sum += scores_[i] = expf(scores_[i] - shift); });
    const float factor = 1 / sum_of_lanes(sum);
    for_each([&](int i, int) { scores_[i] *= factor; });
  }

  // Lane g stands for group g.
  HOTGEMM_DEVICE void drop_weak_groups() {
    const int size = static_cast<int>(p_.experts) / p_.groups;
    Candidates<1> groups{};
#pragma unroll 1
    for (int group = 0; group < p_.groups; ++group) {
      Candidates<kPerLane> members;
      for_each([&](int i, int expert) {
        members.keys[i] = expert >= group * size && expert < (group + 1) * size ? experts_.keys[i] : 0;
      });
      const float best = value_of(members.take_best().key);
      const float worth = size > 1 ? best + value_of(members.take_best().key) : best;
      if (lane_index() == group) groups.keys[0] = key_of(worth);
    }
    uint32_t kept_groups = 0;
#pragma unroll 1
    for (int i = 0; i < p_.kept_groups; ++i) kept_groups |= 1U << groups.take_best().index;
    for_each([&](int i, int expert) {
      if (expert < p_.experts && (kept_groups >> expert / size & 1) == 0) experts_.keys[i] = 0;
    });
  }

  // Lane j ends up with the j-th slot.
  HOTGEMM_DEVICE void choose() {
    int id = 0;
#pragma unroll 1
    for (int slot = 0; slot < p_.top_k; ++slot) {
      const int winner = experts_.take_best().index;
      if (lane_index() == slot) id = winner;
    }
    const bool has_slot = lane_index() < p_.top_k;
    float weight = 0;
    for_each([&](int i, int) {
      const float score = ptx::shuffle(scores_[i], id % kWarpThreads);
      if (has_slot && id / kWarpThreads == i) weight = score;
    });
    if (p_.renormalize != 0) weight /= sum_of_lanes(weight) + 1e-20F;  // every sigmoid may have underflowed
    if (!has_slot) return;
    ptx::store_global(id_, id);
    store_element(weight_, p_.weights.dtype, weight * p_.scale);
  }

  const hotgemm_route_problem& p_;
  const uint8_t* const logits_;
  // Where this lane's slot goes.
  int* const id_;
  uint8_t* const weight_;
  float scores_[kPerLane] = {};
  Candidates<kPerLane> experts_ = {};
};

template <int kPerLane>
__global__ void __launch_bounds__(kRouteWarps* kWarpThreads) route(const __grid_constant__ hotgemm_route_problem p) {
  warm_params(p, p.logits.data);
  const int64_t warps = int64_t{ptx::grid_blocks()} * kRouteWarps;
#pragma unroll 1
  for (int64_t token = ptx::block_index() * kRouteWarps + warp_index(); token < p.tokens; token += warps) {
    Router<kPerLane> router(p, static_cast<int>(token));
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_start();
    router.run();
  }
}

}  // namespace hotgemm
