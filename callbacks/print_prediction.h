#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

/// Prints the first prediction when a fit ends: for a language model, a sample of text.
class PrintPrediction : public Callback {
 public:
  void on_fit_end(Context& context) override;
};

}  // namespace fulmen
