#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/checkpoint/state_difference.h>

namespace fulmen::detail {
namespace {

constexpr const char* kAbsentSuffix = "_without";

}  // namespace

State difference(const State& base, const State& other, const std::string& name,
                 const std::function<bool(const std::string&)>& stays) {
  const auto counts = [&](const std::string& key) { return !stays || !stays(key); };
  State values;
  for (const auto& [key, text] : other.texts()) {
    if (counts(key) && (!base.texts().contains(key) || base.text(key) != text))
      values.set_text(key, text);
  }
  for (const auto& [key, tensor] : other.tensors()) {
    if (counts(key) && (!base.tensors().contains(key) || !same_bits(base.tensor(key), tensor)))
      values.set_tensor(key, tensor);
  }
  State absent;
  const auto note_absent = [&](const auto& entries) {
    for (const auto& [key, value] : entries) {
      if (counts(key) && !other.contains(key)) absent.set_text(key, "");
    }
  };
  note_absent(base.texts());
  note_absent(base.tensors());
  State entries;
  entries.set_part(name, values);
  entries.set_part(name + kAbsentSuffix, absent);
  return entries;
}

State with_difference(State checkpoint, const std::string& name) {
  const State absent = checkpoint.part(name + kAbsentSuffix);
  for (const auto& [key, blank] : absent.texts()) checkpoint.erase(key);
  checkpoint.merge(checkpoint.part(name));
  return checkpoint;
}

}  // namespace fulmen::detail
