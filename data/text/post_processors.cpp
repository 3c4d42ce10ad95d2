#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/post_processors.h>
#include <fulmen/data/text/special_tokens.h>

namespace fulmen::detail {
namespace {

constexpr int32_t kTextA = Pipeline::Part::kFirstText;
constexpr int32_t kTextB = Pipeline::Part::kSecondText;

int32_t special_id(const Json& id) {
  if (id < 0) throw TokenizerProblem("has a negative id in its post_processor");
  return id;
}

Pipeline::Template template_in(const Json& processor, const char* key) {
  Pipeline::Template parts;
  for (const Json& item : processor.at(key)) {
    if (item.contains("Sequence")) {
      const Json& text = item.at("Sequence");
      parts.push_back({text.at("id") == "A" ? kTextA : kTextB, text.at("type_id")});
      continue;
    }
    const Json& token = item.at("SpecialToken");
    for (const Json& id :
         processor.at("special_tokens").at(token.at("id").get<std::string>()).at("ids"))
      parts.push_back({special_id(id), token.at("type_id")});
  }
  return parts;
}

}  // namespace

void read_post_processor(TokenizerSpec& spec, const Json& stage) {
  StageSteps steps = steps_of("post_processor", stage);
  // That one changes only offsets.
  std::erase_if(steps, [](const Json& step) { return step.at("type") == "ByteLevel"; });
  if (steps.empty()) return;
  if (steps.size() > 1) throw TokenizerProblem("has more than one post_processor that adds tokens");
  const Json& step = steps.front();
  Pipeline& pipeline = spec.pipeline;
  if (step.at("type") == "TemplateProcessing") {
    pipeline.single = template_in(step, "single");
    pipeline.pair = template_in(step, "pair");
    return;
  }
  const int32_t start = special_id(step.at("cls").at(1));
  const int32_t end = special_id(step.at("sep").at(1));
  pipeline.single = {{start}, {kTextA}, {end}};
  pipeline.pair = {{start}, {kTextA}, {end}, {kTextB, 1}, {end, 1}};
  spec.has_roberta_processing = step.at("type") == "RobertaProcessing";
  if (spec.has_roberta_processing)
    pipeline.pair = {{start}, {kTextA}, {end}, {end}, {kTextB}, {end}};
}

void set_templates(TokenizerSpec& spec, std::string_view pair, const Json& settings) {
  Pipeline::Template parts;
  int32_t type = 0;
  for (const std::string& word : split(pair, ' ')) {
    if (word == "|") {
      type = 1;
    } else if (word == "A" || word == "B") {
      parts.push_back({word == "A" ? kTextA : kTextB, type});
    } else if (const auto id = id_of_role(spec.vocabulary, settings, word + "_token")) {
      parts.push_back({*id, type});
    } else {
      throw TokenizerProblem(fmt::format("has no {}_token, which its tokenizer_class needs", word));
    }
  }
  spec.pipeline.pair = parts;
  parts.erase(std::ranges::find(parts, kTextA, &Pipeline::Part::id) + 2, parts.end());
  spec.pipeline.single = parts;
}

void set_start_and_end(TokenizerSpec& spec, const Json& settings) {
  const auto around = [&](int32_t text, int32_t type) {
    Pipeline::Template parts;
    const auto add = [&](const char* flag, const char* role) {
      const std::optional<int32_t> id = id_of_role(spec.vocabulary, settings, role);
      if (id && is_set(settings, flag)) parts.push_back({*id, type});
    };
    add("add_bos_token", "bos_token");
    parts.push_back({text, type});
    add("add_eos_token", "eos_token");
    return parts;
  };
  spec.pipeline.single = spec.pipeline.pair = around(kTextA, 0);
  std::ranges::copy(around(kTextB, 1), std::back_inserter(spec.pipeline.pair));
}

}  // namespace fulmen::detail
