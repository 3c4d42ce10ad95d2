#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// How an exported language model writes. What is unset is as in its `generation_config`.
struct GenerationOptions {
  std::optional<int64_t> max_new_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;

  void describe(Schema& schema) {
    schema
        .field("max_new_tokens", max_new_tokens,
               "The most tokens in an answer; by default the model's setting, or else 256")
        .min(1);
    schema
        .field(
            "temperature", temperature,
            "Higher samples more freely; 0 takes the likeliest token; by default the model's way")
        .min(0);
    schema.field("top_k", top_k, "Sample only from this many of the likeliest tokens; 0 for all")
        .min(0);
    schema.field("top_p", top_p, "Sample only from the likeliest tokens that add up to this")
        .above(0)
        .max(1);
    schema
        .field("repetition_penalty", repetition_penalty,
               "Above 1, the tokens that have occurred become less likely")
        .above(0);
  }
};

}  // namespace fulmen
