#include <ATen/ops/scalar_tensor.h>
#include <fulmen/core/error.h>
#include <fulmen/core/state.h>
#include <fulmen/core/text.h>

namespace fulmen {
namespace {

template <class Map>
Map entries_under(const Map& entries, const std::string& prefix) {
  Map found;
  for (auto entry = entries.lower_bound(prefix);
       entry != entries.end() && entry->first.starts_with(prefix); ++entry) {
    found.emplace(entry->first.substr(prefix.size()), entry->second);
  }
  return found;
}

}  // namespace

void State::set_tensor(const std::string& name, at::Tensor value) {
  if (!value.defined())
    throw Error("the state '" + name + "' is an undefined tensor. Leave it out.");
  tensors_[name] = std::move(value);
}

void State::set_integer(const std::string& name, int64_t value) {
  set_tensor(name, at::scalar_tensor(value, at::kLong));
}

void State::set_number(const std::string& name, double value) {
  set_tensor(name, at::scalar_tensor(value, at::kDouble));
}

void State::set_text(const std::string& name, std::string value) {
  texts_[name] = std::move(value);
}

void State::erase(const std::string& name) {
  tensors_.erase(name);
  texts_.erase(name);
}

void State::erase_part(const std::string& prefix) {
  const auto is_under = [start = prefix + "."](const auto& entry) {
    return entry.first.starts_with(start);
  };
  std::erase_if(tensors_, is_under);
  std::erase_if(texts_, is_under);
}

bool State::contains(const std::string& name) const {
  return tensors_.contains(name) || texts_.contains(name);
}

const at::Tensor& State::tensor(const std::string& name) const {
  if (!tensors_.contains(name)) refuse_missing(name);
  return tensors_.at(name);
}

int64_t State::integer(const std::string& name) const { return tensor(name).item<int64_t>(); }
double State::number(const std::string& name) const { return tensor(name).item<double>(); }

const std::string& State::text(const std::string& name) const {
  if (!texts_.contains(name)) refuse_missing(name);
  return texts_.at(name);
}

void State::merge(const State& other) {
  for (const auto& [name, value] : other.tensors_) tensors_[name] = value;
  for (const auto& [name, value] : other.texts_) texts_[name] = value;
}

void State::set_part(const std::string& prefix, const State& part) {
  const std::string start = prefix + ".";
  for (const auto& [name, value] : part.tensors_) tensors_[start + name] = value;
  for (const auto& [name, value] : part.texts_) texts_[start + name] = value;
}

State State::part(const std::string& prefix) const {
  State found;
  found.tensors_ = entries_under(tensors_, prefix + ".");
  found.texts_ = entries_under(texts_, prefix + ".");
  found.prefix_ = prefix_ + prefix + ".";
  return found;
}

void Stateful::load_state_dict(const State& /*state*/) {}

std::string Stateful::state_key() const { return detail::class_name(typeid(*this)); }

void State::refuse_missing(const std::string& name) const {
  throw InputError("the saved state has no '" + prefix_ + name +
                   "'. Use the config that wrote it, or take only its weights with weights_path.");
}

}  // namespace fulmen
