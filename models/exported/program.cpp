#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/models/exported/fuse.h>
#include <fulmen/models/exported/graph_reader.h>
#include <fulmen/models/exported/program.h>

namespace fulmen::detail {
namespace {

using InputKind = Program::Input::Kind;

Program::Input input_of(const Json& spec, const State& weights, const State& constants) {
  const auto [kind, content] = alternative_in(spec);
  const auto stored = [&](InputKind own_kind, const Json& name) -> Program::Input {
    const State& tensors =
        own_kind == InputKind::parameter || own_kind == InputKind::buffer ? weights : constants;
    const auto text = name.get<std::string>();
    if (!tensors.contains(text))
      throw InputError(fmt::format("it lacks the tensor '{:.100}'", text));
    return {own_kind, text, tensors.tensor(text)};
  };
  if (kind == "parameter") return stored(InputKind::parameter, content.at("parameter_name"));
  if (kind == "tensor_constant")
    return stored(InputKind::constant, content.at("tensor_constant_name"));
  // As in Python, a buffer that is not persistent stays out of the checkpoints.
  if (kind == "buffer") {
    return stored(
        content.at("persistent").get<bool>() ? InputKind::buffer : InputKind::unsaved_buffer,
        content.at("buffer_name"));
  }
  if (kind == "custom_obj")
    throw InputError("its graph takes a TorchScript object. Export a model that has none.");
  if (kind != "user_input") return {};
  const std::string_view argument = alternative_in(content.at("arg")).first;
  if (argument.starts_with("as_sym_"))
    throw InputError(
        "its graph takes a number, and batches hold tensors. Export it with a tensor there.");
  return {argument == "as_tensor" ? InputKind::argument : InputKind::unused};
}

std::vector<bool> values_read_in(const Graph& graph) {
  std::vector<bool> are_read(graph.value_count);
  const auto note = [&](size_t value) { are_read[value] = true; };
  for (const GraphNode& node : graph.nodes) for_each_value(node.operands, note);
  for_each_value(graph.outputs, note);
  return are_read;
}

std::vector<Program::Output> outputs_of(const Json& json,
                                        const std::vector<Program::Input>& inputs) {
  std::map<std::string, size_t> places;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].tensor.defined()) places[inputs[index].name] = index;
  }
  std::vector<Program::Output> outputs;
  const std::vector<std::string> names = output_names_in(json);
  size_t returned = 0;
  for (const Json& spec : json.at("graph_module").at("signature").at("output_specs")) {
    const auto [kind, content] = alternative_in(spec);
    Program::Output& output = outputs.emplace_back();
    if (kind.starts_with("gradient_"))
      throw InputError("its graph holds a backward pass. Export the forward pass alone.");
    if (kind == "user_output" || kind == "loss_output") {
      if (returned < names.size()) output.name = names[returned++];
    } else if (kind == "buffer_mutation" || kind == "parameter_mutation") {
      const auto found =
          places.find(content.at(kind == "buffer_mutation" ? "buffer_name" : "parameter_name")
                          .get<std::string>());
      if (found == places.end()) throw InputError("its graph is damaged");
      output.updated = found->second;
    }
  }
  return outputs;
}

// Another export of the same model may differ in its source lines and its examples' sizes.
uint64_t checksum_of_nodes(const Json& json, uint64_t hash) {
  if (json.is_primitive()) return fingerprint(json.dump(), hash);
  if (json.is_object() && json.contains("nodes")) return checksum_of_nodes(json.at("nodes"), hash);
  for (auto item = json.begin(); item != json.end(); ++item) {
    if (json.is_array() || item.key() != "metadata") hash = checksum_of_nodes(*item, hash);
  }
  return hash;
}

}  // namespace

Program::Program(Archive& archive, const std::string& name,
                 const std::map<std::string, std::string>& renamed) {
  const Json json = archive.program(name);
  const Json& module = json.at("graph_module");
  const State weights = archive.weights(name);
  const State constants = archive.constants(name);
  std::vector<bool> are_activations;
  for (const Json& spec : module.at("signature").at("input_specs")) {
    const Input& input = inputs.emplace_back(input_of(spec, weights, constants));
    bool is_activation = input.kind == InputKind::parameter;
    if (input.kind == InputKind::argument) {
      const auto own =
          spec.at("user_input").at("arg").at("as_tensor").at("name").get<std::string>();
      is_activation = c10::isFloatingType(
          scalar_type_in(module.at("graph").at("tensor_values").at(own).at("dtype")));
    }
    are_activations.push_back(is_activation);
  }
  GraphReader reader;
  graph = reader.read(module.at("graph"), are_activations);
  mode = reader.mode;
  checksum = checksum_of_nodes(module.at("graph"), 0);
  for (const auto& [constant, tensor] : constants.tensors())
    checksum = fingerprint(bytes_of(as_stored(tensor)), checksum);
  python_modules = std::move(reader.modules);
  const std::vector<bool> are_read = values_read_in(graph);
  signature = Signature(json, renamed, are_read);
  const std::vector<std::string> batch_names = signature.batch_names();
  for (size_t index = 0, argument = 0; index < inputs.size(); ++index) {
    if (inputs[index].kind != InputKind::argument) continue;
    inputs[index] =
        are_read[index] ? Input{InputKind::argument, batch_names.at(argument++)} : Input();
  }

  outputs = outputs_of(json, inputs);
  if (outputs.size() != graph.outputs.size()) throw InputError("its graph is damaged");
  note_facts();
}

void Program::note_facts() {
  const GraphFacts facts(graph);
  std::vector<size_t> weights;
  std::vector<size_t> arguments;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].kind == InputKind::parameter) weights.push_back(input);
    if (inputs[input].kind != InputKind::argument) continue;
    arguments.push_back(input);
    const std::vector<bool> are_reached = facts.values_from({input});
    for (size_t index = 0; index < outputs.size(); ++index) {
      graph.outputs[index].for_each_value([&](size_t value) {
        if (are_reached[value]) outputs[index].needs.push_back(inputs[input].name);
      });
    }
  }
  for (size_t index = 0; index < outputs.size(); ++index)
    outputs[index].is_probability = facts.is_probability(graph.outputs[index]);
  for (const char* name : kLossNames) {
    if (const Output* loss = output_named(name); loss != nullptr && !loss_terms)
      loss_terms = facts.terms_of(graph.outputs[loss - outputs.data()], weights);
  }
  if (!loss_terms) return;
  graph_of_terms = facts.part_for(loss_terms->operands, arguments);
  if (graph_of_terms) note_last_reads(*graph_of_terms);
  std::ranges::copy(loss_terms->operands, std::back_inserter(graph.outputs));
  note_last_reads(graph);
}

std::optional<bool> Program::shifts_labels() const {
  const bool is_known = loss_terms && loss_terms->labels_input &&
                        inputs[*loss_terms->labels_input].kind == InputKind::argument;
  return is_known ? std::optional(loss_terms->shifts_labels) : std::nullopt;
}

const Program::Output* Program::output_named(const std::string& name) const {
  const auto found = std::ranges::find(outputs, name, &Output::name);
  return found != outputs.end() ? &*found : nullptr;
}

}  // namespace fulmen::detail
