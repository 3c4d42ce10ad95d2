#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/refusal.h>
#include <fulmen/data/answer_data.h>
#include <fulmen/models/exported/data_agreement.h>
#include <fulmen/models/exported/exported.h>
#include <fulmen/models/exported/generation.h>
#include <fulmen/models/exported/network.h>
#include <fulmen/models/exported/packing.h>

#include <numeric>

namespace fulmen {
namespace {

std::string loss_name(const Batch& results) {
  for (const char* name : detail::kLossNames) {
    if (results.contains(name) && results[name].numel() == 1 && results[name].is_floating_point())
      return name;
  }
  return "";
}

std::string described(const Batch& results) {
  std::vector<std::string> parts;
  for (const auto& [name, tensor] : results) {
    if (parts.size() < 5)
      parts.push_back(fmt::format("'{}' [{}]", name, fmt::join(tensor.sizes(), ", ")));
  }
  return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, ", "));
}

// The name of the result that metrics score. Empty if there is none.
std::string scored_output(const Batch& results, const std::optional<std::string>& wanted) {
  if (std::string name = wanted.value_or("logits"); results.contains(name)) return name;
  const auto first = std::ranges::find_if(results, [](const Batch::Entry& entry) {
    return entry.second.dim() > 0 && entry.second.is_floating_point();
  });
  return wanted || first == results.end() ? "" : first->first;
}

// A metric of torchmetrics that fulmen lacks. Each batch gives its states as one vector of sums.
class MetricOfSums : public Metric {
 public:
  MetricOfSums(std::shared_ptr<detail::Network> network, std::string program)
      : network_(std::move(network)), program_(std::move(program)) {}

  void update(MetricState& state, const at::Tensor& sums,
              const at::Tensor& /*target*/) const override {
    state.add("sums", sums);
  }
  at::Tensor compute(const MetricState& state) const override {
    return network_->compute_metric(program_, state["sums"]).to(at::kDouble);
  }

 private:
  std::shared_ptr<detail::Network> network_;
  std::string program_;
};

// A causal language model of transformers gets its own input as labels, and shifts them itself.
bool are_unshifted_tokens(const Batch& batch, const std::string& name) {
  if (!batch.contains("input_ids") || batch["input_ids"].sizes() != batch[name].sizes())
    return false;
  const at::Tensor labels = batch.on_host(name);
  return labels.eq(batch.on_host("input_ids")).logical_or(labels.lt(0)).all().item<bool>();
}

int64_t labelled_tokens(const Batch& batch) {
  return batch.on_host("labels").ge(0).sum().item<int64_t>();
}

}  // namespace

void ExportedOptions::describe(Schema& schema) {
  schema.field("path", path, "A .pt2 file from torch.export.save, or from Python's fulmen.export")
      .required()
      .must_exist();
  schema.field("inputs", inputs,
               "The batch's name for an argument of the graph, as in {pixel_values: x}");
  scores.describe(schema);
  schema.field("metric_output", metric_output,
               "The graph's result that the metrics score; by default logits, or else the first");
  schema.field("metric_target", metric_target,
               "The batch's tensor that they compare it with; by default y or labels");
  schema.field("classes", classes,
               "The data's name for each output of a classifier; by default its id2label");
  schema.field("allow_baked_mode", allow_baked_mode,
               "Train and evaluate a plain archive in the one mode that it was saved in");
  schema.field("divide_by_full_window", divide_by_full_window,
               "Divide an epoch's short last window by accumulate_grad_batches, as Lightning does");
  schema.field("packing", packing,
               "Lay a batch's rows end to end, without padding, if the export has found that safe");
  schema.field("allow_other_tokenizer", allow_other_tokenizer,
               "Train on ids that mean other words than in the pretrained model's own tokenizer");
  generation.describe(schema);
}

Exported::Exported(const Options& options)
    : options_(checked(options, "model")),
      metrics_(options_.scores),
      network_(std::make_shared<detail::Network>(options_.path, *this, options_.inputs,
                                                 /*borrows=*/true)),
      agreement_(std::make_shared<detail::DataAgreement>(*network_, DataInfo(), options_.classes)) {
  detail::warn_if_unused((options_.metric_output || options_.metric_target) &&
                             !metrics_.has_any("train") && !metrics_.has_any("val"),
                         "model.metric_output or metric_target", "without metrics");
}

void Exported::configure_for_data(const DataInfo& info) {
  metrics_.configure_for_data(info);
  weighs_tokens_ = info.weighs_tokens && !network_->manifest().logs_itself;
  has_classes_ = !info.classes.empty();
  agreement_ = std::make_shared<detail::DataAgreement>(*network_, info, options_.classes);
}

const detail::PretrainedBase& Exported::pretrained_base() const {
  return network_->manifest().pretrained;
}

void Exported::setup(Context& context, Stage stage) {
  has_trainer_ = true;
  check_mode(context, stage == Stage::fit);
  // `on_train_start` checks this too, but by then the run's folder has been made.
  if (stage == Stage::fit && network_->baked_mode_problem(/*is_training=*/false) &&
      context.options().limit_val_batches.value() > 0 && !context.data().val_dataloaders().empty())
    check_mode(context, /*is_training=*/false);
  const std::string& precision = context.options().precision;
  network_->prepare(context.options().plugins.empty() &&
                    (precision == "32-true" || precision == "O0" || precision == "O1" ||
                     precision.ends_with("-mixed")));
  if (!options_.allow_other_tokenizer) agreement_->check_tokenizer(context.data());
  prepare_generation(context, stage);
}

void Exported::prepare_generation(Context& context, Stage stage) {
  auto* answers = dynamic_cast<detail::AnswerData*>(&context.data());
  generator_.reset();
  answer_end_.reset();
  if (answers == nullptr && !agreement_->has_next_tokens()) return;
  const detail::Manifest& manifest = network_->manifest();
  if (answers != nullptr && manifest.is_encoder_decoder) answers->serve_encoder_decoder();
  if (answers != nullptr) answer_end_ = answers->answer_end();
  if (manifest.generation) {
    generator_ = std::make_shared<detail::Generator>(*network_, options_.generation);
  } else if (stage == Stage::predict && answers != nullptr) {
    note(network_->message(
        "it has no graphs that generate, so the predictions are its own graph's results. Export "
        "the language model itself again, with nothing around it. If that warns, write a folder "
        "with 'fulmen export', and generate in Python."));
  }
}

void Exported::teardown(Context& /*context*/, Stage /*stage*/) {
  has_trainer_ = false;
  network_->prepare(/*keeps_types=*/false);
}

std::vector<at::Tensor> Exported::autocast_weights() const { return network_->autocast_weights(); }

const std::vector<std::string>& Exported::classes() const {
  return options_.classes.empty() ? network_->manifest().classes : options_.classes;
}

void Exported::check_mode(const Context& context, bool is_training) const {
  const std::optional<std::string> problem = network_->baked_mode_problem(is_training);
  if (!problem || options_.allow_baked_mode) return;
  if (context.stage() != Stage::fit) throw InputError(*problem);
  detail::refuse_unless_saved("Exported", *problem);
}

void Exported::log_metrics(Stage stage, Batch results, const Batch& batch,
                           const std::string& split) {
  const c10::NoGradGuard no_grad;
  const std::string returned = described(results);
  // A step that returns only its loss has a graph for prediction beside it.
  if (scored_output(results, options_.metric_output).empty() &&
      network_->manifest().steps.contains(Stage::predict)) {
    stage = Stage::predict;
    results = network_->run(stage, agreement_->for_graph(stage, batch)).tensors;
  }
  const std::string scored = scored_output(results, options_.metric_output);
  if (scored.empty()) {
    throw OptionError(
        options_.metric_output ? "model.metric_output" : "model.metrics",
        fmt::format("needs {}, but the graph returns {}. Export a model that returns it too.",
                    options_.metric_output ? "'" + *options_.metric_output + "'" : "its output",
                    returned));
  }
  const std::string name =
      options_.metric_target.value_or(batch.contains("labels") ? "labels" : "y");
  at::Tensor output = agreement_->in_order_of_data(results[scored]);
  at::Tensor target = batch[name];
  if (output.dim() == 3 && are_unshifted_tokens(batch, name)) {
    output = output.slice(1, 0, -1);
    target = target.slice(1, 1);
  }
  metrics_.log(*this, split, output, target,
               network_->program(stage).output_named(scored)->is_probability);
}

void Exported::log_as_in_python(Stage stage, const Batch& results) {
  for (const detail::Manifest::LoggedValue& logged : network_->manifest().steps.at(stage).logs) {
    const at::Tensor& value = results[logged.output];
    LogOptions options = logged.options;
    if (!logged.weight.empty()) options.batch_size = results[logged.weight].item<int64_t>();
    if (logged.metric) {
      log(logged.name, logged.metric, value, results[logged.target], options);
    } else if (!logged.metric_program.empty()) {
      log(logged.name, MetricOfSums(network_, logged.metric_program), value, value, options);
    } else {
      log(logged.name, value, options);
    }
  }
}

double Exported::weight_of_loss(Stage stage, const Batch& batch,
                                std::vector<at::Tensor> terms) const {
  if (!terms.empty() && !terms.front().is_cpu() && network_->program(stage).graph_of_terms)
    terms =
        network_->loss_terms_on_host(stage, agreement_->for_graph(stage, detail::on_host(batch)));
  // Counting on a GPU makes the host wait. A batch that is the whole step needs no weight anyway.
  const bool is_alone = stage == Stage::fit && has_trainer_ && context().world_size() == 1 &&
                        context().accumulate_grad_batches() == 1;
  if (!terms.empty() && (!is_alone || terms.front().is_cpu())) {
    if (const auto weight = network_->program(stage).loss_terms.value().weight(terms))
      return *weight;
  }
  return static_cast<double>(weighs_tokens_ ? labelled_tokens(batch) : batch.size());
}

Batch Exported::packed(Stage stage, const Batch& batch) const {
  const auto& programs = network_->manifest().packed;
  if (!options_.packing || !programs.contains(stage)) return {};
  const auto tensor = [&](const std::string& argument) {
    const std::string name =
        options_.inputs.contains(argument) ? options_.inputs.at(argument) : argument;
    return batch.contains(name) ? batch.on_host(name) : at::Tensor();
  };
  if (!tensor("input_ids").defined() || !tensor("labels").defined()) return {};
  // The mask is quadratic in the width. A GPU's attention also computes what that hides.
  const int64_t width = batch.begin()->second.is_cpu() ? 4096 : 512;
  const Batch rows =
      detail::packed_rows(tensor("input_ids"), tensor("labels"), tensor("attention_mask"), width);
  return !rows.empty() && network_->takes(programs.at(stage), rows) ? rows : Batch();
}

Loss Exported::run_step(Stage stage, const Batch& given, const std::string& split) {
  const detail::Manifest& manifest = network_->manifest();
  if (!manifest.steps.contains(stage))
    throw detail::MissingStep(*this, stage == Stage::test ? "test_step" : "validation_step");
  const bool has_metrics =
      metrics_.has_any(split) ||
      std::ranges::any_of(manifest.steps.at(stage).logs,
                          [](const auto& logged) { return logged.metric != nullptr; });
  const Batch whole = agreement_->for_graph(stage, given);
  const Batch rows = has_metrics ? Batch() : packed(stage, given);
  const auto [results, terms] =
      rows.empty() ? network_->run(stage, whole, /*needs_only_scalars=*/!has_metrics)
                   : network_->run(manifest.packed.at(stage), rows, /*needs_only_scalars=*/true);
  const std::string name = loss_name(results);
  if (name.empty() && (stage == Stage::fit || !manifest.logs_itself)) {
    throw InputError(network_->message(fmt::format(
        "the graph returns {}, and no loss. Export a model that returns one number, or a dict with "
        "'loss'. Python's fulmen.export can add a loss to it.",
        described(results))));
  }
  // Lightning gives each batch of a window the same weight.
  const Loss loss(name.empty() ? at::Tensor() : results[name],
                  manifest.logs_itself ? 1 : weight_of_loss(stage, given, terms));
  if (manifest.logs_itself) {
    log_as_in_python(stage, results);
  } else {
    // A batch_size is a whole number, and a sum of class weights is not.
    constexpr double kParts = 1 << 24;
    const LogOptions options{.prog_bar = stage != Stage::fit,
                             .batch_size = std::llround(loss.weight * kParts)};
    for (const auto& [key, value] : results) {
      if (key == name || (value.dim() == 0 && !key.starts_with("output")))
        log(split + "_" + (key == name ? "loss" : key), value, options);
    }
  }
  if (metrics_.has_any(split)) log_metrics(stage, results, given, split);
  return loss;
}

Loss Exported::training_step(const Batch& batch, int64_t index) {
  Loss loss = run_step(Stage::fit, batch, "train");
  if (!options_.divide_by_full_window || !has_trainer_) return loss;
  const int64_t window = context().accumulate_grad_batches();
  if (const int64_t left = context().num_batches() - index + index % window;
      left > 0 && left < window)
    loss.value = loss.value.mul(static_cast<double>(left) / static_cast<double>(window));
  return loss;
}

void Exported::validation_step(const Batch& batch, int64_t /*index*/) {
  run_step(Stage::validate, batch, "val");
}

void Exported::test_step(const Batch& batch, int64_t /*index*/) {
  run_step(Stage::test, batch, "test");
}

Batch Exported::predict_step(const Batch& batch, int64_t index) {
  if (generator_ && answer_end_)
    return {{"answer", generator_->answer(batch.on_host("input_ids"), *answer_end_, index)}};
  if (generator_ && batch.size() == 1 && !batch.contains("y")) {
    const at::Tensor prompt = batch.on_host("x");
    return {{"tokens", at::cat({prompt, generator_->answer(prompt, {}, index)}, 1)}};
  }
  if (!network_->manifest().steps.contains(Stage::predict))
    throw detail::MissingStep(*this, "predict_step");
  const Batch results = network_->predict(agreement_->for_graph(Stage::predict, batch));
  const std::string scores = has_classes_ ? scored_output(results, std::nullopt) : "";
  Batch rows;
  for (auto [name, value] : results) {
    if (value.dim() == 0) continue;
    if (c10::isReducedFloatingType(value.scalar_type())) value = value.to(at::kFloat);
    if (name == scores) {
      value = agreement_->in_order_of_data(value);
      // The name tells the writer of predictions to take them as they are.
      if (network_->program(Stage::predict).output_named(name)->is_probability)
        name = "probabilities";
    }
    rows.set(name, value);
  }
  return rows.empty() ? results : rows;
}

std::vector<detail::FixedOption> Exported::fixed_options() const {
  uint64_t sum = 0;
  for (const auto& [stage, step] : network_->manifest().steps)
    sum += network_->program(stage).checksum;
  return {{"path", fmt::format("{:016x}", sum), detail::FixedOption::Kind::content}};
}

Optimizers Exported::configure_optimizers() {
  throw InputError(network_->message(
      "a graph has no optimizer. Add an 'optimizer' section to the config, or use the config "
      "that the export has written beside the archive, if that has one."));
}

std::vector<ParameterGroup> Exported::parameter_groups() {
  const auto& listed = network_->manifest().groups;
  if (listed.empty()) return Module::parameter_groups();
  auto others = named_parameters();
  std::vector<ParameterGroup> groups;
  for (const auto& [names, lr, weight_decay] : listed) {
    ParameterGroup& group = groups.emplace_back(ParameterGroup{{}, lr, weight_decay});
    for (const std::string& name : names) {
      if (!others.contains(name))
        throw InputError(
            network_->message("its list of parameters is damaged. Export the model again."));
      group.parameters.push_back(others[name]);
    }
  }
  // Parameters that a callback has added, such as LoRA's, join the first group.
  std::unordered_set<std::string> exported;
  for (const auto& input : network_->program(Stage::fit).inputs) exported.insert(input.name);
  for (const auto& item : others) {
    if (!exported.contains(item.key())) groups.front().parameters.push_back(item.value());
  }
  return groups;
}

void Exported::check_last_batch(Stage stage, const DataLoader& loader,
                                const Context& context) const {
  const auto& dataset = loader.dataset();
  if (!dataset || loader.options().drop_last) return;
  const int64_t left = dataset->size() % (loader.options().batch_size * context.world_size());
  if (left == 0) return;
  std::vector<int64_t> rows(std::max<int64_t>(left / context.world_size(), 1));
  std::iota(rows.begin(), rows.end(), 0);
  network_->check(stage, agreement_->for_graph(stage, dataset->load(rows, 0)),
                  stage == Stage::fit
                      ? "an epoch's last batch, which the data's drop_last would leave out"
                      : "the last batch of the validation data");
}

void Exported::on_train_start(Context& context) {
  const auto& steps = network_->manifest().steps;
  const TrainerOptions& options = context.options();
  if (context.has_validation()) check_mode(context, /*is_training=*/false);
  // Otherwise a graph for one batch size would fail only at the end of an epoch.
  if (network_->program(Stage::fit).signature.needs_many_samples()) {
    const std::optional<DataLoader> loader = context.data().train_dataloader();
    const int64_t batches = context.num_batches();
    const bool ends_sooner =
        context.planned_steps().value_or(batches) * options.accumulate_grad_batches < batches;
    if (loader && !ends_sooner && batches * context.world_size() >= loader->size())
      check_last_batch(Stage::fit, *loader, context);
  }
  if (context.has_validation() && steps.contains(Stage::validate) &&
      network_->program(Stage::validate).signature.needs_many_samples()) {
    for (const DataLoader& loader : context.data().val_dataloaders()) {
      if (detail::limited_batches(options.limit_val_batches, loader.size(), "limit_val_batches") ==
          loader.size())
        check_last_batch(Stage::validate, loader, context);
    }
  }
}

}  // namespace fulmen
