#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/state_difference.h>

#include "target.h"

void fulmen::fuzz::try_input(const std::string& bytes) {
  const State file = read_safetensors(as_file(bytes));
  size_t total = 0;
  for (const auto& [name, tensor] : file.tensors()) total += tensor.nbytes();
  require(total < bytes.size());
  // Ahead of the checksum, which few inputs would get past.
  detail::with_difference(file, detail::kResumePoint);
  detail::decoded(file);
  detail::read_checkpoint(detail::SafetensorsFile(as_file(bytes)), detail::Contents::all);
}
