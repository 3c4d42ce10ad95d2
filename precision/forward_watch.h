#pragma once

#include <fulmen/precision/finiteness.h>
#include <fulmen/precision/float32_layers.h>
#include <fulmen/precision/operand_types.h>

namespace fulmen::detail {

/// Follows the operations of forward passes. It computes each in its layer's type, and checks the
/// result. One that has overflowed float16 is at once computed again in float32, as its layer is
/// from then on. So the pass goes on with right values, and no user code runs twice.
class ForwardWatch final : public Interceptor {
 public:
  /// Which results are checked. On a GPU, each check is a wait.
  enum class Checks : uint8_t {
    none,
    /// Those in float16, and those of operations with poles.
    usual,
    all,
  };
  /// Where in the model an operation runs.
  struct Place {
    const Layer* layer = nullptr;
    const std::string* module = nullptr;
    /// The operation reads the layer's parameter.
    bool is_layers_own = false;

    /// As in "in 'head'".
    std::string text() const;
    bool operator==(const Place&) const = default;
  };

  /// After the cast, if there is one.
  void attach(const torch::nn::Module& model, const std::vector<std::string>& keep_fp32,
              const MasterWeights& masters, bool cures);
  /// These two come after the plugin has entered its autocast.
  bool is_float16(c10::Device device) const;
  void enter(ForwardScope& scope, Checks checks);
  void run(const Operation& operation, Operands& operands, Compute compute) override;

  /// That of the forward pass on this thread, or null.
  static ForwardWatch* active() { return dynamic_cast<ForwardWatch*>(active_interceptor()); }
  /// Gives a function that enters the pass again at this point, in the types that it has had.
  std::function<void(ForwardScope&)> bookmark();
  const TypeRules& rules() const { return rules_; }
  bool is_in_float32_layer() const { return pass_.layer->float32_from <= pass_.operations; }

  const Float32Layers& float32_layers() const { return float32_layers_; }
  /// See Float32Layers::adopt.
  void adopt(const std::string& names);
  /// Whether a pass with gradients has overflowed since the last call.
  bool take_overflow() { return std::exchange(has_overflowed_, false); }

  /// Where a value that is not finite first came about since the last call, or "".
  std::string take_origin();
  /// Where the latest pass made autograd's node of this sequence number. Needs `Checks::all`.
  std::map<uint64_t, Place> take_places() { return std::exchange(places_, {}); }

 private:
  struct Pass {
    Layer* layer = nullptr;
    /// Counted over the whole run.
    int64_t operations = 0;
    Checks checks = Checks::none;
    bool is_float16 = false;
    bool has_gradients = false;
    /// A model with float32 layers magnifies rounding. So as under autocast, only its products take
    /// 16-bit weights, and embeddings and norms take the masters.
    bool uses_masters = false;
  };
  struct Origin {
    const Operation* operation = nullptr;
    Place place;
    const char* what = "";
  };
  class Call;

  bool is_checked(const Operation& operation, bool in_float32) const;
  bool has_overflowed(Call& call, const Operands& results, const Place& place);
  void note_origin(const Origin& origin, bool is_nan);

  Float32Layers float32_layers_;
  const MasterWeights* masters_ = nullptr;
  TypeRules rules_;
  bool cures_ = false;
  Pass pass_;
  bool had_gradients_ = false;
  bool has_overflowed_ = false;
  bool has_warned_ = false;
  /// The first, and the first NaN if that came later: the former may be an infinity on purpose.
  std::array<Origin, 2> origins_;
  std::map<uint64_t, Place> places_;
};

}  // namespace fulmen::detail
