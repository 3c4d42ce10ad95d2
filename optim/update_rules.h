#pragma once

#include <fulmen/precision/pending_scale.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

// Each optimizer's arithmetic for one value, as both the CPU's and the GPU's kernels run it.
// `apply` updates the slots at index `i`, and returns the new weight.
namespace fulmen::detail {

/// A rule's view of the state. Only the slots that it uses may be touched.
struct SlotPointers {
  FULMEN_SHARED float* operator[](size_t slot) const { return slots[slot]; }
  float* slots[3];
};

/// The gradient of the objective: negated to maximize, plus the L2 penalty.
struct Penalty {
  static Penalty of(bool maximize, double weight_decay) {
    return {maximize ? -1.0F : 1.0F, static_cast<float>(weight_decay)};
  }
  FULMEN_SHARED float operator()(float gradient, float weight) const {
    return sign * gradient + (decay != 0 ? decay * weight : 0);
  }

  float sign, decay;
};

struct SgdRule {
  template <bool with_momentum>
  FULMEN_SHARED float apply(float weight, float gradient, SlotPointers slots, size_t i) const {
    float direction = penalty(gradient, weight);
    if constexpr (with_momentum) {
      const float velocity = slots[0][i] = momentum * slots[0][i] + share * direction;
      direction = lookahead != 0 ? direction + lookahead * velocity : velocity;
    }
    return weight - rate * direction;
  }

  Penalty penalty;
  float rate, momentum, share, lookahead;
};

struct AdamRule {
  template <bool amsgrad>
  FULMEN_SHARED float apply(float weight, float raw_gradient, SlotPointers slots, size_t i) const {
    const float gradient = penalty(raw_gradient, weight);
    const float mean = slots[0][i] += mean_share * (gradient - slots[0][i]);
    float square = slots[1][i] = beta2 * slots[1][i] + square_share * gradient * gradient;
    if constexpr (amsgrad) square = slots[2][i] = slots[2][i] > square ? slots[2][i] : square;
    return weight * shrink - rate * mean / (sqrtf(square) * correction + eps);
  }

  Penalty penalty;
  float shrink, mean_share, beta2, square_share, correction, eps, rate;
};

struct RmspropRule {
  template <bool centered, bool with_momentum>
  FULMEN_SHARED float apply(float weight, float raw_gradient, SlotPointers slots, size_t i) const {
    const float gradient = penalty(raw_gradient, weight);
    float spread = slots[0][i] = alpha * slots[0][i] + share * gradient * gradient;
    if constexpr (centered) {
      const float mean = slots[1][i] += share * (gradient - slots[1][i]);
      spread -= mean * mean;
    }
    float direction = gradient / (sqrtf(spread) + eps);
    if constexpr (with_momentum) direction = slots[2][i] = momentum * slots[2][i] + direction;
    return weight - rate * direction;
  }

  Penalty penalty;
  float rate, alpha, share, eps, momentum;
};

/// A rule with its flags as constants, so that a loop is compiled without their branches.
template <class Rule, bool... flags>
struct FixedRule {
  FULMEN_SHARED float operator()(float weight, float gradient, SlotPointers slots, size_t i) const {
    return rule.template apply<flags...>(weight, gradient, slots, i);
  }
  Rule rule;
};

/// Any of the rules, as plain data that can be copied to a GPU.
struct UpdateRule {
  enum class Kind : uint8_t { sgd, adam, rmsprop };

  /// Calls `run` with the FixedRule. Its flags follow from which slots are in use.
  template <class Run>
  FULMEN_SHARED void visit(bool has_first, bool has_second, bool has_third, const Run& run) const {
    if (kind == Kind::sgd) {
      has_first ? run(FixedRule<SgdRule, true>{sgd}) : run(FixedRule<SgdRule, false>{sgd});
    } else if (kind == Kind::adam) {
      has_third ? run(FixedRule<AdamRule, true>{adam}) : run(FixedRule<AdamRule, false>{adam});
    } else if (has_second) {
      has_third ? run(FixedRule<RmspropRule, true, true>{rmsprop})
                : run(FixedRule<RmspropRule, true, false>{rmsprop});
    } else {
      has_third ? run(FixedRule<RmspropRule, false, true>{rmsprop})
                : run(FixedRule<RmspropRule, false, false>{rmsprop});
    }
  }

  Kind kind;
  union {
    SgdRule sgd;
    AdamRule adam;
    RmspropRule rmsprop;
  };
};

}  // namespace fulmen::detail
