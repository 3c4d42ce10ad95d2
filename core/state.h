#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace fulmen {

/// Tensors, numbers and text by name: what a checkpoint holds. A getter throws InputError when
/// the name is absent.
class State {
 public:
  void set_tensor(const std::string& name, at::Tensor value);
  void set_integer(const std::string& name, int64_t value);
  void set_number(const std::string& name, double value);
  void set_text(const std::string& name, std::string value);
  void erase(const std::string& name);
  /// Erases the entries that `set_part` added under `prefix`.
  void erase_part(const std::string& prefix);

  bool contains(const std::string& name) const;
  bool empty() const { return tensors_.empty() && texts_.empty(); }
  const at::Tensor& tensor(const std::string& name) const;
  int64_t integer(const std::string& name) const;
  double number(const std::string& name) const;
  const std::string& text(const std::string& name) const;

  /// Adds each entry of `other`, or replaces the one of its name.
  void merge(const State& other);
  /// Adds each entry of `part` as `prefix.name`.
  void set_part(const std::string& prefix, const State& part);
  /// The entries that `set_part` added under `prefix`.
  State part(const std::string& prefix) const;

  /// Numbers are among these, as tensors without dimensions.
  const std::map<std::string, at::Tensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& texts() const { return texts_; }

 private:
  [[noreturn]] void refuse_missing(const std::string& name) const;

  std::map<std::string, at::Tensor> tensors_;
  std::map<std::string, std::string> texts_;
  std::string prefix_;
};

/// Something whose state goes into checkpoints.
class Stateful {
 public:
  virtual ~Stateful() = default;
  virtual State state_dict() const { return {}; }
  virtual void load_state_dict(const State& state);
  /// What a checkpoint files the state of a callback, a schedule or an optimizer under. By default
  /// it is the class's name; after renaming a class, return the old name.
  virtual std::string state_key() const;
};

}  // namespace fulmen
