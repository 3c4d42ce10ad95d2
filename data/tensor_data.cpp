#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors_file.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/subset.h>
#include <fulmen/data/tensor_data.h>
#include <fulmen/data/tensor_file.h>

namespace fulmen {
namespace {

// Each split's file, and the option that names it.
auto files_by_split(const TensorDataOptions& options) {
  return std::array{std::pair(options.train, "data.train"), std::pair(options.val, "data.val"),
                    std::pair(options.test, "data.test"),
                    std::pair(options.predict, "data.predict")};
}

}  // namespace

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
  for (const auto& [path, option] : files_by_split(options_)) {
    if (path) detail::require_existing(*path, option);
    if (!path || names.empty()) continue;
    const detail::SafetensorsFile file(*path);
    for (const auto& [name, entry] : file.header().tensors) padded.matches(name);
  }
  padded.refuse_unmatched("data.padding", "no tensor of the files");
}

std::optional<DataLoader> TensorData::loader_of(detail::Split split) {
  using detail::Split;
  const Split source = split == Split::predict && !options_.predict ? Split::test : split;
  const auto [path, option] = files_by_split(options_).at(static_cast<size_t>(source));
  if (!path) return std::nullopt;
  detail::require_existing(*path, option);
  detail::TensorFile file(
      *path, {options_.padding, options_.padding_side == "left", options_.keep_float64}, inputs_);
  if (split == Split::train) {
    inputs_ = file.inputs;
    holdout_.split(file.samples);
    holdout_.begin_training();
  } else if (split != Split::predict) {
    file.dataset = detail::subset_of(file.dataset, holdout_.rows_to_score(file.samples, option));
  }
  const std::array<std::optional<int64_t>, 4> batch_sizes = {
      std::nullopt, options_.val_batch_size, options_.test_batch_size, options_.predict_batch_size};
  DataLoaderOptions loader = detail::options_for(split, options_.loader);
  loader.batch_size = batch_sizes.at(static_cast<size_t>(split)).value_or(loader.batch_size);
  return DataLoader(file.dataset, loader);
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
