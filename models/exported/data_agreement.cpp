#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>
#include <fulmen/data/has_tokenizer.h>
#include <fulmen/models/exported/data_agreement.h>

#include <ranges>

namespace fulmen::detail {
namespace {

// Undefined if the data's labels are the model's as they stand.
at::Tensor model_labels_of(const std::vector<std::string>& of_data,
                           const std::vector<std::string>& of_model) {
  std::vector<int64_t> labels;
  bool are_numbers = true;
  for (const std::string& name : of_data) {
    const auto found = std::ranges::find(of_model, lowercase(name), lowercase);
    are_numbers = are_numbers && found == of_model.end() && name == std::to_string(labels.size());
    labels.push_back(found - of_model.begin());
  }
  if (of_model.empty() || are_numbers) return {};
  if (!std::ranges::is_permutation(labels, std::views::iota(int64_t{0}, std::ssize(of_model)))) {
    throw OptionError(
        "model.classes",
        printable(fmt::format(
            "is needed: the model's outputs mean {:.300}, and the data has {:.300}. Set it to the "
            "data's name for each output; if the data lacks a class, list all in data.classes.",
            fmt::format("{}", fmt::join(of_model, ", ")),
            fmt::format("{}", fmt::join(of_data, ", ")))));
  }
  return std::ranges::is_sorted(labels) ? at::Tensor() : at::tensor(labels);
}

// An archive of format 1 does not list its omitted inputs, so this looks for BERT's embedding.
bool has_token_types(const Program& program) {
  return std::ranges::any_of(program.inputs, [](const Program::Input& input) {
    return input.name.ends_with("token_type_embeddings.weight") && input.tensor.defined() &&
           input.tensor.size(0) > 1;
  });
}

}  // namespace

DataAgreement::DataAgreement(const Network& network, const DataInfo& info,
                             const std::vector<std::string>& classes)
    : network_(network),
      has_next_tokens_(info.has_next_tokens),
      omitted_(network.manifest().omitted_inputs),
      model_labels_(
          model_labels_of(info.classes, classes.empty() ? network.manifest().classes : classes)) {
  const Program& program = network.program(Stage::fit);
  if (has_token_types(program)) omitted_.emplace_back("token_type_ids");
  if (info.weighs_tokens && !network.manifest().is_encoder_decoder &&
      program.shifts_labels() == false) {
    refuse_unless_saved(
        "Exported",
        network.message(
            "its loss does not shift the labels, and this data's labels are its inputs. "
            "Export a causal model that scores logits[:, :-1] on labels[:, 1:]."));
  }
  if (!info.class_weights.empty() && !program.signature.takes("sample_weight")) {
    refuse_unless_saved(
        "Exported",
        network.message("its loss cannot apply data.class_weights, since the graph does not take "
                        "the batch's sample_weight. Export a model that weighs its loss by that "
                        "argument, or set data.class_weights to null."));
  }
}

void DataAgreement::check_tokenizer(const DataModule& data) const {
  const auto* tokens = dynamic_cast<const HasTokenizer*>(&data);
  if (tokens == nullptr) return;
  const PretrainedBase& base = network_.manifest().pretrained;
  for (const auto& [id, word] : base.words) {
    const std::optional<std::string> own = tokens->text_of_token(id);
    if (!own || own->ends_with(word)) continue;
    return refuse_unless_saved(
        "Exported",
        network_.message(fmt::format(
            "data.tokenizer is not that of {}: the id {} means '{}' to the model, and '{}' in the "
            "data. Name the model's own, or set model.allow_other_tokenizer to true.",
            base.name_or_path, id, word, *own)));
  }
}

void DataAgreement::refuse_ignored(const Program& program, const Batch& batch) const {
  for (const std::string& name : omitted_) {
    const bool is_target = name == "labels" || name == "y" || name == "sample_weight";
    if (is_target || !batch.contains(name) || program.signature.takes(name)) continue;
    const at::Tensor values = batch.on_host(name);
    if (name == "token_type_ids" && !values.any().item<bool>()) continue;
    // Under a causal mask, no token sees the padding at its right.
    const bool is_causal = network_.program(Stage::fit).shifts_labels().value_or(false);
    if (name == "attention_mask" && (is_causal ? values.select(-1, 0) : values).all().item<bool>())
      continue;
    throw InputError(network_.message(fmt::format(
        "the data has {0}, which the model would use, but it was exported without. Export it again "
        "with {0} in the example batch.",
        name)));
  }
}

Batch DataAgreement::for_graph(Stage stage, Batch batch) const {
  const Program& program = network_.program(stage);
  // That a graph has no loss is the better message, and comes once it has run.
  const auto is_returned = [&](const char* name) { return program.output_named(name) != nullptr; };
  if (stage != Stage::fit || std::ranges::any_of(kLossNames, is_returned))
    refuse_ignored(program, batch);
  if (has_next_tokens_ && batch.contains("y")) {
    const at::Tensor tokens = batch["x"];
    batch.set("input_ids", tokens);
    if (program.signature.takes("attention_mask"))
      batch.set("attention_mask", at::ones_like(tokens));
    if (const std::optional<bool> shifts = program.shifts_labels())
      batch.set(program.labels_name(), *shifts ? tokens : batch["y"]);
  }
  for (const char* name : {"labels", "y"}) {
    if (!model_labels_.defined() || !batch.contains(name)) continue;
    const at::Tensor labels = batch[name];
    const at::Tensor own =
        model_labels_.to(labels.device(), /*non_blocking=*/true).take(labels.clamp_min(0));
    batch.set(name, at::where(labels.lt(0), labels, own));
  }
  return batch;
}

at::Tensor DataAgreement::in_order_of_data(const at::Tensor& scores) const {
  const bool has_classes = model_labels_.defined() && scores.is_floating_point() &&
                           scores.dim() == 2 && scores.size(1) == model_labels_.numel();
  return has_classes
             ? scores.index_select(1, model_labels_.to(scores.device(), /*non_blocking=*/true))
             : scores;
}

}  // namespace fulmen::detail
