#pragma once

#include <fulmen/models/exported/generation_options.h>
#include <fulmen/models/exported/network.h>

namespace fulmen::detail {

/// Writes text with two programs of an archive. "start" takes a prompt, and "next" one more token.
/// Each returns "logits" for the token that follows. All its other results are the cache of keys
/// and values, which "next" takes under the same names.
class Generator {
 public:
  /// The network's manifest must have a `generation`.
  Generator(Network& network, const GenerationOptions& options);

  /// The new tokens for one prompt, each as [1, length] on the CPU. They stop before an end of the
  /// model's, or before the tokens of `end`. `index` is for messages. Throws InputError.
  at::Tensor answer(const at::Tensor& prompt, const std::vector<int64_t>& end, int64_t index);

 private:
  int64_t most_tokens(int64_t given, int64_t index) const;

  Network& network_;
  GenerationConfig config_;
  bool has_told_of_cut_ = false;
};

}  // namespace fulmen::detail
