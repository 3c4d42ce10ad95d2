// Writes what against_transformers.py compares: write_logits CHECKPOINT FOLDER OUTPUT TOKEN...
// The sizes are those of the exported folder, but the weights are the checkpoint's.
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/models/gpt.h>
#include <fulmen/trainer/weights.h>

#include <iostream>

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  fulmen::Gpt gpt({.pretrained = words.at(1)});
  const fulmen::State trained = fulmen::read_weights(words.at(0));
  const c10::AutoGradMode no_grad(false);
  for (auto& parameter : gpt.named_parameters()) {
    // A model without biases is exported with zeros for them.
    parameter->zero_();
    if (trained.contains(parameter.key())) parameter->copy_(trained.tensor(parameter.key()));
  }
  std::vector<int64_t> tokens;
  for (size_t index = 3; index < words.size(); ++index) tokens.push_back(std::stoll(words[index]));
  fulmen::State file;
  file.set_tensor("logits", gpt.forward(at::tensor(tokens).unsqueeze(0)));
  fulmen::write_safetensors(words.at(2), file);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
