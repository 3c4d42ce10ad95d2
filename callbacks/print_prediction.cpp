#include <fulmen/callbacks/print_prediction.h>
#include <fulmen/core/console.h>

namespace fulmen {

void PrintPrediction::on_fit_end(Context& context) {
  std::optional<DataLoader> loader = context.data().predict_dataloader();
  const std::optional<Batch> batch = loader ? loader->next() : std::nullopt;
  const auto text = batch ? context.data().render(context.predict(*batch)) : std::nullopt;
  if (text) {
    print("--- sample ---\n" + *text + "\n--------------");
  } else {
    warn("PrintPrediction has nothing to print: the data makes no predictions that are text.");
  }
}

}  // namespace fulmen
