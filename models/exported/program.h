#pragma once

#include <fulmen/models/exported/archive.h>
#include <fulmen/models/exported/graph_facts.h>
#include <fulmen/models/exported/operators.h>
#include <fulmen/models/exported/signature.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace fulmen::detail {

/// One ExportedProgram of an archive: its graph, and what goes in and comes out.
struct Program {
  struct Input {
    enum class Kind : uint8_t { parameter, buffer, unsaved_buffer, constant, argument, unused };

    Kind kind = Kind::unused;
    /// For an argument, this is the tensor's name in the batch.
    std::string name;
    at::Tensor tensor;
  };
  /// It is returned under `name`, or written to the input `updated`, or dropped.
  struct Output {
    std::string name;
    std::optional<size_t> updated;
    bool is_probability = false;
    /// The batch's tensors that go into it.
    std::vector<std::string> needs;
  };

  /// Throws InputError with the bare cause. See Signature for `renamed`.
  Program(Archive& archive, const std::string& name,
          const std::map<std::string, std::string>& renamed);

  /// Whether its loss scores each position on the next label. Nothing if that is not known.
  std::optional<bool> shifts_labels() const;
  /// The batch's name for those labels. Call it only if `shifts_labels` has a value.
  const std::string& labels_name() const {
    return inputs[loss_terms.value().labels_input.value()].name;
  }
  const Output* output_named(const std::string& name) const;

  /// After `outputs`, it returns the operands of `loss_terms`.
  Graph graph;
  std::optional<LossTerms> loss_terms;
  /// Returns those operands alone, if the batch is enough to compute them.
  std::optional<Graph> graph_of_terms;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  Signature signature;
  BakedMode mode;
  /// Of what it computes: its operations and constants, but not its weights or its source lines.
  uint64_t checksum = 0;
  /// `GraphNode::modules` holds indices into this.
  std::vector<PythonModule> python_modules;

  // Filled in once the tensors are registered with a module.
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  /// The inputs that the graph may write to: its buffers and constants.
  std::unordered_set<const c10::TensorImpl*> state;

 private:
  void note_facts();
};

/// The results that may be the loss, best first. transformers puts the loss first when it returns a
/// tuple.
inline constexpr const char* kLossNames[] = {"loss", "output", "output.0"};

}  // namespace fulmen::detail
