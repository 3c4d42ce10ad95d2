#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// How the texts of a table become batches of tokens.
struct TokenOptions {
  static constexpr int64_t kUsualLength = 512;

  std::filesystem::path tokenizer;
  /// Unset, nothing is cut, and a sample of more than `kUsualLength` tokens is refused.
  std::optional<int64_t> max_length;
  std::string padding = "longest";

  void describe(Schema& schema) {
    schema.field("tokenizer", tokenizer, "A Hugging Face folder, or its tokenizer.json")
        .required()
        .must_exist();
    schema
        .field("max_length", max_length,
               "Cut a sample after this many tokens; unset, one of over 512 is refused")
        .min(2)
        .max(1 << 24);
    schema.field("padding", padding, "Pad to the batch's longest sample, or always to max_length")
        .one_of({"longest", "max_length"});
  }
  int64_t length() const { return max_length.value_or(kUsualLength); }
};

}  // namespace fulmen
