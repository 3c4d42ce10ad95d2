#pragma once

#include <fulmen/callbacks/lora.h>
#include <fulmen/core/name_patterns.h>

#include <regex>

// The modules that Lora's options name, as peft reads them.
namespace fulmen::detail {

class LoraTargets {
 public:
  explicit LoraTargets(const std::vector<std::string>& target_modules);

  /// For a layer that has a matrix as its weight.
  bool matches(const std::string& name, const torch::nn::Module& layer, bool is_tied);
  /// See NamePatterns.
  void refuse_unmatched(std::string_view nothing) const;

 private:
  NamePatterns patterns_;
  // A list with one entry may also be "all-linear", or a regular expression.
  bool is_all_linear_ = false;
  std::optional<std::regex> expression_;
  bool has_lone_match_ = false;
};

/// Whether one of the patterns matches an end of the name. So "classifier" names "pre_classifier".
bool ends_with_pattern(NamePatterns& patterns, const std::string& name);

/// transformers' names for the head of a model with this `task_type`.
std::vector<std::string> head_names(const std::optional<std::string>& task_type);

}  // namespace fulmen::detail
