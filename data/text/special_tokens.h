#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

// The tokens that transformers adds to a vocabulary. The functions throw TokenizerProblem.
namespace fulmen::detail {

/// From a string, or from an object with "content" and flags such as "lstrip".
AddedToken added_token_of(const Json& token, bool is_special = false);

/// Takes in what older folders have in `special_tokens_map.json` and `added_tokens.json`, and the
/// "added_tokens" of `tokenizer.json`. Newer ones list all of that in "added_tokens_decoder".
void merge_older_token_files(Json& settings, const Json& added_in_file,
                             const std::filesystem::path& folder);

/// Adds the tokens that the settings list, and then those that only a name such as "bos_token"
/// makes special. With `resets_flags`, the named ones lose flags such as "lstrip".
void add_tokens_of_settings(Vocabulary& vocabulary, const Json& settings, bool resets_flags);

/// The id of the added token that a setting such as "eos_token" names.
std::optional<int32_t> id_of_role(const Vocabulary& vocabulary, const Json& settings,
                                  const std::string& key);

}  // namespace fulmen::detail
