#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/data/text/post_processors.h>
#include <fulmen/data/text/special_tokens.h>
#include <fulmen/data/text/tokenizer_classes.h>
#include <fulmen/data/text/tokenizer_config.h>
#include <fulmen/data/text/tokenizer_reader.h>
#include <fulmen/data/text/vocabulary_files.h>

#include <cmath>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Returns all of a `tokenizer.json` but for its tokens and merges, which go to the vocabulary.
Json read_stages_file(Vocabulary& vocabulary, const fs::path& path) {
  Json stages = Json::object();
  with_json_file(path, [&](const Json& file) {
    with_tokenizer_path(path, [&] {
      for (const auto& [key, value] : file.items()) {
        if (key != "model") stages[key] = value;
      }
      stages["model"] = steps_of("model", file.at("model")).at(0);
      read_model_tokens(vocabulary, file.at("model"));
    });
  });
  return stages;
}

void take_stages(TokenizerSpec& spec, const Json& stages) {
  spec.normalizer = steps_of("normalizer", stages.value("normalizer", Json()));
  spec.pre_tokenizer = steps_of("pre_tokenizer", stages.value("pre_tokenizer", Json()));
  spec.model = steps_of("model", stages.at("model")).at(0);
  spec.decoder = steps_of("decoder", stages.value("decoder", Json()));
}

// `tokenizers` reads a number as its digits divided by a power of ten, which can be off in the last
// bit. That decides between cuts of equal score, as in a row of dots.
double as_read_by_tokenizers(double score) {
  const std::string text = fmt::format("{}", score);
  const size_t point = text.find('.');
  if (point == std::string::npos || text.find('e') != std::string::npos) return score;
  const int64_t digits = std::stoll(text.substr(0, point) + text.substr(point + 1));
  return static_cast<double>(digits) / std::pow(10.0, text.size() - point - 1);
}

void follow_file(TokenizerSpec& spec, const Json& file) {
  for (ScoredToken& token : spec.vocabulary.scores)
    token.score = as_read_by_tokenizers(token.score);
  take_stages(spec, file);
  for (const Json& token : file.value("added_tokens", Json()))
    spec.vocabulary.add(added_token_of(token));
}

// The "padding" and "truncation" of `tokenizer.json` count where the settings are silent.
void take_sides(Json& settings, const Json& file) {
  for (const std::string key : {"padding", "truncation"}) {
    if (!is_set(file, key.c_str())) continue;
    const Json& given = file.at(key);
    settings.emplace(key + "_side", given.value("direction", "") == "Left" ? "left" : "right");
    if (given.contains("pad_token")) settings.emplace("pad_token", given.at("pad_token"));
  }
}

bool is_left(const Json& settings, const char* key) {
  const Json side = settings.value(key, Json("right"));
  if (side != "left" && side != "right")
    throw TokenizerProblem(fmt::format("has a {} other than left or right", key));
  return side == "left";
}

// A role that the settings leave open goes to a token that usually has it.
void take_roles_and_sides(TokenizerSpec& spec, const Json& settings) {
  const auto id_for = [&](const char* key, const char* usual, const char* other) {
    std::optional<int32_t> id = id_of_role(spec.vocabulary, settings, key);
    for (const char* text : {usual, other}) {
      const AddedToken* token = spec.vocabulary.find_added(text);
      if (!id && token != nullptr) id = token->id;
    }
    return id;
  };
  spec.roles = {id_for("eos_token", "<|endoftext|>", "</s>"),
                id_for("pad_token", "[PAD]", "<pad>")};
  spec.pipeline.pads_left = is_left(settings, "padding_side");
  spec.pipeline.truncates_left = is_left(settings, "truncation_side");
}

// The files beside it only tell which of its tokens end and pad a text.
void read_named_file(TokenizerSpec& spec, const fs::path& path) {
  if (path.extension() == ".txt" || path.extension() == ".model" ||
      path.filename() == "vocab.json") {
    throw OptionError("tokenizer", fmt::format("names '{}', which is no tokenizer.json. Name its "
                                               "folder.",
                                               path.string()));
  }
  const Json file = read_stages_file(spec.vocabulary, path);
  follow_file(spec, file);
  read_post_processor(spec, file.value("post_processor", Json()));
  Json settings = read_optional_object(path.parent_path() / "tokenizer_config.json");
  merge_older_token_files(settings, Json(), path.parent_path());
  settings.erase("padding_side");
  settings.erase("truncation_side");
  take_sides(settings, file);
  take_roles_and_sides(spec, settings);
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::string problem = fs::exists(folder) ? "holds no tokenizer" : "does not exist";
  std::string advice =
      "Name a folder with tokenizer.json, with vocab.json and merges.txt, or with vocab.txt";
  for (const char* name : {"spiece.model", "tokenizer.model", "sentencepiece.bpe.model",
                           "spm.model", "vocab.json", "vocab.txt"}) {
    if (!fs::exists(folder / name)) continue;
    problem = fmt::format("has {}, but no tokenizer.json", name);
    advice =
        "Write one in Python, with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)";
  }
  throw OptionError("tokenizer",
                    fmt::format("names '{}', which {}. {}.", folder.string(), problem, advice));
}

void read_older_vocabulary(TokenizerSpec& spec, const fs::path& folder) {
  if (spec.model.at("type") == "BPE" && fs::exists(folder / "vocab.json")) {
    read_byte_pair_files(spec.vocabulary, folder);
  } else if (spec.model.at("type") == "WordPiece" && fs::exists(folder / "vocab.txt")) {
    read_token_lines(spec.vocabulary, folder / "vocab.txt");
  } else {
    refuse_folder(folder);
  }
}

void take_other_settings(TokenizerSpec& spec, const Json& settings) {
  for (const char* key : {"fix_mistral_regex", "fast_tokenizer_files", "gguf_file", "init_inputs",
                          "vocab", "merges", "post_processor"}) {
    if (is_set(settings, key))
      throw TokenizerProblem(fmt::format("sets {}, which fulmen does not follow", key));
  }
  spec.splits_special_tokens = is_set(settings, "split_special_tokens");
  spec.cleans_up_spaces =
      is_set(settings, "clean_up_tokenization_spaces") &&
      (spec.model.at("type") != "BPE" ||
       is_set(settings, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"));
  take_roles_and_sides(spec, settings);
}

void read_folder(TokenizerSpec& spec, const fs::path& folder) {
  const bool has_file = fs::exists(folder / "tokenizer.json");
  const Json file =
      has_file ? read_stages_file(spec.vocabulary, folder / "tokenizer.json") : Json::object();
  Json settings = read_tokenizer_config(folder);
  merge_older_token_files(settings, file.value("added_tokens", Json()), folder);
  take_sides(settings, file);
  const Json own = stages_of_class(settings, file.value("normalizer", Json()), folder);
  if (own.is_null()) {
    if (!has_file) refuse_folder(folder);
    follow_file(spec, file);
  } else {
    take_stages(spec, own);
  }
  if (!has_file) {
    read_older_vocabulary(spec, folder);
  } else if (const std::string type = file.at("model").at("type"); spec.model.at("type") != type) {
    throw TokenizerProblem(fmt::format("has the model {}, which its tokenizer_class {} cannot use",
                                       type, content_of(settings.at("tokenizer_class"))));
  }
  add_tokens_of_settings(spec.vocabulary, settings, is_set(own, "resets_special_tokens"));
  if (!has_file && spec.model.at("type") == "BPE")
    with_tokenizer_path(folder / "merges.txt", [&] { check_merges_are_whole(spec.vocabulary); });

  // Beside a tokenizer.json, transformers ignores add_bos_token and add_eos_token.
  if (has_file) {
    read_post_processor(spec, file.value("post_processor", Json()));
  } else {
    set_start_and_end(spec, settings);
  }
  if (own.contains("template")) set_templates(spec, content_of(own.at("template")), settings);
  take_other_settings(spec, settings);
}

}  // namespace

TokenizerSpec read_tokenizer(const fs::path& path) {
  TokenizerSpec spec;
  with_tokenizer_path(path, [&] {
    const auto read = fs::is_regular_file(path) ? read_named_file : read_folder;
    read(spec, path);
  });
  return spec;
}

}  // namespace fulmen::detail
