#include <fmt/format.h>
#include <fulmen/models/labels.h>
#include <fulmen/models/mlp.h>
#include <fulmen/optim/adam.h>

namespace fulmen {
namespace {

at::Tensor (*activation_named(const std::string& name))(const at::Tensor&) {
  if (name == "gelu") return [](const at::Tensor& x) { return at::gelu(x); };
  return name == "tanh" ? at::tanh : at::relu;
}

}  // namespace

void MlpOptions::describe(Schema& schema) {
  schema.field("sizes", sizes, "The widths of the input, each hidden layer and the output")
      .required()
      .min(1);
  schema.field("activation", activation, "Applied between layers").one_of({"relu", "tanh", "gelu"});
  schema.field("loss", loss, "For class labels, or for real targets")
      .one_of({"cross_entropy", "mse"});
}

Mlp::Mlp(const Options& options)
    : options_(checked(options, "model")), activation_(activation_named(options_.activation)) {
  const std::vector<int64_t>& sizes = options_.sizes;
  if (sizes.size() < 2) {
    throw OptionError("sizes",
                      "needs the input's width and the output's at least, as in [784, 10].");
  }
  const auto list = register_module("layers", std::make_shared<torch::nn::Module>("ModuleList"));
  for (size_t index = 0; index + 1 < sizes.size(); ++index) {
    layers_.emplace_back(sizes[index], sizes[index + 1]);
    list->register_module(std::to_string(index), layers_.back());
  }
}

at::Tensor Mlp::forward(const at::Tensor& input) {
  at::Tensor x = input.dim() == 1 ? input.unsqueeze(1) : input.flatten(1);
  if (x.size(1) != options_.sizes.front()) {
    throw OptionError(
        "model.sizes",
        fmt::format("starts with {}, but each sample of 'x' holds {} values. Make them equal.",
                    options_.sizes.front(), x.size(1)));
  }
  x = x.to(layers_.front()->weight.scalar_type());
  for (size_t index = 0; index + 1 < layers_.size(); ++index)
    x = activation_(layers_[index]->forward(x));
  return layers_.back()->forward(x);
}

at::Tensor Mlp::loss_of(const at::Tensor& output, const Batch& batch) const {
  const at::Tensor& target = batch["y"];
  const auto real_targets = [&] {
    if (target.numel() != output.numel()) {
      throw OptionError(
          "model.sizes",
          fmt::format("ends with {}, but each sample of 'y' holds {} values. Make them equal.",
                      output.size(1), target.numel() / target.size(0)));
    }
    return target.reshape_as(output).to(c10::promoteTypes(output.scalar_type(), at::kFloat));
  };
  if (options_.loss == "mse") return at::mse_loss(output, real_targets());
  // Otherwise the targets are class probabilities.
  const bool labels = target.numel() == output.size(0);
  if (labels && output.size(1) == 1) {
    throw OptionError("model.sizes",
                      "ends with 1, and one class leaves nothing to learn. End it with the number "
                      "of classes, or set loss to mse.");
  }
  if (labels)
    return at::cross_entropy_loss(output,
                                  detail::checked_labels(batch, output.size(1), "model.sizes"));
  return at::cross_entropy_loss(output, real_targets());
}

Loss Mlp::training_step(const Batch& batch, int64_t /*index*/) {
  const at::Tensor loss = loss_of(forward(batch["x"]), batch);
  log("train_loss", loss);
  return {loss, batch.size()};
}

void Mlp::evaluate(const Batch& batch, const std::string& split) {
  const at::Tensor output = forward(batch["x"]);
  const at::Tensor& target = batch["y"];
  log(split + "_loss", loss_of(output, batch), {.prog_bar = true});
  if (options_.loss == "cross_entropy" && target.numel() == batch.size()) {
    log(split + "_acc", detail::accuracy(output, target), {.prog_bar = true});
  }
}

void Mlp::validation_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "val"); }
void Mlp::test_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "test"); }

Batch Mlp::predict_step(const Batch& batch, int64_t /*index*/) {
  return {{"output", forward(batch["x"]).to(at::kFloat)}};
}

Optimizers Mlp::configure_optimizers() { return std::make_unique<Adam>(parameter_groups()); }

}  // namespace fulmen
