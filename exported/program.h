#pragma once

#include <fulmen/exported/archive.h>
#include <fulmen/exported/operators.h>
#include <fulmen/exported/signature.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace fulmen::detail {

/// One ExportedProgram of an archive: its graph, and what goes in and comes out.
struct Program {
  struct Input {
    enum class Kind : uint8_t { parameter, buffer, unsaved_buffer, constant, argument, unused };

    Kind kind = Kind::unused;
    std::string name;
    at::Tensor tensor;
  };
  /// It is returned under `name`, or written to the input `updated`, or dropped.
  struct Output {
    std::string name;
    std::optional<size_t> updated;
  };

  /// Throws InputError with the bare cause. See Signature for `renamed`.
  Program(Archive& archive, const std::string& name,
          const std::map<std::string, std::string>& renamed);

  Graph graph;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  Signature signature;
  BakedMode mode;
  /// Of what it computes: its operations and constants, but not its weights or its source lines.
  uint64_t checksum = 0;
  /// By the numbers that the nodes have for them.
  std::vector<PythonModule> python_modules;

  // Filled in once the tensors are registered with a module.
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  /// The inputs that the graph may write to: its buffers and constants.
  std::unordered_set<const c10::TensorImpl*> state;
};

}  // namespace fulmen::detail
