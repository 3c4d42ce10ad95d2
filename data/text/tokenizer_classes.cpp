#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/tokenizer_classes.h>
#include <fulmen/data/text/tokenizer_config.h>
#include <fulmen/data/text/tokenizer_spec.h>

namespace fulmen::detail {
namespace {

// A class is "like" another but for the keys that it has. "$name" stands for a setting. In a
// template, a word is a text or a special token, and the parts after "|" have the type 1.
constexpr std::string_view kTokenizerClasses = R"json({
  "GPT2": {
    "defaults": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>",
                 "unk_token": "<|endoftext|>"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": "$add_prefix_space"},
    "model": {"type": "BPE"},
    "decoder": {"type": "ByteLevel"}
  },
  "GPTNeoX": {
    "like": "GPT2",
    "defaults": {"pad_token": "<|padding|>"},
    "normalizer": {"type": "NFC"}
  },
  "Roberta": {
    "like": "GPT2",
    "defaults": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
                 "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"},
    "template": "cls A sep sep B sep"
  },
  "Deberta": {
    "like": "Roberta",
    "defaults": {"bos_token": "[CLS]", "eos_token": "[SEP]", "unk_token": "[UNK]",
                 "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]",
                 "mask_token": "[MASK]"}
  },
  "Qwen2": {
    "like": "GPT2",
    "defaults": {"bos_token": null, "pad_token": "<|endoftext|>"},
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": [
      {"type": "Split", "pattern": {"Regex": "$qwen_pattern"}},
      {"type": "ByteLevel", "add_prefix_space": "$add_prefix_space", "use_regex": false}],
    "resets_special_tokens": true
  },
  "Qwen3_5": {"like": "Qwen2", "resets_special_tokens": false},
  "Llama": {
    "defaults": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>",
                 "padding_side": "left"},
    "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "$prepend_scheme", "split": false},
    "model": {"type": "BPE", "fuse_unk": true, "byte_fallback": true},
    "decoder": [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"},
                {"type": "Strip", "start": "$prepended_spaces"}]
  },
  "Gemma": {
    "defaults": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>",
                 "pad_token": "<pad>", "mask_token": "<mask>", "padding_side": "left"},
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
    "pre_tokenizer": {"type": "Split", "pattern": {"String": " "},
                      "behavior": "MergedWithPrevious"},
    "model": {"type": "BPE", "fuse_unk": true, "byte_fallback": true, "unk_token": "$unk_token"},
    "decoder": [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"}]
  },
  "T5": {
    "defaults": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 100},
    "normalizer": "$precompiled",
    "pre_tokenizer": [{"type": "WhitespaceSplit"}, {"type": "Metaspace"}],
    "model": {"type": "Unigram", "unk_id": 2},
    "decoder": {"type": "Metaspace"},
    "template": "A eos B eos"
  },
  "XLMRoberta": {
    "like": "Roberta",
    "defaults": {"add_prefix_space": true},
    "normalizer": "$precompiled",
    "pre_tokenizer": [{"type": "WhitespaceSplit"},
                      {"type": "Metaspace", "prepend_scheme": "$prepend_scheme"}],
    "model": {"type": "Unigram", "unk_id": 3},
    "decoder": {"type": "Metaspace", "prepend_scheme": "$prepend_scheme"},
    "template": "bos A eos eos B eos"
  },
  "Bert": {
    "defaults": {"unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]",
                 "cls_token": "[CLS]", "mask_token": "[MASK]"},
    "normalizer": {"type": "BertNormalizer", "lowercase": "$do_lower_case",
                   "handle_chinese_chars": "$tokenize_chinese_chars",
                   "strip_accents": "$strip_accents"},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {"type": "WordPiece", "unk_token": "$unk_token"},
    "decoder": {"type": "WordPiece"},
    "template": "cls A sep | B sep"
  },
  "MPNet": {
    "like": "Bert",
    "defaults": {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "pad_token": "<pad>",
                 "cls_token": "<s>", "mask_token": "<mask>"},
    "template": "cls A sep sep | B sep"
  },
  "CodeGen": {"like": "GPT2"},
  "Bart": {"like": "Roberta"}, "LED": {"like": "Roberta"}, "Longformer": {"like": "Roberta"},
  "Mvp": {"like": "Roberta"},
  "ConvBert": {"like": "Bert"}, "DistilBert": {"like": "Bert"}, "Electra": {"like": "Bert"},
  "DPRContextEncoder": {"like": "Bert"}, "DPRQuestionEncoder": {"like": "Bert"},
  "LayoutLM": {"like": "Bert"}, "Lxmert": {"like": "Bert"}, "MobileBert": {"like": "Bert"},
  "SqueezeBert": {"like": "Bert"},
  "PreTrained": null, "TokenizersBackend": null, "Bloom": null, "MT5": null
})json";

Json class_named(const Json& classes, const std::string& name) {
  Json own = classes.at(name);
  if (!own.contains("like")) return own;
  Json result = class_named(classes, own.at("like"));
  result["defaults"].update(own.value("defaults", Json::object()));
  own.erase("defaults");
  result.update(own);
  return result;
}

// What the classes work out from their settings.
Json derived_settings(const std::string& name, const Json& settings, const Json& normalizer) {
  const bool is_llama = name == "Llama";
  const bool prepends = is_set(settings, "add_prefix_space") ||
                        (is_llama && settings.value("add_prefix_space", Json()).is_null());
  const char* const scheme = is_llama && !is_set(settings, "legacy") ? "first" : "always";
  Json derived;
  derived["prepend_scheme"] = prepends ? scheme : "never";
  derived["prepended_spaces"] = prepends ? 1 : 0;
  // Spelled as in the tokenizer.json of these models, for the same checksum.
  derived["qwen_pattern"] =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?)" +
      std::string(name == "Qwen2" ? R"(\p{L}+|\p{N}| ?[^\s\p{L}\p{N}])"
                                  : R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}])") +
      R"(+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  derived["unk_token"] = content_of(settings.value("unk_token", Json()));
  derived["precompiled"] = Json();
  if (normalizer.contains("precompiled_charsmap")) derived["precompiled"] = normalizer;
  if (!normalizer.contains("normalizers")) return derived;
  for (const Json& step : normalizer.at("normalizers")) {
    if (step.contains("precompiled_charsmap") && derived["precompiled"].is_null())
      derived["precompiled"] = step;
  }
  return derived;
}

void fill_in_settings(Json& value, const Json& settings) {
  if (value.is_structured()) {
    for (Json& inner : value) fill_in_settings(inner, settings);
  } else if (const std::string text = content_of(value); text.starts_with('$')) {
    value = settings.value(text.substr(1), Json());
  }
}

// T5's marks for the gaps in a text.
void add_extra_ids(Json& settings) {
  Json& tokens = settings["additional_special_tokens"];
  if (tokens.dump().find("<extra_id_") != std::string::npos) return;
  const int64_t count = settings.at("extra_ids");
  if (count > 1 << 16) throw TokenizerProblem("has too many extra_ids");
  for (int64_t number = 0; number < count; ++number)
    tokens.push_back(fmt::format("<extra_id_{}>", number));
}

}  // namespace

Json stages_of_class(Json& settings, const Json& normalizer_of_file,
                     const std::filesystem::path& folder) {
  const Json classes = Json::parse(kTokenizerClasses);
  const std::string whole_name = settings.at("tokenizer_class");
  const std::string name = short_class_name(whole_name);
  if (!classes.contains(name)) {
    throw InputError(printable(fmt::format(
        "{}: needs the tokenizer_class {}, which fulmen lacks. In Python, write its stages with "
        "tokenizer.backend_tokenizer.save('stages.json'), and name that file.",
        folder.string(), whole_name)));
  }
  Json stages = class_named(classes, name);
  if (stages.is_null()) return stages;
  for (const auto& [key, value] : stages.at("defaults").items()) settings.emplace(key, value);
  if (name == "T5") add_extra_ids(settings);
  Json known = settings;
  known.update(derived_settings(name, settings, normalizer_of_file));
  fill_in_settings(stages, known);
  return stages;
}

}  // namespace fulmen::detail
