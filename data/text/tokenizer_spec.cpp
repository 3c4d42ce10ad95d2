#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/tokenizer_spec.h>

namespace fulmen::detail {
namespace {

// Checksums hash these settings, so one that is added must not appear in steps that lack it.
constexpr std::string_view kKnownSteps = R"({
  "normalizer": {
    "NFC": {}, "NFD": {}, "NFKC": {}, "NFKD": {}, "Lowercase": {}, "StripAccents": {},
    "Strip": {"strip_left": true, "strip_right": true},
    "Replace": {"pattern": null, "content": ""},
    "Prepend": {"prepend": ""},
    "BertNormalizer": {"clean_text": true, "handle_chinese_chars": true, "lowercase": true,
                       "strip_accents": null},
    "Precompiled": {"precompiled_charsmap": ""}
  },
  "pre_tokenizer": {
    "Whitespace": {}, "WhitespaceSplit": {}, "BertPreTokenizer": {},
    "Split": {"pattern": null, "behavior": "Isolated", "invert": false},
    "CharDelimiterSplit": {"delimiter": " "},
    "Punctuation": {"behavior": "Isolated"},
    "Digits": {"individual_digits": false},
    "ByteLevel": {"add_prefix_space": false, "use_regex": true},
    "Metaspace": {"replacement": "\u2581", "prepend_scheme": "always", "split": true}
  },
  "model": {
    "BPE": {"unk_token": "", "fuse_unk": false, "byte_fallback": false, "ignore_merges": false,
            "continuing_subword_prefix": "", "end_of_word_suffix": ""},
    "WordPiece": {"unk_token": "[UNK]", "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 100},
    "WordLevel": {"unk_token": "<unk>"},
    "Unigram": {"unk_id": -1, "byte_fallback": false}
  },
  "post_processor": {
    "ByteLevel": {},
    "BertProcessing": {"cls": null, "sep": null},
    "RobertaProcessing": {"cls": null, "sep": null},
    "TemplateProcessing": {"single": null, "pair": null, "special_tokens": null}
  },
  "decoder": {
    "ByteLevel": {}, "ByteFallback": {}, "Fuse": {},
    "WordPiece": {"prefix": "##", "cleanup": true},
    "Metaspace": {"replacement": "\u2581", "prepend_scheme": "always"},
    "BPEDecoder": {"suffix": "</w>"},
    "Replace": {"pattern": null, "content": ""},
    "Strip": {"content": " ", "start": 0, "stop": 0}
  }
})";

Json with_defaults(const std::string& stage, const std::string& type, const Json& given) {
  static const Json known = Json::parse(kKnownSteps);
  if (!known.at(stage).contains(type))
    throw TokenizerProblem(fmt::format("has the {} {}, which fulmen lacks", stage, type));
  Json step = known.at(stage).at(type);
  for (const auto& [key, value] : step.items()) {
    if (!given.contains(key) || given.at(key).is_null()) continue;
    if (!value.is_null() && std::string_view(value.type_name()) != given.at(key).type_name())
      throw TokenizerProblem(fmt::format("needs a {} as {} of {}", value.type_name(), key, type));
    value = given.at(key);
  }
  step["type"] = type;
  if (type == "Metaspace" && given.value("add_prefix_space", Json()) == false)
    step["prepend_scheme"] = "never";
  if (type == "BertNormalizer" && step["strip_accents"].is_null())
    step["strip_accents"] = step["lowercase"];
  if (is_set(given, "dropout")) throw TokenizerProblem("sets dropout, which makes the ids random");
  return step;
}

// Older files do not name their model.
std::string type_of_model(const Json& model) {
  if (model.contains("merges")) return "BPE";
  if (model.at("vocab").is_array()) return "Unigram";
  return model.contains("continuing_subword_prefix") ? "WordPiece" : "WordLevel";
}

}  // namespace

void with_tokenizer_path(const std::filesystem::path& path, const std::function<void()>& read) {
  const auto refuse = [&](std::string_view problem) {
    throw InputError(printable(fmt::format(
        "{}: {}. If the files are damaged, download them again; or else tokenize in Python, and "
        "save the ids for TensorData.",
        path.string(), problem)));
  };
  try {
    read();
  } catch (const TokenizerProblem& problem) {
    refuse(problem.what());
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse(message.substr(message.find("] ") + 2, 200));
  }
}

StageSteps steps_of(const std::string& stage, const Json& value) {
  StageSteps steps;
  if (value.is_null()) return steps;
  if (value.is_array()) {
    for (const Json& inner : value)
      std::ranges::move(steps_of(stage, inner), std::back_inserter(steps));
    return steps;
  }
  const bool is_unnamed_model = stage == "model" && !value.contains("type");
  const std::string type =
      is_unnamed_model ? type_of_model(value) : value.at("type").get<std::string>();
  if (type == "Sequence" && stage != "model") {
    for (const char* key : {"normalizers", "pretokenizers", "processors", "decoders"}) {
      if (value.contains(key)) return steps_of(stage, value.at(key));
    }
  }
  steps.push_back(with_defaults(stage, type, value));
  return steps;
}

Regex pattern_of(const Json& step) {
  const Json& pattern = step.at("pattern");
  const bool is_literal = pattern.contains("String");
  return Regex(pattern.at(is_literal ? "String" : "Regex").get<std::string>(), is_literal);
}

bool is_set(const Json& object, const char* key) {
  const auto value = object.find(key);
  if (value == object.end() || value->empty()) return false;
  return value->is_string() ? !value->get<std::string>().empty() : *value != false && *value != 0;
}

std::string content_of(const Json& token) {
  if (token.is_object()) return token.value("content", "");
  return token.is_string() ? token.get<std::string>() : "";
}

}  // namespace fulmen::detail
