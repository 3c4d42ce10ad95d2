#pragma once

#include <fulmen/callbacks/lora_weights.h>
#include <fulmen/models/exported/pretrained_base.h>

#include <functional>

namespace fulmen::detail {

/// Adds the modules that peft needs whole, beside those that were trained: any that their names
/// also match, and the head of a classifier, which `from_pretrained` may draw at random.
void add_modules_that_peft_loads(LoraLayout& layout, const State& weights,
                                 const PretrainedBase& base);

/// Writes the folder that `PeftModel.from_pretrained` reads, and `AutoPeftModel` if the base is
/// known. `rename` gives the name of a module in the Python model.
void write_peft_folder(const std::filesystem::path& folder, const State& weights,
                       const LoraLayout& layout, const PretrainedBase& base,
                       const std::function<std::string(const std::string&)>& rename);

}  // namespace fulmen::detail
