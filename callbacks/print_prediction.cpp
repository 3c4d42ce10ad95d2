#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/callbacks/print_prediction.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/answer_data.h>

namespace fulmen {

void PrintPredictionOptions::describe(Schema& schema) {
  schema.field("answers", answers, "How many prompts to answer after each validation").min(1);
}

PrintPrediction::PrintPrediction(const Options& options)
    : options_(checked(options, "PrintPrediction")) {}

void PrintPrediction::print_answers(Context& context) {
  has_answers_ = false;
  auto* data = dynamic_cast<detail::AnswerData*>(&context.data());
  if (data == nullptr) return;
  // Sampling must not change the training.
  const auto restore = c10::make_scope_exit([&, state = detail::random_state(context.device())] {
    detail::restore_random_state(state, context.device());
  });
  for (const auto& [prompt, question, expected] : data->examples(options_.answers)) {
    const Batch prediction = context.predict(prompt);
    if (!prediction.contains("answer")) return;
    has_answers_ = true;
    print(detail::printable(fmt::format("--- step {} ---\nPrompt:   {}\nExpected: {}\nAnswer:   {}",
                                        context.global_step(), question, expected,
                                        context.data().render(prediction).value_or(""))));
  }
}

void PrintPrediction::on_validation_end(Context& context) {
  if (!context.sanity_checking() && has_answers_.value_or(true)) print_answers(context);
}

void PrintPrediction::on_fit_end(Context& context) {
  if (!has_answers_) print_answers(context);
  if (has_answers_.value_or(false)) return;
  std::optional<DataLoader> loader = context.data().predict_dataloader();
  const std::optional<Batch> batch = loader ? loader->next() : std::nullopt;
  const auto text = batch ? context.data().render(context.predict(*batch)) : std::nullopt;
  if (text) {
    print("--- sample ---\n" + *text + "\n--------------");
  } else {
    warn(
        "PrintPrediction has nothing to print: this model and data make no predictions that are "
        "text.");
  }
}

}  // namespace fulmen
