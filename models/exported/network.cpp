#include <fmt/format.h>
#include <fulmen/backend/device/backlog.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/text.h>
#include <fulmen/models/exported/fuse.h>
#include <fulmen/models/exported/interpreter.h>
#include <fulmen/models/exported/module_tree.h>
#include <fulmen/models/exported/network.h>
#include <fulmen/precision/recompute.h>

#include <set>

namespace fulmen::detail {
namespace {

// A trace has turned `x.to(weight.dtype)` into the type that the weights had then.
void replace_type(std::vector<GraphNode>& nodes, at::ScalarType traced, at::ScalarType type) {
  for (GraphNode& node : nodes) {
    if (const std::optional<size_t> place = argument_named(node, "dtype")) {
      c10::IValue& constant = node.operands[*place].constant;
      if (constant.isInt() && constant.toScalarType() == traced) constant = type;
    }
    replace_type(node.parts, traced, type);
    for (Graph& inner : node.graphs) replace_type(inner.nodes, traced, type);
  }
}

std::map<std::string, std::shared_ptr<Program>> read_metric_programs(
    Archive& archive, const Manifest& manifest, torch::nn::Module& owner,
    const std::map<std::string, std::string>& renamed) {
  std::map<std::string, std::shared_ptr<Program>> programs;
  for (const auto& [stage, step] : manifest.steps) {
    for (const Manifest::LoggedValue& logged : step.logs) {
      if (const std::string& name = logged.metric_program; !name.empty())
        programs[name] = std::make_shared<Program>(archive, name, renamed);
    }
  }
  for (const auto& [name, program] : programs) {
    if (!program->python_modules.empty()) register_tensors(owner, {program});
  }
  return programs;
}

// The parameters that are read only by products and embeddings, in all programs.
std::vector<at::Tensor> only_multiplied(const std::vector<std::shared_ptr<Program>>& programs) {
  std::map<const void*, at::Tensor> by_storage;
  std::set<const void*> excluded;
  for (const auto& program : programs) {
    const std::vector<bool> are_factors = autocast_factors(program->graph);
    for (size_t index = 0; index < program->inputs.size(); ++index) {
      const auto& [kind, name, tensor] = program->inputs[index];
      if (!tensor.defined()) continue;
      const at::Tensor& first = by_storage.try_emplace(storage_of(tensor), tensor).first->second;
      if (kind != Program::Input::Kind::parameter || !are_factors[index] ||
          !first.is_same(tensor) || tensor.dim() < 2 || !tensor.is_contiguous())
        excluded.insert(storage_of(tensor));
    }
  }
  std::vector<at::Tensor> weights;
  for (const auto& [storage, tensor] : by_storage) {
    if (!excluded.contains(storage)) weights.push_back(tensor);
  }
  return weights;
}

}  // namespace

void Network::read(Archive& archive, torch::nn::Module& owner,
                   const std::map<std::string, std::string>& renamed) {
  manifest_ = Manifest::of(archive);
  std::map<std::string, std::shared_ptr<Program>> by_name;
  std::vector<std::shared_ptr<Program>> programs;
  const auto program_named = [&](const std::string& name, const decltype(renamed)& names) {
    std::shared_ptr<Program>& program = by_name[name];
    if (!program) programs.push_back(program = std::make_shared<Program>(archive, name, names));
    return program;
  };
  for (const auto& [stage, step] : manifest_.steps) {
    programs_[stage] = program_named(step.program, renamed);
    for (const size_t dim : step.dims_above_one) programs_[stage]->signature.refuse_size_one(dim);
  }
  for (const auto& [stage, name] : manifest_.packed) variants_[name] = program_named(name, {});
  for (const char* name : {"start", "next"}) {
    if (manifest_.generation) variants_[name] = program_named(name, {});
  }
  register_tensors(owner, programs);
  multiplied_ = only_multiplied(programs);
  for (const auto& program : programs) fuse(program->graph);
  metric_programs_ = read_metric_programs(archive, manifest_, owner, renamed);
  for (const auto& [name, program] : metric_programs_) programs.push_back(program);
  for (const auto& program : programs) {
    for (const Program::Input& input : program->inputs) {
      if (input.kind != Program::Input::Kind::parameter) bring_into_memory(input.tensor);
    }
  }
}

Network::Network(std::filesystem::path path, torch::nn::Module& owner,
                 const std::map<std::string, std::string>& renamed, bool borrows)
    : path_(std::move(path)), owner_(owner) {
  with_archive(path_, [&](Archive& archive) { read(archive, owner, renamed); }, borrows);
  std::vector<std::string> arguments;
  for (const auto& [stage, program] : programs_)
    std::ranges::move(program->signature.argument_names(), std::back_inserter(arguments));
  for (const auto& [argument, batch_name] : renamed) {
    if (std::ranges::count(arguments, argument) > 0) continue;
    throw OptionError("inputs", printable(fmt::format("has '{}', which the graph does not take. {}",
                                                      argument, suggest(argument, arguments))));
  }
  for (const at::Tensor& weight : owner.parameters()) {
    if (weight.is_floating_point() &&
        (!largest_weight_.defined() || weight.numel() > largest_weight_.numel()))
      largest_weight_ = weight;
  }
  exported_type_ = weight_type();
}

at::ScalarType Network::weight_type() const {
  return kept_type_.value_or(largest_weight_.defined() ? largest_weight_.scalar_type()
                                                       : at::kFloat);
}

std::vector<at::Tensor> Network::autocast_weights() const {
  std::vector<at::Tensor> weights = multiplied_;
  std::erase_if(weights,
                [](const at::Tensor& weight) { return weight.scalar_type() != at::kFloat; });
  return weights;
}

std::string Network::message(std::string_view text) const {
  return printable(fmt::format("{}: {}", path_.string(), text));
}

void Network::check(Stage stage, const Batch& batch, std::string_view what) const {
  try {
    program(stage).signature.arguments_from(batch, /*converts_floats=*/false);
  } catch (const InputError& error) {
    throw InputError(message(fmt::format("in {}, {}", what, error.what())));
  }
}

void Network::prepare(bool keeps_types) {
  kept_type_.reset();
  if (!keeps_types) return;
  const auto widen_one = [](const at::Tensor& tensor) {
    if (c10::isReducedFloatingType(tensor.scalar_type())) tensor.set_data(tensor.to(at::kFloat));
  };
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& weight : owner_.parameters()) {
    if (weight.requires_grad()) widen_one(weight);
  }
  kept_type_ = weight_type();
  if (!c10::isReducedFloatingType(exported_type_) || weight_type() != at::kFloat) return;
  for (const at::Tensor& buffer : owner_.buffers()) widen_one(buffer);
  for (const auto& [stage, program] : programs_)
    replace_type(program->graph.nodes, exported_type_, at::kFloat);
  for (const auto& [name, program] : variants_)
    replace_type(program->graph.nodes, exported_type_, at::kFloat);
}

std::optional<std::string> Network::baked_mode_problem(bool is_training) const {
  const BakedMode& mode = program(Stage::fit).mode;
  if (manifest_.steps.at(Stage::fit).program != "model" ||
      !(is_training ? mode.evaluation && !mode.training : mode.training))
    return std::nullopt;
  return message(
      is_training
          ? "it was exported in eval mode, so it would train with no dropout, and with batch "
            "norm's statistics frozen. Export it with Python's fulmen.export, or set "
            "allow_baked_mode to mean that."
          : "it was exported in train mode, so dropout and batch norm would act as in training "
            "when it is evaluated. Export it with Python's fulmen.export, which adds a graph in "
            "eval mode, or set allow_baked_mode to mean that.");
}

// Evaluation must not move the statistics that the graph for training keeps.
bool Network::protects_buffers(const Program& program) const {
  return !owner_.is_training() && &program == programs_.at(Stage::fit).get();
}

std::vector<c10::IValue> Network::inputs_for(const Program& program, const Batch& batch,
                                             c10::Device device) const {
  using Kind = Program::Input::Kind;
  // A cache of keys and values stays in the types that it was computed in.
  const bool converts_floats =
      weight_type() == exported_type_ && !program.signature.takes("cache_0");
  const std::vector<at::Tensor> arguments =
      program.signature.arguments_from(batch, converts_floats);
  std::vector<c10::IValue> inputs;
  auto argument = arguments.begin();
  for (const auto& [kind, name, tensor] : program.inputs) {
    if ((kind == Kind::constant || kind == Kind::unsaved_buffer) && tensor.device() != device)
      tensor.set_data(tensor.to(device));
    const bool is_copied =
        (kind == Kind::buffer || kind == Kind::unsaved_buffer) && protects_buffers(program);
    inputs.emplace_back(kind == Kind::argument ? *argument++ : is_copied ? tensor.clone() : tensor);
  }
  // Autograd may save the old value of a tensor that the graph returns a new value for.
  for (const Program::Output& output : program.outputs) {
    if (output.updated) inputs[*output.updated] = inputs[*output.updated].toTensor().clone();
  }
  return inputs;
}

Network::Results Network::run(Stage stage, const Batch& batch, bool needs_only_scalars) {
  const c10::Device device = largest_weight_.defined() ? largest_weight_.device()
                             : batch.empty()           ? c10::Device(c10::kCPU)
                                                       : batch.begin()->second.device();
  return run(programs_.at(stage), batch, device, needs_only_scalars);
}

Network::Results Network::run(const std::string& program, const Batch& batch,
                              bool needs_only_scalars) {
  const c10::Device device = largest_weight_.device();
  return run(variants_.at(program), uploaded(batch, device), device, needs_only_scalars);
}

bool Network::takes(const std::string& program, const Batch& batch) const {
  try {
    variants_.at(program)->signature.arguments_from(batch, /*converts_floats=*/false);
  } catch (const InputError&) {
    return false;
  }
  return true;
}

std::vector<at::Tensor> Network::loss_terms_on_host(Stage stage, const Batch& batch) const {
  const std::shared_ptr<Program>& own = programs_.at(stage);
  const std::vector<at::Tensor> arguments = own->signature.arguments_from(batch, true);
  std::vector<c10::IValue> inputs;
  auto argument = arguments.begin();
  for (const Program::Input& input : own->inputs)
    inputs.push_back(input.kind == Program::Input::Kind::argument ? *argument++ : c10::IValue());
  std::vector<at::Tensor> terms;
  const Interpreter on_cpu{own, c10::kCPU, exported_type_};
  for (const c10::IValue& term : on_cpu.run(own->graph_of_terms.value(), inputs)) {
    if (term.isTensor()) terms.push_back(term.toTensor());
  }
  return terms;
}

Batch Network::predict(const Batch& batch) {
  const Program& own = program(Stage::predict);
  const auto is_computable = [&](const Program::Output& output) {
    return !output.name.empty() && !output.needs.empty() &&
           std::ranges::all_of(output.needs,
                               [&](const std::string& name) { return batch.contains(name); });
  };
  if (std::ranges::none_of(own.outputs, is_computable)) return run(Stage::predict, batch).tensors;
  Batch whole = batch;
  for (const std::string& name : own.signature.batch_names()) {
    if (!batch.contains(name)) whole.set(name, own.signature.stand_in_for(name, batch));
  }
  Batch results;
  for (const Results all = run(Stage::predict, whole); const auto& [name, tensor] : all.tensors) {
    if (const Program::Output& output = *own.output_named(name);
        output.needs.empty() || is_computable(output))
      results.set(name, tensor);
  }
  return results;
}

at::Tensor Network::compute_metric(const std::string& program, const at::Tensor& sums) {
  const std::shared_ptr<Program>& own = metric_programs_.at(program);
  const Batch batch = {{own->signature.batch_names().at(0), sums}};
  return run(own, batch, sums.device(), /*needs_only_scalars=*/false).tensors["value"];
}

Network::Results Network::run(const std::shared_ptr<Program>& program, const Batch& batch,
                              c10::Device device, bool needs_only_scalars) {
  const Interpreter interpreter{program,
                                device,
                                weight_type(),
                                ++call_count_,
                                owner_.is_training(),
                                recomputed_modules() != nullptr,
                                needs_only_scalars};
  std::vector<c10::IValue> values;
  const auto naming_file = [this](const auto& work) {
    try {
      work();
    } catch (const InputError& error) {
      throw InputError(message(error.what()));
    }
  };
  Backlog::within(naming_file, [&] {
    values = interpreter.run(program->graph, inputs_for(*program, batch, device));
  });

  Results results;
  for (const c10::IValue& term : std::span(values).subspan(program->outputs.size())) {
    if (term.isTensor()) results.loss_terms.push_back(term.toTensor().detach());
  }
  for (size_t index = 0; index < program->outputs.size(); ++index) {
    const Program::Output& output = program->outputs[index];
    const c10::IValue& value = values[index];
    if (output.updated && !protects_buffers(*program)) {
      program->inputs[*output.updated].tensor.detach().copy_(value.toTensor().detach());
    } else if (!output.name.empty() && (value.isTensor() || value.isScalar())) {
      results.tensors.set(output.name, value.isTensor() ? value.toTensor()
                                                        : c10::scalar_to_tensor(value.toScalar()));
    }
  }
  return results;
}

}  // namespace fulmen::detail
