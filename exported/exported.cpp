#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/refusal.h>
#include <fulmen/exported/exported.h>
#include <fulmen/exported/network.h>

#include <numeric>

namespace fulmen {
namespace {

// transformers puts the loss first when it returns a tuple.
std::string loss_name(const Batch& results) {
  for (const char* name : {"loss", "output", "output.0"}) {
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

at::Tensor scored_output(const Batch& results, const std::optional<std::string>& wanted) {
  if (const std::string name = wanted.value_or("logits"); results.contains(name))
    return results[name];
  const auto first = std::ranges::find_if(results, [](const Batch::Entry& entry) {
    return entry.second.dim() > 0 && entry.second.is_floating_point();
  });
  return wanted || first == results.end() ? at::Tensor() : first->second;
}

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
}

Exported::Exported(const Options& options)
    : options_(checked(options, "model")),
      metrics_(options_.scores),
      network_(std::make_shared<detail::Network>(options_.path, *this, options_.inputs)) {
  detail::warn_if_unused((options_.metric_output || options_.metric_target) &&
                             !metrics_.has_any("train") && !metrics_.has_any("val"),
                         "model.metric_output or metric_target", "without metrics");
}

void Exported::configure_for_data(const DataInfo& info) {
  metrics_.configure_for_data(info);
  weighs_tokens_ = info.weighs_tokens && !network_->manifest().logs_itself;
  const std::vector<std::string> names = network_->program(Stage::fit).signature.argument_names();
  const bool takes_weights = std::ranges::any_of(names, [&](const std::string& name) {
    return (options_.inputs.contains(name) ? options_.inputs.at(name) : name) == "sample_weight";
  });
  if (info.class_weights.empty() || takes_weights) return;
  detail::refuse_unless_saved(
      "Exported", network_->message(
                      "its loss cannot apply data.class_weights, since the graph does not take the "
                      "batch's sample_weight. Export a model that weighs its loss by that "
                      "argument, or set data.class_weights to null."));
}

void Exported::log_metrics(const Batch& results, const Batch& batch, const std::string& split) {
  const c10::NoGradGuard no_grad;
  at::Tensor output = scored_output(results, options_.metric_output);
  // A step that returns only its loss has a graph for prediction beside it.
  if (!output.defined() && network_->manifest().steps.contains(Stage::predict))
    output = scored_output(network_->run(Stage::predict, batch), options_.metric_output);
  if (!output.defined()) {
    throw OptionError(
        options_.metric_output ? "model.metric_output" : "model.metrics",
        fmt::format("needs {}, but the graph returns {}. Export a model that returns it too.",
                    options_.metric_output ? "'" + *options_.metric_output + "'" : "its output",
                    described(results)));
  }
  const std::string name =
      options_.metric_target.value_or(batch.contains("labels") ? "labels" : "y");
  at::Tensor target = batch[name];
  if (output.dim() == 3 && are_unshifted_tokens(batch, name)) {
    output = output.slice(1, 0, -1);
    target = target.slice(1, 1);
  }
  metrics_.log(*this, split, output, target);
}

at::Tensor Exported::run_step(Stage stage, const Batch& batch, const std::string& split) {
  const detail::Manifest& manifest = network_->manifest();
  if (!manifest.steps.contains(stage))
    throw detail::MissingStep(*this, stage == Stage::test ? "test_step" : "validation_step");
  const Batch results =
      network_->run(stage, batch, /*needs_only_scalars=*/!metrics_.has_any(split));
  const std::string loss = loss_name(results);
  if (loss.empty() && (stage == Stage::fit || !manifest.logs_itself)) {
    throw InputError(network_->message(fmt::format(
        "the graph returns {}, and no loss. Export a model that returns one number, or a dict with "
        "'loss'. Python's fulmen.export can add a loss to it.",
        described(results))));
  }
  if (manifest.logs_itself) {
    for (const auto& [output, name, options] : manifest.steps.at(stage).logs)
      log(name, results[output], options);
  } else {
    LogOptions options{.prog_bar = stage != Stage::fit};
    if (weighs_tokens_) options.batch_size = labelled_tokens(batch);
    for (const auto& [name, value] : results) {
      if (name == loss || (value.dim() == 0 && !name.starts_with("output")))
        log(split + "_" + (name == loss ? "loss" : name), value, options);
    }
  }
  if (metrics_.has_any(split)) log_metrics(results, batch, split);
  return loss.empty() ? at::Tensor() : results[loss];
}

Loss Exported::training_step(const Batch& batch, int64_t /*index*/) {
  const at::Tensor loss = run_step(Stage::fit, batch, "train");
  // Lightning gives each batch of a window the same weight.
  if (network_->manifest().logs_itself) return loss;
  return {loss, weighs_tokens_ ? labelled_tokens(batch) : batch.size()};
}

void Exported::validation_step(const Batch& batch, int64_t /*index*/) {
  run_step(Stage::validate, batch, "val");
}

void Exported::test_step(const Batch& batch, int64_t /*index*/) {
  run_step(Stage::test, batch, "test");
}

Batch Exported::predict_step(const Batch& batch, int64_t /*index*/) {
  if (!network_->manifest().steps.contains(Stage::predict))
    throw detail::MissingStep(*this, "predict_step");
  const Batch results = network_->run(Stage::predict, batch);
  Batch rows;
  for (const auto& [name, value] : results) {
    if (value.dim() > 0)
      rows.set(name,
               c10::isReducedFloatingType(value.scalar_type()) ? value.to(at::kFloat) : value);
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
      "a graph has no optimizer. Add an 'optimizer' section to the config. For a LightningModule, "
      "fulmen.export has written one to a .yaml file beside the archive."));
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
  network_->check(stage, dataset->load(rows, 0),
                  stage == Stage::fit
                      ? "an epoch's last batch, which the data's drop_last would leave out"
                      : "the last batch of the validation data");
}

void Exported::on_train_start(Context& context) {
  const auto& steps = network_->manifest().steps;
  const TrainerOptions& options = context.options();
  if (c10::isReducedFloatingType(network_->weight_type()) &&
      (options.precision == "32-true" || options.precision.ends_with("-mixed")) &&
      options.plugins.empty()) {
    warn(
        network_->message("its weights have 16 bits, and are trained as such, which loses small "
                          "updates. Export the model in float32."));
  }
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
