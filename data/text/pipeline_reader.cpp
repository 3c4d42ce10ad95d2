#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/pipeline_reader.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using Part = Pipeline::Part;

// The steps of a stage, of which a Sequence has several.
std::vector<Json> steps_of(const Json& stage) {
  if (stage.is_null()) return {};
  if (stage.value("type", "") != "Sequence") return std::vector<Json>(1, stage);
  std::vector<Json> steps;
  for (const char* key : {"normalizers", "pretokenizers", "processors"}) {
    for (const Json& inner : stage.value(key, Json::array()))
      std::ranges::move(steps_of(inner), std::back_inserter(steps));
  }
  return steps;
}

[[noreturn]] void refuse_stage(const fs::path& path, std::string_view stage, const Json& step) {
  refuse_tokenizer(path, fmt::format("has the {} {}, which fulmen lacks in this place", stage,
                                     step.value("type", "of no type")));
}

// Removes the first step if it is of this type.
std::optional<Json> take_step(std::vector<Json>& steps, std::string_view type) {
  if (steps.empty() || steps.front().value("type", "") != type) return std::nullopt;
  Json step = std::move(steps.front());
  steps.erase(steps.begin());
  return step;
}

Pipeline::WordPiece word_piece_of(const Json& model, const std::optional<Json>& normalizer) {
  Pipeline::WordPiece settings{.unknown = model.at("unk_token"),
                               .prefix = model.at("continuing_subword_prefix"),
                               .most_letters = model.at("max_input_chars_per_word")};
  if (!normalizer) return settings;
  settings.cleans_text = is_set(*normalizer, "clean_text");
  settings.splits_chinese = is_set(*normalizer, "handle_chinese_chars");
  settings.lowercases = is_set(*normalizer, "lowercase");
  if (const Json strips = normalizer->value("strip_accents", Json()); strips.is_boolean())
    settings.strips_accents = strips.get<bool>();
  return settings;
}

void check_byte_pairs(const Json& model, const Json& splitter, const fs::path& path) {
  if (!splitter.value("use_regex", true) || is_set(splitter, "add_prefix_space"))
    refuse_tokenizer(path,
                     "has a pre_tokenizer ByteLevel with a prefix space, or without its regex");
  for (const char* key :
       {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"}) {
    if (is_set(model, key)) refuse_tokenizer(path, fmt::format("sets {} in its model BPE", key));
  }
}

Pipeline::Template template_in(const Json& processor, const char* key) {
  Pipeline::Template parts;
  for (const Json& item : processor.at(key)) {
    if (item.contains("Sequence")) {
      const Json& text = item.at("Sequence");
      parts.push_back(
          {text.at("id") == "A" ? Part::kFirstText : Part::kSecondText, text.at("type_id")});
      continue;
    }
    const Json& token = item.at("SpecialToken");
    for (const Json& id :
         processor.at("special_tokens").at(token.at("id").get<std::string>()).at("ids"))
      parts.push_back({std::max(id.get<int32_t>(), 0), token.at("type_id")});
  }
  return parts;
}

void read_post_processor(Pipeline& pipeline, const Json& processor, const fs::path& path) {
  const std::string type = processor.value("type", "");
  if (type == "TemplateProcessing") {
    pipeline.single = template_in(processor, "single");
    pipeline.pair = template_in(processor, "pair");
  } else if (type == "BertProcessing") {
    const int32_t start = processor.at("cls").at(1);
    const int32_t end = processor.at("sep").at(1);
    pipeline.single = {{start}, {Part::kFirstText}, {end}};
    pipeline.pair = {{start}, {Part::kFirstText}, {end}, {Part::kSecondText, 1}, {end, 1}};
  } else if (type != "ByteLevel") {
    refuse_stage(path, "post_processor", processor);
  }
}

}  // namespace

void refuse_tokenizer(const fs::path& path, std::string_view difference) {
  throw InputError(printable(fmt::format(
      "{}: {}. Use a byte-level BPE tokenizer like GPT-2's or SmolLM2's, or one like BERT's; or "
      "save the tokens in Python, for TensorData.",
      path.string(), difference)));
}

bool is_set(const Json& object, const char* key) {
  const auto value = object.find(key);
  if (value == object.end() || value->is_null()) return false;
  return value->is_string() ? !value->get<std::string>().empty() : *value != false && *value != 0;
}

Pipeline read_pipeline(const Json& tokenizer, const fs::path& path) {
  const Json& model = tokenizer.at("model");
  // Older files do not say.
  const std::string type = model.value("type", model.contains("merges")   ? "BPE"
                                               : model.contains("unk_id") ? "Unigram"
                                                                          : "WordPiece");
  std::vector<Json> normalizers = steps_of(tokenizer.value("normalizer", Json()));
  std::vector<Json> splitters = steps_of(tokenizer.value("pre_tokenizer", Json()));
  const bool is_bert = type == "WordPiece";
  if (!is_bert && type != "BPE")
    refuse_tokenizer(path, fmt::format("has the model {}, which fulmen lacks", type));

  Pipeline pipeline;
  const auto normalizer = is_bert ? take_step(normalizers, "BertNormalizer") : std::nullopt;
  if (const auto digits = is_bert ? std::nullopt : take_step(splitters, "Digits")) {
    pipeline.digits = is_set(*digits, "individual_digits") ? Pipeline::Digits::individual
                                                           : Pipeline::Digits::apart;
  }
  const char* const needed = is_bert ? "BertPreTokenizer" : "ByteLevel";
  const std::optional<Json> splitter = take_step(splitters, needed);
  if (!normalizers.empty()) refuse_stage(path, "normalizer", normalizers.front());
  if (!splitters.empty()) refuse_stage(path, "pre_tokenizer", splitters.front());
  if (!splitter)
    refuse_tokenizer(path,
                     fmt::format("has the model {} without the pre_tokenizer {}", type, needed));
  if (is_bert) {
    pipeline.word_piece = word_piece_of(model, normalizer);
  } else {
    check_byte_pairs(model, *splitter, path);
  }
  try {
    for (const Json& step : steps_of(tokenizer.value("post_processor", Json())))
      read_post_processor(pipeline, step, path);
  } catch (const InputError& error) {
    pipeline.post_processor_problem = error.what();
  }
  return pipeline;
}

void apply_tokenizer_config(Pipeline& pipeline, const Json& settings) {
  // That class builds its own stages, so for SmolLM2 it leaves out the Digits of the file.
  const Json name = settings.value("tokenizer_class", Json());
  if (name == "GPT2Tokenizer" || name == "GPT2TokenizerFast")
    pipeline.digits = Pipeline::Digits::joined;
  if (!pipeline.word_piece) return;
  const auto take = [&](const char* key, auto& target) {
    if (const Json value = settings.value(key, Json()); value.is_boolean())
      target = value.get<bool>();
  };
  take("do_lower_case", pipeline.word_piece->lowercases);
  take("tokenize_chinese_chars", pipeline.word_piece->splits_chinese);
  take("strip_accents", pipeline.word_piece->strips_accents);
}

}  // namespace fulmen::detail
