#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fulmen::detail {

/// How a model of transformers generates text: its `generation_config`, with that class's defaults.
struct GenerationConfig {
  /// The longest text that the decoder takes, if it has a limit.
  std::optional<int64_t> positions;

  int64_t decoder_start = 0;
  /// Any of these ends the text.
  std::vector<int64_t> ends;
  std::vector<int64_t> forced_first, forced_last, suppressed, suppressed_first;
  // 0 is unset. A length counts the prompt too, or an encoder-decoder's first token.
  int64_t max_new_tokens = 0, max_length = 0, min_new_tokens = 0, min_length = 0;
  int64_t no_repeat_ngram_size = 0;
  double repetition_penalty = 1;
  bool samples = false;
  double temperature = 1;
  int64_t top_k = 50;
  double top_p = 1;
  /// The names of its other settings, such as "num_beams".
  std::vector<std::string> unsupported;
};

}  // namespace fulmen::detail
