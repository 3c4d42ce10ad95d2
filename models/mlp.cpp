#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <fulmen/core/refusal.h>
#include <fulmen/models/labels.h>
#include <fulmen/models/mlp.h>
#include <fulmen/optim/adam.h>

namespace fulmen {
namespace {

at::Tensor (*activation_named(const std::string& name))(const at::Tensor&) {
  if (name == "gelu") return [](const at::Tensor& x) { return at::gelu(x); };
  return name == "tanh" ? at::tanh : at::relu;
}

// Whether the classes are called 0, 1, 2 and so on, and so may as well be taken for numbers.
bool has_labels_for_names(const DataInfo& info) {
  for (size_t label = 0; label < info.classes.size(); ++label) {
    if (info.classes[label] != std::to_string(label)) return false;
  }
  return info.class_weights.empty();
}

void check_input_size(const std::vector<int64_t>& sizes, int64_t values) {
  if (values == sizes.front()) return;
  throw OptionError(
      "model.sizes",
      fmt::format("starts with {}, but each sample of 'x' holds {} values. Make them equal.",
                  sizes.front(), values));
}

}  // namespace

void MlpOptions::describe(Schema& schema) {
  schema
      .field("sizes", sizes,
             "The widths of the input, each hidden layer and the output; or use hidden_sizes")
      .min(1);
  schema
      .field("hidden_sizes", hidden_sizes,
             "The hidden layers alone, for data that tells the other two; by default [100]")
      .min(1);
  schema.field("activation", activation, "Applied between layers").one_of({"relu", "tanh", "gelu"});
  schema.field("loss", loss, "auto is mse if the data says that its target is a real number")
      .one_of({"auto", "cross_entropy", "mse"});
  scores.describe(schema);
}

Mlp::Mlp(const Options& options)
    : options_(checked(options, "model")),
      activation_(activation_named(options_.activation)),
      metrics_(options_.scores),
      is_regression_(options_.loss == "mse") {
  if (options_.sizes.empty()) return;
  if (options_.hidden_sizes)
    throw OptionError("hidden_sizes", "is set beside sizes. Keep one of the two.");
  build(options_.sizes);
}

void Mlp::configure_for_data(const DataInfo& info) {
  metrics_.configure_for_data(info);
  const int64_t inputs = c10::multiply_integers(info.input_shape);
  if (layers_.empty()) {
    if (info.input_shape.empty() || (info.classes.empty() && !info.is_regression)) {
      throw OptionError("model.sizes",
                        "is required, since this data does not tell its sizes. Set it to the "
                        "widths of the input, each hidden layer and the output.");
    }
    std::vector<int64_t> sizes = options_.hidden_sizes.value_or(std::vector<int64_t>{100});
    sizes.insert(sizes.begin(), inputs);
    sizes.push_back(info.is_regression || is_regression_ ? 1 : std::ssize(info.classes));
    build(sizes);
    if (!info.input_ranks.empty()) {
      const at::Tensor first = layers_.front()->weight.detach();
      first.copy_(first.index_select(1, at::tensor(info.input_ranks)));
    }
  }
  const int64_t outputs = options_.sizes.back();
  if (options_.loss == "auto") is_regression_ = info.is_regression && outputs == 1;
  if (!info.input_shape.empty()) check_input_size(options_.sizes, inputs);
  if (is_regression_ && !info.classes.empty()) {
    const std::string problem =
        "is mse, but the data's target is a class. Leave it out, or set data.task to regression.";
    if (!has_labels_for_names(info)) throw OptionError("model.loss", problem);
    detail::refuse_unless_saved("mse", "model.loss " + problem);
  }
  if (!is_regression_) detail::check_class_count(info, outputs, "model.sizes");
  class_weights_ = at::Tensor();
  if (info.class_weights.empty()) return;
  class_weights_ = at::tensor(info.class_weights, at::kDouble);
  class_weights_ = at::constant_pad_nd(class_weights_, {0, outputs - class_weights_.numel()}, 1);
}

void Mlp::build(const std::vector<int64_t>& sizes) {
  if (sizes.size() < 2) {
    throw OptionError("sizes",
                      "needs the input's width and the output's at least, as in [784, 10].");
  }
  options_.sizes = sizes;
  const auto list = register_module("layers", std::make_shared<torch::nn::Module>("ModuleList"));
  for (size_t index = 0; index + 1 < sizes.size(); ++index) {
    layers_.emplace_back(sizes[index], sizes[index + 1]);
    list->register_module(std::to_string(index), layers_.back());
  }
}

at::Tensor Mlp::forward(const at::Tensor& input) {
  if (layers_.empty())
    throw Error("this Mlp has no layers yet. Set its sizes, or call a Trainer with it first.");
  at::Tensor x = input.dim() == 1 ? input.unsqueeze(1) : input.flatten(1);
  check_input_size(options_.sizes, x.size(1));
  x = x.to(layers_.front()->weight.scalar_type());
  for (size_t index = 0; index + 1 < layers_.size(); ++index)
    x = activation_(layers_[index]->forward(x));
  return layers_.back()->forward(x);
}

std::optional<detail::Labels> Mlp::labels_in(const Batch& batch, const at::Tensor& output) const {
  if (is_regression_ || batch["y"].numel() != output.size(0)) return std::nullopt;
  if (output.size(1) == 1) {
    throw OptionError("model.sizes",
                      "ends with 1, and one class leaves nothing to learn. End it with the number "
                      "of classes, or set loss to mse.");
  }
  return detail::Labels(batch, output.size(1), "model.sizes");
}

at::Tensor Mlp::loss_on_numbers(const at::Tensor& output, const at::Tensor& target) const {
  if (target.numel() != output.numel()) {
    throw OptionError(
        "model.sizes",
        fmt::format("ends with {}, but each sample of 'y' holds {} values. Make them equal.",
                    output.size(1), target.numel() / target.size(0)));
  }
  const at::Tensor numbers =
      target.reshape_as(output).to(c10::promoteTypes(output.scalar_type(), at::kFloat));
  return is_regression_ ? at::mse_loss(output, numbers) : at::cross_entropy_loss(output, numbers);
}

Loss Mlp::training_step(const Batch& batch, int64_t /*index*/) {
  const at::Tensor output = forward(batch["x"]);
  Loss loss;
  if (const auto labels = labels_in(batch, output)) {
    loss = labels->training_loss(*this, output, class_weights_);
  } else {
    loss = {loss_on_numbers(output, batch["y"]), batch.size()};
    log("train_loss", loss.value);
  }
  metrics_.log(*this, "train", output, batch["y"]);
  return loss;
}

void Mlp::evaluate(const Batch& batch, const std::string& split) {
  const at::Tensor output = forward(batch["x"]);
  if (const auto labels = labels_in(batch, output)) {
    labels->log_scores(*this, output, split);
  } else {
    log(split + "_loss", loss_on_numbers(output, batch["y"]), {.prog_bar = true});
  }
  metrics_.log(*this, split, output, batch["y"]);
}

void Mlp::validation_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "val"); }
void Mlp::test_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "test"); }

Batch Mlp::predict_step(const Batch& batch, int64_t /*index*/) {
  return {{"output", forward(batch["x"]).to(at::kFloat)}};
}

Optimizers Mlp::configure_optimizers() { return std::make_unique<Adam>(parameter_groups()); }

}  // namespace fulmen
