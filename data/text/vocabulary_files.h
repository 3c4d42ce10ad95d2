#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

// They fill in a vocabulary's ids, scores and merges.
namespace fulmen::detail {

/// From the "model" of a `tokenizer.json`. Throws TokenizerProblem.
void read_model_tokens(Vocabulary& vocabulary, const Json& model);
/// From a folder's `vocab.json` and `merges.txt`. Throws InputError.
void read_byte_pair_files(Vocabulary& vocabulary, const std::filesystem::path& folder);
/// From a `vocab.txt`. Throws InputError.
void read_token_lines(Vocabulary& vocabulary, const std::filesystem::path& file);

/// Throws TokenizerProblem if the tokens show that `merges.txt` is empty or cut short.
void check_merges_are_whole(const Vocabulary& vocabulary);

}  // namespace fulmen::detail
