#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/exported/fuse.h>
#include <fulmen/exported/interpreter.h>
#include <fulmen/exported/module_tree.h>
#include <fulmen/exported/network.h>
#include <fulmen/precision/recompute.h>

namespace fulmen::detail {

Network::Network(std::filesystem::path path, torch::nn::Module& owner,
                 const std::map<std::string, std::string>& renamed)
    : path_(std::move(path)), owner_(owner) {
  std::vector<std::string> arguments;
  with_archive(path_, [&](Archive& archive) {
    manifest_ = Manifest::of(archive);
    std::map<std::string, std::shared_ptr<Program>> by_name;
    std::vector<std::shared_ptr<Program>> programs;
    for (const auto& [stage, step] : manifest_.steps) {
      std::shared_ptr<Program>& program = by_name[step.program];
      if (!program) {
        programs.push_back(program = std::make_shared<Program>(archive, step.program, renamed));
        std::ranges::move(program->signature.argument_names(), std::back_inserter(arguments));
      }
      programs_[stage] = program;
    }
    register_tensors(owner, programs);
    for (const auto& program : programs) fuse(program->graph);
  });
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
  return largest_weight_.defined() ? largest_weight_.scalar_type() : at::kFloat;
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

void Network::warn_of_baked_mode(const Program& program) {
  const bool is_only_one = &program == programs_.at(Stage::fit).get() &&
                           manifest_.steps.at(Stage::fit).program == "model";
  const bool misfits = owner_.is_training() ? program.mode.evaluation && !program.mode.training
                                            : program.mode.training;
  if (!is_only_one || !misfits || std::exchange(has_warned_, true)) return;
  warn(message(
      owner_.is_training()
          ? "it was exported in eval mode, which is baked in: dropout stays off, and batch norm "
            "keeps its statistics. Call train() before exporting, or use fulmen.export in Python."
          : "it was exported in train mode, which is baked in: dropout and batch norm act as in "
            "training during validation, testing and prediction too. Use fulmen.export in Python, "
            "which adds a graph for evaluation."));
}

// Evaluation must not move the statistics that the graph for training keeps.
bool Network::protects_buffers(const Program& program) const {
  return !owner_.is_training() && &program == programs_.at(Stage::fit).get();
}

std::vector<c10::IValue> Network::inputs_for(const Program& program, const Batch& batch,
                                             c10::Device device) const {
  using Kind = Program::Input::Kind;
  const std::vector<at::Tensor> arguments =
      program.signature.arguments_from(batch, weight_type() == exported_type_);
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

Batch Network::run(Stage stage, const Batch& batch, bool needs_only_scalars) {
  const std::shared_ptr<Program>& program = programs_.at(stage);
  warn_of_baked_mode(*program);
  const c10::Device device = largest_weight_.defined() ? largest_weight_.device()
                             : batch.empty()           ? c10::Device(c10::kCPU)
                                                       : batch.begin()->second.device();
  const Interpreter interpreter{program,
                                device,
                                weight_type(),
                                ++call_count_,
                                owner_.is_training(),
                                recomputed_modules() != nullptr,
                                needs_only_scalars};
  std::vector<c10::IValue> values;
  try {
    values = interpreter.run(program->graph, inputs_for(*program, batch, device));
  } catch (const InputError& error) {
    throw InputError(message(error.what()));
  }
  Batch results;
  for (size_t index = 0; index < values.size(); ++index) {
    const Program::Output& output = program->outputs[index];
    const c10::IValue& value = values[index];
    if (output.updated && !protects_buffers(*program)) {
      program->inputs[*output.updated].tensor.detach().copy_(value.toTensor().detach());
    } else if (!output.name.empty() && (value.isTensor() || value.isScalar())) {
      results.set(output.name,
                  value.isTensor() ? value.toTensor() : c10::scalar_to_tensor(value.toScalar()));
    }
  }
  return results;
}

}  // namespace fulmen::detail
