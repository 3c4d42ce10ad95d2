#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// How the texts of a table become batches of tokens.
struct TokenOptions {
  std::filesystem::path tokenizer;
  int64_t max_length = 512;
  std::string padding = "longest";

  void describe(Schema& schema) {
    schema.field("tokenizer", tokenizer, "A Hugging Face folder, or its tokenizer.json")
        .required()
        .must_exist();
    schema.field("max_length", max_length, "Tokens in a sample; the end of a longer one is cut")
        .min(2)
        .max(1 << 24);
    schema.field("padding", padding, "Pad to the batch's longest sample, or always to max_length")
        .one_of({"longest", "max_length"});
  }
  /// Unset if it depends on the batch.
  std::optional<int64_t> padded_length() const {
    return padding == "max_length" ? std::optional(max_length) : std::nullopt;
  }
};

}  // namespace fulmen
