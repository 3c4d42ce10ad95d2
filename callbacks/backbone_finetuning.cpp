#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/callbacks/backbone_finetuning.h>
#include <fulmen/callbacks/batch_norms.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/module.h>

namespace fulmen {
namespace {

constexpr const char* kBackboneGroup = "backbone";

std::shared_ptr<torch::nn::Module> submodule(const Module& module, const std::string& name) {
  const auto all = module.named_modules("", /*include_self=*/false);
  if (const auto* found = all.find(name)) return *found;
  throw OptionError("trainer.callbacks",
                    fmt::format("has BackboneFinetuning, but the model has no submodule '{}'. Set "
                                "that callback's 'backbone' to some of: {}.",
                                name, fmt::join(module.named_children().keys(), ", ")));
}

void hold_rate(Context& context, size_t optimizer, double rate) {
  const std::vector<GroupSettings> groups = context.group_settings(optimizer);
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].name == kBackboneGroup) context.hold_learning_rate(optimizer, group, rate);
  }
}

}  // namespace

void BackboneFinetuningOptions::describe(Schema& schema) {
  schema.field("unfreeze_backbone_at_epoch", unfreeze_backbone_at_epoch, "Counted from 0").min(0);
  schema
      .field("backbone_initial_ratio_lr", backbone_initial_ratio_lr,
             "The backbone's first rate, as a share of the head's")
      .min(0);
  schema.field("backbone_initial_lr", backbone_initial_lr, "Or that rate itself").min(0);
  schema.field("should_align", should_align, "Stop doubling at the head's rate");
  schema.field("train_bn", train_bn,
               "Train the backbone's batch norms from the start; if false, never");
  schema.field("verbose", verbose, "Report both rates in each epoch");
  schema.field("backbone", backbone, "The submodules that are the backbone, by name");
  schema.unsupported("lambda_func",
                     {"lightning.pytorch.callbacks.finetuning.multiplicative",
                      "pytorch_lightning.callbacks.finetuning.multiplicative"},
                     "Another function can be given in C++.");
  // Lightning's class never uses the first, and the second only in a message.
  schema.without_effect("initial_denom_lr");
  schema.without_effect("rounding");
}

BackboneFinetuning::BackboneFinetuning(const Options& options)
    : options_(checked(options, "BackboneFinetuning")) {
  if (options_.backbone.empty()) throw OptionError("backbone", "is empty. Name a submodule.");
  detail::warn_if_unused(options_.backbone_initial_lr && options_.backbone_initial_ratio_lr !=
                                                             Options().backbone_initial_ratio_lr,
                         "BackboneFinetuning's backbone_initial_ratio_lr",
                         "beside backbone_initial_lr");
  if (!options_.lambda_func) options_.lambda_func = Options().lambda_func;
}

void BackboneFinetuning::setup(Context& context, Stage stage) {
  if (stage != Stage::fit) return;
  rates_.clear();
  frozen_.clear();
  for (const std::string& name : options_.backbone) {
    const auto part = submodule(context.module(), name);
    for (const at::Tensor& parameter : part->parameters()) {
      if (parameter.is_floating_point() || parameter.is_complex())
        frozen_.push_back(parameter.set_requires_grad(false));
    }
    detail::for_each_batch_norm(*part, [&](torch::nn::Module& norm) {
      if (!options_.train_bn) norm.eval();
      for (const at::Tensor& own : norm.parameters()) {
        own.set_requires_grad(options_.train_bn);
        std::erase_if(frozen_, [&](const at::Tensor& other) { return other.is_same(own); });
      }
    });
  }
  context.add_group(kBackboneGroup, frozen_);
}

void BackboneFinetuning::on_train_epoch_start(Context& context) {
  if (context.current_epoch() < options_.unfreeze_backbone_at_epoch) return;
  for (const at::Tensor& parameter : frozen_) parameter.set_requires_grad(true);
  for (size_t optimizer = 0; optimizer < context.optimizer_count(); ++optimizer)
    set_rate(context, optimizer);
}

void BackboneFinetuning::set_rate(Context& context, size_t optimizer) {
  const double head_rate = context.group_settings(optimizer).front().lr;
  double rate =
      options_.backbone_initial_lr.value_or(head_rate * options_.backbone_initial_ratio_lr);
  if (rates_.contains(optimizer)) {
    rate = rates_[optimizer] * options_.lambda_func(context.current_epoch() + 1);
    if (options_.should_align) rate = std::min(rate, head_rate);
  }
  rates_[optimizer] = rate;
  hold_rate(context, optimizer, rate);
  if (options_.verbose)
    note(fmt::format("BackboneFinetuning: the rate is {:g}, and the backbone's {:g}.", head_rate,
                     rate));
}

// A schedule may lower the head's rate within an epoch.
void BackboneFinetuning::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                              int64_t /*index*/) {
  if (!options_.should_align || context.current_epoch() <= options_.unfreeze_backbone_at_epoch)
    return;
  context.later([&] {
    for (const auto& [optimizer, rate] : rates_) {
      if (optimizer >= context.optimizer_count()) continue;
      hold_rate(context, optimizer, std::min(rate, context.group_settings(optimizer).front().lr));
    }
  });
}

void BackboneFinetuning::on_train_end(Context& /*context*/) {
  if (!rates_.empty()) return;
  note(
      fmt::format("BackboneFinetuning: the backbone has stayed frozen, since it thaws in epoch {}.",
                  options_.unfreeze_backbone_at_epoch));
}

State BackboneFinetuning::state_dict() const {
  State state;
  for (const auto& [optimizer, rate] : rates_)
    state.set_number(fmt::format("lr.{}", optimizer), rate);
  return state;
}

void BackboneFinetuning::load_state_dict(const State& state) {
  rates_.clear();
  const State saved = state.part("lr");
  for (size_t optimizer = 0; optimizer < saved.tensors().size(); ++optimizer)
    rates_[optimizer] = saved.number(std::to_string(optimizer));
}

}  // namespace fulmen
