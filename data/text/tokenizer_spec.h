#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/data/text/pipeline.h>
#include <fulmen/data/text/regex.h>
#include <fulmen/data/text/vocabulary.h>

namespace fulmen::detail {

/// The steps of a stage, as in `tokenizer.json`. Each has a "type", and just the settings that
/// matter, with their defaults filled in.
using StageSteps = std::vector<Json>;

/// All that a tokenizer's files say, however they say it.
struct TokenizerSpec {
  Vocabulary vocabulary;
  StageSteps normalizer;
  StageSteps pre_tokenizer;
  /// One step.
  Json model;
  StageSteps decoder;
  Pipeline pipeline;
  Vocabulary::Roles roles;
  bool splits_special_tokens = false;
  bool cleans_up_spaces = false;
  /// For the checksum: the templates are from a `RobertaProcessing` in the file.
  bool has_roberta_processing = false;
};

/// Continues a sentence that starts with a file's name: "has the model X, which fulmen lacks".
struct TokenizerProblem : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Turns a TokenizerProblem of `read` into an InputError that names the path.
void with_tokenizer_path(const std::filesystem::path& path, const std::function<void()>& read);

/// `stage` is a key of `tokenizer.json`. Sequences are flattened. Throws TokenizerProblem for a
/// step that fulmen lacks.
StageSteps steps_of(const std::string& stage, const Json& value);
/// That of a Split or a Replace.
Regex pattern_of(const Json& step);

/// Whether the key is there with a value other than null, false, 0, "" or an empty list.
bool is_set(const Json& object, const char* key);
/// The text of a token that is given as a string or as an object; otherwise "".
std::string content_of(const Json& token);

}  // namespace fulmen::detail
