#include <fmt/format.h>
#include <fulmen/backend/device/backlog.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/models/exported/fusions.h>
#include <fulmen/models/exported/graph_reader.h>
#include <fulmen/models/exported/interpreter.h>
#include <fulmen/models/exported/mixed_types.h>
#include <fulmen/models/exported/on_gpu.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/recompute.h>
#include <torch/nn/modules/batchnorm.h>

#include <ranges>

namespace fulmen::detail {
namespace {

using Values = Interpreter::Values;

constexpr int64_t kMostIterations = 1'000'000;

double number_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().item<double>() : value.toScalar().toDouble();
}

c10::IValue computed(const GraphNode& node, const Values& operands) {
  c10::SmallVector<double, 4> numbers;
  for (const c10::IValue& operand : operands) numbers.push_back(number_in(operand));
  const double result = node.arithmetic->apply({numbers.data(), numbers.size()});
  if (node.number == GraphNode::Number::real) return result;
  if (node.number == GraphNode::Number::boolean) return result != 0;
  TORCH_CHECK(std::abs(result) < 1e19 / 2, "a size came out as ", result);
  return static_cast<int64_t>(result);
}

// Some of LibTorch's messages end in a full stop, and some do not.
std::string as_sentence(std::string text) {
  text.erase(text.find_last_not_of(". \n") + 1);
  return text.ends_with('?') || text.ends_with('!') ? text : text + ".";
}

std::string failure_of(const GraphNode& node, const std::vector<PythonModule>& modules,
                       const c10::Error& error) {
  return fmt::format(
      "{} failed{}: {} Check that the batch suits the model, as the example batch did{}.",
      node.op ? node.op->schema().name() : "the graph",
      node.modules.empty() ? "" : " in '" + modules[node.modules.back()].name + "'",
      as_sentence(message_of(error)),
      operator_name(node) == "embedding"
          ? ": that its tokenizer is the model's, and that no row is too long"
          : "");
}

void store_results(const GraphNode& node, Values& stack, Values& values) {
  size_t count = 0;
  const auto store = [&](c10::IValue result) {
    if (count < node.result_count) values[node.first_result + count] = std::move(result);
    ++count;
  };
  for (c10::IValue& result : stack) {
    if (result.isList()) {
      for (const c10::IValue& item : result.toListRef()) store(item);
    } else {
      store(std::move(result));
    }
  }
  TORCH_CHECK(count == node.result_count || stack.empty(), "it gave ", count, " results, and ",
              node.result_count, " when it was exported");
  stack.clear();
}

// A callback may have put a batch norm's module in eval mode, or cleared its momentum. This passes
// those settings on to the operator.
void follow_batch_norm(const torch::nn::Module& module, Values& stack) {
  constexpr size_t kTraining = 5;
  constexpr size_t kMomentum = 6;
  const auto* norm = module.as<torch::nn::BatchNorm2dImpl>();
  if (norm == nullptr || !stack[kTraining].toBool()) return;
  stack[kTraining] = norm->is_training();
  if (!norm->options.momentum()) stack[kMomentum] = 1 / norm->num_batches_tracked.item<double>();
}

// PyTorch makes this check in Python, so a graph lacks it. sync_batchnorm makes its own, over all
// ranks.
void refuse_batch_norm_of_one_value(const GraphNode& node, const Values& stack) {
  if (node.op.value().schema().name().find("batch_norm") == std::string::npos ||
      c10::impl::tls_is_dispatch_key_included(kSyncBatchNormKey))
    return;
  const std::optional<size_t> training = argument_named(node, "training");
  if (!training || !stack[*training].toBool()) return;
  const at::Tensor& input = stack.front().toTensor();
  if (input.dim() < 2 || input.numel() != input.size(1)) return;
  throw InputError(
      "a batch norm cannot train on one value for each channel, as in a batch of one row. Set the "
      "data's drop_last, or change its batch_size.");
}

// A frozen table may be rounded ahead of autocast, which leaves what is looked up in it float32.
void widen_embedding(const GraphNode& node, Values& results, at::ScalarType weight_type) {
  if (weight_type != at::kFloat || node.op.value().schema().name() != "aten::embedding") return;
  if (const at::Tensor rows = results.front().toTensor(); rows.scalar_type() == at::kBFloat16)
    results.front() = rows.to(at::kFloat);
}

}  // namespace

Values Interpreter::run(const Graph& graph, Values inputs) const {
  Values values = std::move(inputs);
  values.resize(graph.value_count);
  run_nodes(graph.nodes, values);
  Values outputs;
  for (const Operand& output : graph.outputs) {
    c10::IValue& value = outputs.emplace_back(value_of(output, values));
    // The caller may take a view, which needs the usual layout.
    if (graph.may_be_channels_last && value.isTensor() && value.toTensor().layout() == at::kStrided)
      value = value.toTensor().contiguous();
  }
  return outputs;
}

void Interpreter::run_nodes(std::span<const GraphNode> nodes, Values& values) const {
  Values stack;
  while (!nodes.empty()) {
    const size_t recomputed = may_recompute ? run_recomputed(nodes, values) : 0;
    if (recomputed == 0) run_node(nodes.front(), values, stack);
    nodes = nodes.subspan(std::max<size_t>(recomputed, 1));
  }
}

size_t Interpreter::run_recomputed(std::span<const GraphNode> nodes, Values& values) const {
  const std::vector<size_t>& modules = nodes.front().modules;
  const auto named = std::ranges::find_if(
      modules, [&](size_t module) { return claim_recomputation(*program->modules[module]); });
  if (named == modules.end()) return 0;
  const auto after = std::ranges::find_if(
      nodes, [&](const GraphNode& node) { return std::ranges::count(node.modules, *named) == 0; });
  const std::span<const GraphNode> segment(nodes.begin(), after);

  std::map<size_t, c10::IValue> read;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> buffers;
  const auto keep = [&](size_t number) {
    const c10::IValue& value = values[number];
    // What the segment computes itself is None so far.
    if (value.isNone() || !read.emplace(number, value).second || !value.isTensor()) return;
    (program->state.contains(value.unsafeToTensorImpl()) ? buffers : inputs)
        .push_back(value.toTensor());
  };
  for (const GraphNode& node : segment) for_each_value(node.operands, keep);
  Interpreter inner = *this;
  inner.may_recompute = false;
  const auto again = [inner, segment, read, count = values.size()] {
    Values own(count);
    for (const auto& [number, value] : read) own[number] = value;
    inner.run_nodes(segment, own);
  };
  run_and_recompute([&] { inner.run_nodes(segment, values); }, again, inputs, buffers);
  return segment.size();
}

void Interpreter::run_node(const GraphNode& node, Values& values, Values& stack) const {
  const auto naming_node = [&node, &modules = program->python_modules](const auto& work) {
    try {
      work();
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      throw InputError(failure_of(node.parts.empty() ? node : node.parts.back(), modules, error));
    }
  };
  const Assignment in_module(
      running_module,
      node.modules.empty() ? running_module : &program->python_modules[node.modules.back()].name);
  Backlog::within(naming_node, [&] {
    push_operands(node, values, stack);
    if (node.op) {
      call_operator(node, values, stack);
      widen_embedding(node, stack, weight_type);
    } else if (node.fusion != nullptr) {
      run_fusion(node, stack);
      if (stack.empty()) run_nodes(node.parts, values);
    } else if (node.arithmetic != nullptr) {
      stack = {computed(node, stack)};
    } else if (node.metric) {
      stack = {(*node.metric)(stack[0].toTensor(), stack[1].toTensor()).to(device, at::kFloat)};
    } else {
      stack = run_control_flow(node, std::move(stack));
    }
    store_results(node, stack, values);
  });
  for (const size_t value : node.last_reads) values[value] = {};
}

void Interpreter::run_fusion(const GraphNode& node, Values& stack) const {
  // A module that is to be recomputed must start and end between nodes.
  const auto enters_recomputed = [&](const GraphNode& part) {
    return std::ranges::any_of(
        part.modules | std::views::drop(node.modules.size()),
        [&](size_t own) { return recomputed_modules()->contains(program->modules[own].get()); });
  };
  const bool may_run = uses_fast_kernels() && (device.is_cpu() || node.fusion->runs_on_gpu) &&
                       node.reads_activations && (needs_only_scalars || !node.skips_outputs) &&
                       !(may_recompute && std::ranges::any_of(node.parts, enters_recomputed));
  at::Tensor result = may_run ? node.fusion->run(stack) : at::Tensor();
  stack.clear();
  if (result.defined()) stack.emplace_back(std::move(result));
}

void Interpreter::push_operands(const GraphNode& node, const Values& values, Values& stack) const {
  stack.clear();
  for (const Operand& operand : node.operands) stack.push_back(value_of(operand, values));
  if (is_training && node.batch_norm_module)
    follow_batch_norm(*program->modules[*node.batch_norm_module], stack);
  if (node.op && !device.is_cpu()) adapt_to_gpu(node.op->schema(), stack);
}

// A decomposed graph spells an instance norm as a batch norm of one sample. The ranks must not
// synchronize that one.
bool Interpreter::is_instance_norm(const GraphNode& node, const Values& stack) const {
  if (!c10::impl::tls_is_dispatch_key_included(kSyncBatchNormKey) ||
      node.op.value().schema().name().find("native_batch_norm") == std::string::npos)
    return false;
  return stack.front().toTensor().size(0) == 1 &&
         (node.modules.empty() || program->python_modules[node.modules.back()].class_name.find(
                                      "BatchNorm") == std::string::npos);
}

void Interpreter::call_operator(const GraphNode& node, const Values& values, Values& stack) const {
  const c10::OperatorHandle& op = node.op.value();
  if (is_training) refuse_batch_norm_of_one_value(node, stack);
  // Models turn autocast off for tables such as rotary angles. A trace made without autocast does
  // not record that, so it is turned off here for every node that reads no activations.
  const c10::impl::ExcludeDispatchKeyGuard in_own_types(
      node.reads_activations ? c10::DispatchKeySet() : c10::autocast_dispatch_keyset);
  const Assignment for_interceptors(is_outside_autocast, !node.reads_activations);
  const c10::impl::ExcludeDispatchKeyGuard of_own_rank(is_instance_norm(node, stack)
                                                           ? c10::DispatchKeySet(kSyncBatchNormKey)
                                                           : c10::DispatchKeySet());
  // No schema says whether an operator promotes mixed types, takes them as they are, or refuses
  // them, and that differs between devices. So it is tried once, and the node remembers a refusal.
  // That takes effect in the network's next call, since recomputation must repeat this one exactly.
  if (node.has_mixed_types_since < call_number) {
    unify_types(op.schema(), stack, weight_type);
    return op.callBoxed(stack);
  }
  try {
    return op.callBoxed(stack);
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    push_operands(node, values, stack);
    if (!unify_types(op.schema(), stack, weight_type)) throw;
  }
  op.callBoxed(stack);
  node.has_mixed_types_since = call_number;
}

Values Interpreter::run_control_flow(const GraphNode& node, Values operands) const {
  Values inputs(operands.begin() + static_cast<ptrdiff_t>(setting_count(node.kind)),
                operands.end());
  if (node.kind == GraphNode::Kind::grad_mode) {
    const c10::AutoGradMode mode(operands[0].toBool());
    return run(node.graphs[0], std::move(inputs));
  }
  if (node.kind == GraphNode::Kind::autocast) {
    const at::ScalarType usual = device.is_cpu() ? at::kBFloat16 : at::kHalf;
    const at::ScalarType type = operands[1].isNone() ? usual : operands[1].toScalarType();
    const bool is_on = operands[2].toBool() && (type == at::kHalf || type == at::kBFloat16);
    const AutocastGuard autocast(device.type(), is_on ? std::optional(type) : std::nullopt);
    return run(node.graphs[0], std::move(inputs));
  }
  if (node.kind == GraphNode::Kind::cond)
    return run(node.graphs[number_in(operands[0]) != 0 ? 0 : 1], std::move(inputs));
  const Graph& body = node.graphs[1];
  TORCH_CHECK(node.graphs[0].outputs.size() == 1 && body.outputs.size() <= inputs.size(),
              "its loop is damaged");
  for (int64_t count = 0; number_in(run(node.graphs[0], inputs).front()) != 0; ++count) {
    TORCH_CHECK(count < kMostIterations, "a loop has not ended after ", count, " iterations");
    std::ranges::move(run(body, inputs), inputs.begin());
  }
  inputs.resize(body.outputs.size());
  return inputs;
}

c10::IValue Interpreter::value_of(const Operand& operand, const Values& values) const {
  switch (operand.kind) {
    case Operand::Kind::constant:
      return operand.constant;
    case Operand::Kind::value:
      return values[operand.value];
    case Operand::Kind::value_as_tensor:
      return wrapped_number(values[operand.value]);
    case Operand::Kind::value_as_double:
      return number_in(values[operand.value]);
    case Operand::Kind::device:
      return device;
    case Operand::Kind::list:
      break;
  }
  c10::impl::GenericList list(operand.item_type);
  list.reserve(operand.items.size());
  for (const Operand& item : operand.items) list.push_back(value_of(item, values));
  return list;
}

}  // namespace fulmen::detail
