#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// How the texts of a table become batches of tokens.
struct TokenOptions {
  std::filesystem::path tokenizer;
  /// Unset, nothing is cut, and a sample of more than `usual_length` tokens is refused.
  std::optional<int64_t> max_length;
  std::string padding = "longest";
  int64_t usual_length = 512;

  void describe(Schema& schema) {
    schema.field("tokenizer", tokenizer, "A Hugging Face folder, or its tokenizer.json")
        .required()
        .must_exist();
    schema
        .field("max_length", max_length,
               "Cut a sample after this many tokens; unset, one of over " +
                   std::to_string(usual_length) + " is refused")
        .min(2)
        .max(1 << 24);
    schema.field("padding", padding, "Pad to the batch's longest sample, or always to max_length")
        .one_of({"longest", "max_length"});
  }
  int64_t length() const { return max_length.value_or(usual_length); }
};

}  // namespace fulmen
