#include <fulmen/cli/peft_folder.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/json_file.h>
#include <fulmen/core/formats/safetensors.h>

namespace fulmen::detail {
namespace {

bool is_inside_any(const std::string& name, const std::vector<std::string>& modules) {
  return std::ranges::any_of(modules, [&](const std::string& module) {
    return name == module || name.starts_with(module + ".");
  });
}

}  // namespace

void add_modules_that_peft_loads(LoraLayout& layout, const State& weights,
                                 const PretrainedBase& base) {
  const std::string prefix = base.submodule.empty() ? "" : base.submodule + ".";
  const auto with_ends = [&](std::vector<std::string> ends) {
    std::vector<std::string> modules = layout.saved_modules;
    for (const std::string& name : modules)
      ends.push_back(name.starts_with(prefix) ? name.substr(prefix.size()) : name);
    for (const auto& [key, tensor] : weights.tensors()) {
      for (size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
        const std::string name = key.substr(0, dot);
        const auto is_end = [&](const std::string& end) { return name.ends_with(end); };
        if (name.starts_with(prefix) && std::ranges::any_of(ends, is_end) &&
            !is_inside_any(name, modules))
          modules.push_back(name);
      }
    }
    return modules;
  };
  const std::vector<std::string> with_head = with_ends({"classifier", "score", "qa_outputs"});
  // peft refuses a folder that has no adapter.
  const bool keeps_adapter = !std::ranges::all_of(
      layout.layers, [&](const auto& layer) { return is_inside_any(layer.first, with_head); });
  layout.saved_modules = base.has_task_head() && keeps_adapter ? with_head : with_ends({});
}

void write_peft_folder(const std::filesystem::path& folder, const State& weights,
                       const LoraLayout& layout, const PretrainedBase& base,
                       const std::function<std::string(const std::string&)>& rename) {
  // With a task_type, only the AutoPeftModel class of that task would load it.
  Json config = {{"peft_type", "LORA"},
                 {"lora_alpha", layout.alpha},
                 {"lora_dropout", layout.dropout},
                 {"bias", "none"}};
  if (!base.name_or_path.empty()) {
    config["base_model_name_or_path"] = base.name_or_path;
    config["auto_mapping"] = {{"base_model_class", base.class_name},
                              {"parent_library", base.library}};
  }
  State file;
  State whole = weights;
  for (const auto& [name, is_transposed] : layout.layers) {
    const at::Tensor a = weights.tensor(name + ".lora_A.weight");
    const at::Tensor b = weights.tensor(name + ".lora_B.weight");
    if (is_inside_any(name, layout.saved_modules)) {
      whole.set_tensor(name + ".weight", merged_weight(weights.tensor(name + ".weight"), a, b,
                                                       layout.alpha, is_transposed));
      continue;
    }
    file.set_tensor("base_model.model." + rename(name) + ".lora_A.weight", a);
    file.set_tensor("base_model.model." + rename(name) + ".lora_B.weight", b);
    config["target_modules"].push_back(rename(name));
    config["r"] = a.size(0);
    // peft corrects this for each layer by its class.
    config["fan_in_fan_out"] = is_transposed;
  }
  whole = without_adapters(std::move(whole));
  for (const std::string& name : layout.saved_modules) {
    file.set_part("base_model.model." + rename(name), whole.part(name));
    config["modules_to_save"].push_back(rename(name));
  }
  file.set_text("format", "pt");
  create_folder(folder);
  write_safetensors(folder / "adapter_model.safetensors", file);
  write_file_atomically(folder / "adapter_config.json", {config.dump(2), "\n"});
}

}  // namespace fulmen::detail
