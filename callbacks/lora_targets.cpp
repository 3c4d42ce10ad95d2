#include <fulmen/callbacks/lora_targets.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {
namespace {

bool is_linear_class(const torch::nn::Module& layer) {
  const std::string& name = layer.name();
  return name.ends_with("Linear") || name.ends_with("LinearImpl") || name == "Conv1D";
}

bool is_output_embedding(const std::string& name) {
  return std::ranges::any_of(std::array{"lm_head", "embed_out", "vocab_projector",
                                        "lm_head.decoder", "predictions.decoder"},
                             [&](const char* end) { return name.ends_with(end); });
}

}  // namespace

LoraTargets::LoraTargets(const std::vector<std::string>& target_modules)
    : patterns_(target_modules) {
  constexpr size_t kLongestExpression = 1000;
  if (target_modules.size() != 1 || target_modules.front().size() > kLongestExpression) return;
  is_all_linear_ = lowercase(target_modules.front()) == "all-linear";
  try {
    expression_.emplace(target_modules.front());
  } catch (const std::regex_error&) {
    // It is a pattern such as "*.fc".
    expression_.reset();
  }
}

bool LoraTargets::matches(const std::string& name, const torch::nn::Module& layer, bool is_tied) {
  const bool is_lone_match = is_all_linear_
                                 ? is_linear_class(layer) && !is_tied && !is_output_embedding(name)
                                 : expression_ && std::regex_match(name, *expression_);
  has_lone_match_ = has_lone_match_ || is_lone_match;
  bool found = patterns_.matches(name) || is_lone_match;
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
    found = patterns_.matches(name.substr(dot + 1)) || found;
  return found;
}

void LoraTargets::refuse_unmatched(std::string_view nothing) const {
  if (!has_lone_match_) patterns_.refuse_unmatched("Lora.target_modules", nothing);
}

bool ends_with_pattern(NamePatterns& patterns, const std::string& name) {
  bool found = false;
  for (size_t start = 0; start < name.size(); ++start)
    found = patterns.matches(name.substr(start)) || found;
  return found;
}

std::vector<std::string> head_names(const std::optional<std::string>& task_type) {
  if (task_type == "SEQ_CLS" || task_type == "TOKEN_CLS") return {"classifier", "score"};
  if (task_type == "QUESTION_ANS") return {"qa_outputs"};
  return {};
}

}  // namespace fulmen::detail
