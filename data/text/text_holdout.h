#pragma once

#include <fulmen/core/state.h>
#include <fulmen/data/text/token_source.h>

#include <filesystem>

namespace fulmen::detail {

/// Finds where running text is cut, so that the end has nothing that the model was trained on. Its
/// state has fingerprints of short passages, spread over the training text.
class TextHoldout : public Stateful {
 public:
  struct Text {
    std::filesystem::path path;
    const TokenSource* tokens;
    int64_t bytes;
  };

  TextHoldout(double val_fraction, bool allow_overlap)
      : val_fraction_(val_fraction), allow_overlap_(allow_overlap) {}

  /// How many tokens to train on. Throws InputError if the rest has training text.
  int64_t train_size(const Text& text) const;
  void begin_training(const Text& text, int64_t train_size);

  State state_dict() const override { return state_; }
  /// Takes a data module's whole state.
  void load_state_dict(const State& state) override;

 private:
  void check_released(const Text& text, int64_t train_size) const;
  [[noreturn]] void refuse_fraction(double trained_with) const;

  double val_fraction_;
  bool allow_overlap_;
  State state_;
  State released_;
};

}  // namespace fulmen::detail
