#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

// The stages of a tokenizer, as in Hugging Face's `tokenizers`. They are for one thread at a time.
// The functions that make them throw TokenizerProblem.
namespace fulmen::detail {

/// A part of a text, which is not empty.
struct TextPiece {
  std::string_view text;
  /// It is at the start of the whole text.
  bool is_first = false;
};

using Normalizer = std::function<std::string(std::string_view text)>;
/// Adds the piece's tokens to `ids`. A stage cuts or changes the piece, and calls the next one.
using PieceEncoder = std::function<void(TextPiece piece, std::vector<int32_t>& ids)>;
using TokenDecoder = std::function<std::string(std::vector<std::string> tokens)>;

/// Empty if there are no steps.
Normalizer make_normalizer(const StageSteps& steps);
/// sentencepiece's table of replacements.
Normalizer make_precompiled_normalizer(std::string_view base64);

PieceEncoder with_pre_tokenizer(const StageSteps& steps, PieceEncoder next);
/// Cuts out the added tokens, and normalizes the rest for `next`.
PieceEncoder with_added_tokens(const TokenizerSpec& spec, PieceEncoder next);

/// The spec must outlive the result.
PieceEncoder make_model(const TokenizerSpec& spec);
PieceEncoder make_byte_pairs(const Json& model, const Vocabulary& vocabulary);
PieceEncoder make_unigram(const Json& model, const Vocabulary& vocabulary);
/// Adds tokens such as "<0xE2>" for the text's bytes, if the vocabulary has them all.
bool add_byte_tokens(std::string_view text, const Vocabulary& vocabulary,
                     std::vector<int32_t>& ids);

TokenDecoder make_decoder(const TokenizerSpec& spec);

}  // namespace fulmen::detail
