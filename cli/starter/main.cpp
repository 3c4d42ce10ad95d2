#include "callback.h"
#include "data.h"
#include "module.h"

// `train --help` lists these beside the built-in classes, and `train schema` describes them to an
// editor.
int main(int argc, char** argv) {
  return fulmen::App()
      .add<Regressor>("Regressor", "One hidden layer")
      .add<Wave>("Wave", "Points on a sine wave")
      .add<SkipLargeSteps>("SkipLargeSteps", "Vetoes a step whose gradient is too large")
      .run(argc, argv);
}
