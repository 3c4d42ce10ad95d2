#include <ATen/autocast_mode.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/linear.h>
#include <fulmen/backend/linear_layers.h>
#include <fulmen/callbacks/lora.h>
#include <fulmen/callbacks/lora_targets.h>
#include <fulmen/callbacks/lora_weights.h>
#include <fulmen/callbacks/tensor_reads.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/module.h>
#include <fulmen/trainer/transposed_linear.h>

namespace fulmen {
namespace {

using detail::LoraAdapter;

// By the address of the layer's weight, since a layer may pass a transposed view of it.
using ActiveAdapters = std::unordered_map<const void*, LoraAdapter*>;
thread_local ActiveAdapters active_adapters;

LoraAdapter* adapter_of(const at::Tensor& weight) {
  if (!weight.has_storage()) return nullptr;
  const auto found = active_adapters.find(weight.const_data_ptr());
  return found != active_adapters.end() ? found->second : nullptr;
}

[[noreturn]] void refuse_layer(const std::string& name, std::string_view problem) {
  throw InputError(detail::printable(fmt::format(
      "Lora.target_modules names '{}', {}. Leave it out, or list it in modules_to_save.", name,
      problem)));
}

at::Tensor adapted_layer(const detail::LinearCall& call) {
  LoraAdapter* adapter = adapter_of(call.matrix);
  if (adapter == nullptr) return call.usual();
  if (call.matrix.numel() != adapter->weight.numel())
    refuse_layer(adapter->name, "whose weight the model uses in parts");
  const at::Tensor expected = adapter->is_transposed ? adapter->weight.t() : adapter->weight;
  if (const at::Tensor given = call.weight();
      given.sizes() != expected.sizes() || given.strides() != expected.strides()) {
    throw InputError(fmt::format("the weight of '{}' is {}. Set Lora's fan_in_fan_out to {}.",
                                 adapter->name, adapter->is_transposed ? "[out, in]" : "[in, out]",
                                 !adapter->is_transposed));
  }
  ++adapter->uses;
  const bool drops = adapter->dropout > 0 && adapter->layer->is_training();
  // As in peft, the adapters of a 16-bit base are float32.
  const bool autocasts = at::autocast::is_autocast_enabled(call.input.device().type());
  const at::Tensor input = at::dropout(autocasts ? call.input : call.input.to(adapter->a.dtype()),
                                       adapter->dropout, drops);
  at::Tensor result =
      detail::fast_linear(call.input, call.weight(), call.bias,
                          {adapter->a, adapter->b, adapter->scaling, drops ? input : at::Tensor()});
  if (result.defined()) return result;
  result = call.usual();
  const at::Tensor change = at::linear(at::linear(input, adapter->a), adapter->b);
  return (result + change * adapter->scaling).to(result.scalar_type());
}

void checked_embedding(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                       torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_once(detail::kLoraKey);
  const c10::IValue& weight = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  if (const LoraAdapter* adapter = adapter_of(weight.toTensor()))
    refuse_layer(adapter->name, "which is an embedding, not a linear layer");
  op.callBoxed(stack);
}

struct LoraKernels {
  detail::LinearKernels<detail::kLoraKey, adapted_layer> layers;
  detail::Registration embeddings{detail::kLoraKey, {"embedding"}, checked_embedding};
};

void count_read(const at::Tensor& tensor) {
  if (LoraAdapter* adapter = tensor.defined() ? adapter_of(tensor) : nullptr) ++adapter->reads;
}

// The one that an earlier Trainer call has added, or else a new one.
at::Tensor adapter_matrix(torch::nn::Module& layer, const char* name, at::IntArrayRef shape,
                          double bound, c10::Device device) {
  if (const auto parts = layer.named_children(); parts.contains(name))
    return parts[name]->parameters().front().set_requires_grad(true);
  const at::Tensor values = bound > 0 ? at::empty(shape).uniform_(-bound, bound) : at::zeros(shape);
  return layer.register_module(name, std::make_shared<torch::nn::Module>())
      ->register_parameter("weight", values.to(device));
}

// peft loads only what is listed, and training also changes tied weights and running statistics.
void list_other_changing_modules(const torch::nn::Module& model, std::vector<std::string>& listed) {
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    const std::string& name = item.key();
    const bool is_covered = name.ends_with(".lora_A") || name.ends_with(".lora_B") ||
                            std::ranges::any_of(listed, [&](const std::string& other) {
                              return name == other || name.starts_with(other + ".");
                            });
    const bool changes =
        item.value()->named_buffers(/*recurse=*/false).contains("running_mean") ||
        std::ranges::any_of(item.value()->parameters(/*recurse=*/false), [](const at::Tensor& own) {
          return own.defined() && own.requires_grad();
        });
    if (changes && !is_covered) listed.push_back(name);
  }
}

void refuse_missing_head(const Lora::Options& options) {
  if (!options.modules_to_save.empty() || detail::head_names(options.task_type).empty()) return;
  throw InputError(
      "Lora.task_type asks for a head to be trained, but no module has one of "
      "transformers' names for it. Name it in modules_to_save.");
}

}  // namespace

void LoraOptions::describe(Schema& schema) {
  schema
      .field("target_modules", target_modules,
             "The linear layers to adapt: patterns of their names' ends; one regular expression; "
             "or all-linear")
      .required();
  schema.field("r", r, "The adapters' rank").min(1);
  schema.field("lora_alpha", lora_alpha, "An adapter's output is multiplied by lora_alpha / r")
      .above(0);
  schema.field("lora_dropout", lora_dropout, "Dropout on an adapter's input").min(0).below(1);
  schema.field("modules_to_save", modules_to_save,
               "Modules that are trained whole, such as a head");
  schema.field("fan_in_fan_out", fan_in_fan_out,
               "The layers' weights are [in, out]; for an exported model this is found out");
  schema.unsupported("bias", {"none"}, "Biases stay frozen. Leave it out.");
  schema
      .field("task_type", task_type,
             "SEQ_CLS, TOKEN_CLS and QUESTION_ANS also train the model's head, as in peft")
      .one_of({"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "CAUSAL_LM", "SEQ_2_SEQ_LM",
               "FEATURE_EXTRACTION"});
}

Lora::Lora(const Options& options) : options_(checked(options, "Lora")) {}

void Lora::add_adapter(const std::string& name, torch::nn::Module& layer) {
  const at::Tensor weight = layer.named_parameters(/*recurse=*/false)["weight"];
  const bool is_transposed =
      options_.fan_in_fan_out || dynamic_cast<detail::TransposedLinear*>(&layer) != nullptr;
  const int64_t in = weight.size(is_transposed ? 0 : 1);
  const int64_t out = weight.size(is_transposed ? 1 : 0);
  const double bound = 1 / std::sqrt(static_cast<double>(in));
  adapters_.push_back({name, &layer, weight,
                       adapter_matrix(layer, "lora_A", {options_.r, in}, bound, weight.device()),
                       adapter_matrix(layer, "lora_B", {out, options_.r}, 0, weight.device()),
                       is_transposed, options_.lora_alpha / static_cast<double>(options_.r),
                       options_.lora_dropout});
}

void Lora::setup(Context& context, Stage stage) {
  static const LoraKernels kKernels;
  context_ = &context;
  adapters_.clear();
  saved_modules_.clear();
  is_checked_ = stage != Stage::fit;
  std::unordered_map<const void*, int> name_counts;
  for (const at::Tensor& parameter : context.module().parameters()) {
    parameter.set_requires_grad(false);
    ++name_counts[parameter.unsafeGetTensorImpl()];
  }
  detail::LoraTargets targets(options_.target_modules);
  detail::NamePatterns saved(options_.modules_to_save);
  detail::NamePatterns heads(detail::head_names(options_.task_type));
  for (const auto& item : context.module().named_modules("", /*include_self=*/false)) {
    const std::string& name = item.key();
    if (name.ends_with(".lora_A") || name.ends_with(".lora_B")) continue;
    if (!saved_modules_.empty() && name.starts_with(saved_modules_.back() + ".")) continue;
    if (detail::ends_with_pattern(saved, name) || detail::ends_with_pattern(heads, name)) {
      saved_modules_.push_back(name);
      for (const at::Tensor& parameter : item.value()->parameters())
        parameter.set_requires_grad(true);
      continue;
    }
    // A pattern with a star also matches norms, and the modules that hold the layers.
    const auto own = item.value()->named_parameters(/*recurse=*/false);
    const at::Tensor* weight = own.find("weight");
    if (weight == nullptr || weight->dim() != 2) continue;
    const bool is_tied = name_counts[weight->unsafeGetTensorImpl()] > 1;
    if (!targets.matches(name, *item.value(), is_tied)) continue;
    if (is_tied) refuse_layer(name, "whose weight is tied to another layer's");
    add_adapter(name, *item.value());
  }
  if (saved_modules_.empty()) refuse_missing_head(options_);
  list_other_changing_modules(context.module(), saved_modules_);
  targets.refuse_unmatched("no linear layer of the model");
  saved.refuse_unmatched("Lora.modules_to_save", "no module of the model");
  if (adapters_.empty())
    throw InputError("Lora has found no linear layer to adapt. Correct its target_modules.");
  if (stage == Stage::fit && context.options().save_frozen_weights &&
      context.options().enable_checkpointing)
    note(
        "note: for checkpoints without the frozen base, set trainer.save_frozen_weights to false.");
}

void Lora::on_load_checkpoint(Context& /*context*/, State& checkpoint) {
  const State weights = checkpoint.part("model");
  if (const auto saved = detail::lora_layout_of(weights)) {
    if (saved->alpha == options_.lora_alpha) return;
    throw InputError(
        fmt::format("the adapters were trained with a lora_alpha of {}, not {}. Set it to that.",
                    saved->alpha, options_.lora_alpha));
  }
  // These are a base's weights.
  for (const LoraAdapter& adapter : adapters_) {
    for (const auto& [part, tensor] : {std::pair("A", adapter.a), std::pair("B", adapter.b)}) {
      const std::string name = fmt::format("{}.lora_{}.weight", adapter.name, part);
      if (!weights.contains(name)) checkpoint.set_tensor("model." + name, tensor);
    }
  }
}

void Lora::enter_forward(ForwardScope& scope) {
  ActiveAdapters active;
  for (LoraAdapter& adapter : adapters_) active[adapter.weight.const_data_ptr()] = &adapter;
  if (!active_adapters.empty() && active_adapters != active)
    throw InputError("there are two Lora callbacks. List all the layers in one.");
  scope.enter<detail::Assignment<ActiveAdapters>>(active_adapters, std::move(active));
  scope.enter<detail::Assignment<decltype(detail::has_adapter)>>(
      detail::has_adapter, [](const at::Tensor& weight) { return adapter_of(weight) != nullptr; });
  scope.enter<detail::DispatchKeyScope>(detail::kLoraKey);
  if (!is_checked_) scope.enter<detail::TensorReads>(count_read);
}

void Lora::on_before_backward(Context& /*context*/, const Loss& /*loss*/) {
  if (std::exchange(is_checked_, true)) return;
  // One batch may miss some layers, as it does a mixture's experts, but not all that a name
  // matches.
  detail::LoraTargets targets(options_.target_modules);
  for (const LoraAdapter& adapter : adapters_) {
    if (adapter.uses > 0) targets.matches(adapter.name, *adapter.layer, /*is_tied=*/false);
  }
  targets.refuse_unmatched("nothing that the training step uses as a linear layer");
  for (const LoraAdapter& adapter : adapters_) {
    if (adapter.reads <= adapter.uses) continue;
    detail::refuse_unless_saved(
        "Lora",
        detail::printable(fmt::format(
            "Lora.target_modules names '{}', whose weight the model also reads outside that layer. "
            "To merge the adapter would change the model. Leave it out, or list it in "
            "modules_to_save.",
            adapter.name)));
  }
}

State Lora::weights_to_save() const {
  detail::LoraLayout layout{options_.lora_alpha, options_.lora_dropout, {}, saved_modules_};
  for (const LoraAdapter& adapter : adapters_) layout.layers[adapter.name] = adapter.is_transposed;
  return layout.to_state();
}

void Lora::merge() {
  const c10::NoGradGuard no_grad;
  // During a run the model's own tensors may be rounded.
  const State exact = context_ != nullptr ? context_->weights() : State();
  for (const LoraAdapter& adapter : adapters_) {
    const auto part = [&](const char* name, const at::Tensor& own) {
      return exact.empty() ? own : exact.tensor(adapter.name + name).to(own.device());
    };
    State merged;
    merged.set_tensor(
        adapter.name + ".weight",
        detail::merged_weight(part(".weight", adapter.weight), part(".lora_A.weight", adapter.a),
                              part(".lora_B.weight", adapter.b), options_.lora_alpha,
                              adapter.is_transposed));
    if (context_ != nullptr) {
      context_->set_weights(merged);
    } else {
      adapter.weight.copy_(merged.tensor(adapter.name + ".weight"));
    }
    adapter.b.zero_();
  }
}

}  // namespace fulmen
