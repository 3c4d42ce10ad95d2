#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors_file.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/subset.h>
#include <fulmen/data/tensor_data.h>

namespace fulmen {

void TensorDataOptions::describe(Schema& schema) {
  schema.field("train", train, "Safetensors file to train on; built-in models want x and y");
  schema.field("val", val, "The same, to validate on");
  schema.field("test", test, "The same, to test on");
  schema.field("predict", predict, "Safetensors file to predict for; by default the test file");
  detail::describe_allow_overlap(schema, allow_overlap);
  loader.describe(schema);
  schema.field("val_batch_size", val_batch_size, "In place of batch_size, to validate").min(1);
  schema.field("test_batch_size", test_batch_size, "The same, to test").min(1);
  schema.field("predict_batch_size", predict_batch_size, "The same, to predict").min(1);
  schema.field("padding", padding,
               "What fills up a tensor's shorter rows; by default 0, or -100 for labels and y");
  schema.field("padding_side", padding_side, "Where it goes").one_of({"right", "left"});
  schema.field("keep_float64", keep_float64, "Hand on float64 tensors as they are, not as float32");
}

TensorData::TensorData(const Options& options)
    : options_(checked(options, "data")),
      holdout_({.from_end = true, .allow_overlap = options_.allow_overlap}) {}

// A slip in a path should show before the fit, but a checkpoint predicts without its author's
// files.
void TensorData::setup(Stage stage) {
  if (stage != Stage::fit) return;
  std::vector<std::string> names;
  names.reserve(options_.padding.size());
  for (const auto& [name, value] : options_.padding) names.push_back(name);
  detail::NamePatterns padded(names);
  for (const auto& [path, option] :
       {std::pair(options_.train, "data.train"), std::pair(options_.val, "data.val"),
        std::pair(options_.test, "data.test"), std::pair(options_.predict, "data.predict")}) {
    if (path) detail::require_existing(*path, option);
    if (!path || names.empty()) continue;
    const detail::SafetensorsFile file(*path);
    for (const auto& [name, entry] : file.header().tensors) padded.matches(name);
  }
  padded.refuse_unmatched("data.padding", "no tensor of the files");
}

detail::TensorFile TensorData::read(const std::filesystem::path& path,
                                    const std::string& option) const {
  detail::require_existing(path, option);
  return {
      path, {options_.padding, options_.padding_side == "left", options_.keep_float64}, inputs_};
}

DataLoaderOptions TensorData::for_evaluation(std::optional<int64_t> batch_size) const {
  DataLoaderOptions options = detail::for_evaluation(options_.loader);
  options.batch_size = batch_size.value_or(options.batch_size);
  return options;
}

std::optional<DataLoader> TensorData::train_dataloader() {
  if (!options_.train) return std::nullopt;
  const detail::TensorFile file = read(*options_.train, "data.train");
  inputs_ = file.inputs;
  holdout_.split(file.samples);
  holdout_.begin_training();
  return DataLoader(file.dataset, options_.loader);
}

std::optional<DataLoader> TensorData::loader_to_score(
    const std::optional<std::filesystem::path>& path, const std::string& option,
    std::optional<int64_t> batch_size) const {
  if (!path) return std::nullopt;
  const detail::TensorFile file = read(*path, option);
  return DataLoader(detail::subset_of(file.dataset, holdout_.rows_to_score(file.samples, option)),
                    for_evaluation(batch_size));
}

std::optional<DataLoader> TensorData::val_dataloader() {
  return loader_to_score(options_.val, "data.val", options_.val_batch_size);
}

std::optional<DataLoader> TensorData::test_dataloader() {
  return loader_to_score(options_.test, "data.test", options_.test_batch_size);
}

std::optional<DataLoader> TensorData::predict_dataloader() {
  const auto& path = options_.predict ? options_.predict : options_.test;
  if (!path) return std::nullopt;
  return DataLoader(read(*path, options_.predict ? "data.predict" : "data.test").dataset,
                    for_evaluation(options_.predict_batch_size));
}

State TensorData::state_dict() const {
  State state = holdout_.state_dict();
  if (!inputs_.empty()) state.set_text("inputs", detail::text_of_names(inputs_));
  return state;
}

void TensorData::load_split(const State& state) {
  holdout_.load_state_dict(state);
  inputs_ = detail::names_of_text(state.contains("inputs") ? state.text("inputs") : "[]");
}

}  // namespace fulmen
