#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/models/exported/module_tree.h>
#include <fulmen/trainer/transposed_linear.h>
#include <torch/nn/modules/batchnorm.h>

namespace fulmen::detail {
namespace {

using TensorKind = Program::Input::Kind;
using ModulePointer = std::shared_ptr<torch::nn::Module>;

// "a.b.c" is "c" in "a.b".
std::pair<std::string, std::string> owner_and_name(const std::string& path) {
  const size_t dot = path.rfind('.');
  return {dot == std::string::npos ? "" : path.substr(0, dot), path.substr(dot + 1)};
}

class ModuleTree {
 public:
  explicit ModuleTree(torch::nn::Module& root) : root_(root) {}

  // Callbacks find batch norms, and LoRA finds the [in, out] layers, by their C++ classes.
  void note_classes(const Program& program) {
    for (const PythonModule& module : program.python_modules)
      class_names_[module.name] = module.class_name;
    for (const Program::Input& input : program.inputs) {
      if (input.tensor.defined()) names_.insert(input.name);
    }
    for (const GraphNode& node : program.graph.nodes) {
      if (!node.op) continue;
      const std::string& op = node.op->schema().name();
      if (op == "aten::batch_norm") {
        batch_norms_.insert(owner_of(program, node, "running_mean"));
      } else if (op == "aten::addmm" || op == "aten::mm" || op == "aten::matmul") {
        transposed_.insert(owner_of(program, node, op == "aten::matmul" ? "other" : "mat2"));
      }
    }
  }

  at::Tensor add(const Program::Input& input) {
    at::Tensor& tensor = registered_[input.tensor.unsafeGetTensorImpl()];
    const bool is_new = !tensor.defined();
    if (is_new) tensor = input.tensor;
    if (!added_.insert(input.name).second) return tensor;
    const auto [path, name] = owner_and_name(input.name);
    // A batch norm comes with tensors of its own, so a second name for one gets a plain module.
    if (!is_new) batch_norms_.erase(path);
    torch::nn::Module& owner = path.empty() ? root_ : *module_at(path);
    if (const at::Tensor own = tensor_of_batch_norm(owner, name); own.defined()) {
      own.set_data(tensor.tensor_data());
      return tensor = own.set_requires_grad(tensor.requires_grad());
    }
    return input.kind == TensorKind::parameter
               ? owner.register_parameter(name, tensor, tensor.requires_grad())
               : owner.register_buffer(name, tensor);
  }

  const ModulePointer& module_at(const std::string& path) {
    if (const auto found = modules_.find(path); found != modules_.end()) return found->second;
    if (std::ranges::count(path, '.') > 100)
      throw InputError("its modules are nested more than 100 deep");
    const auto [parent, name] = owner_and_name(path);
    torch::nn::Module& owner = parent.empty() ? root_ : *module_at(parent);
    return modules_[path] = owner.register_module(name, new_module(path));
  }

 private:
  static std::string owner_of(const Program& program, const GraphNode& node, const char* argument) {
    const Operand& operand = node.operands[argument_named(node, argument).value_or(0)];
    const bool is_input = operand.is_value() && operand.value < program.inputs.size();
    return is_input ? owner_and_name(program.inputs[operand.value].name).first : "";
  }

  static at::Tensor tensor_of_batch_norm(torch::nn::Module& module, const std::string& name) {
    if (module.as<torch::nn::BatchNorm2dImpl>() == nullptr) return {};
    for (const auto& tensors : {module.named_parameters(false), module.named_buffers(false)}) {
      if (const at::Tensor* found = tensors.find(name)) return *found;
    }
    return {};
  }

  ModulePointer new_module(const std::string& path) {
    const auto has = [&](const char* name) { return names_.contains(path + name); };
    if (batch_norms_.contains(path) && has(".running_var") && has(".num_batches_tracked") &&
        has(".weight") == has(".bias"))
      return std::make_shared<torch::nn::BatchNorm2dImpl>(
          torch::nn::BatchNormOptions(1).affine(has(".weight")));
    const std::string class_name = class_names_.contains(path) ? class_names_.at(path) : "Module";
    if (transposed_.contains(path)) return std::make_shared<TransposedLinear>(class_name);
    return std::make_shared<torch::nn::Module>(class_name);
  }

  torch::nn::Module& root_;
  std::unordered_map<std::string, std::string> class_names_;
  std::unordered_set<std::string> names_, batch_norms_, transposed_, added_;
  std::unordered_map<std::string, ModulePointer> modules_;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> registered_;
};

}  // namespace

void register_tensors(torch::nn::Module& root,
                      const std::vector<std::shared_ptr<Program>>& programs) {
  ModuleTree tree(root);
  std::map<std::string, at::Tensor> unsaved;
  for (const auto& program : programs) tree.note_classes(*program);
  for (const auto& program : programs) {
    for (Program::Input& input : program->inputs) {
      if (input.kind == TensorKind::parameter || input.kind == TensorKind::buffer)
        input.tensor = tree.add(input);
      if (input.kind == TensorKind::unsaved_buffer)
        input.tensor = unsaved.try_emplace(input.name, input.tensor).first->second;
      if (input.tensor.defined() && input.kind != TensorKind::parameter)
        program->state.insert(input.tensor.unsafeGetTensorImpl());
    }
    for (const PythonModule& module : program->python_modules)
      program->modules.push_back(tree.module_at(module.name));
  }
}

}  // namespace fulmen::detail
