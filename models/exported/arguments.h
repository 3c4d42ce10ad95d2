#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/models/exported/graph.h>

namespace fulmen::detail {

/// The values of one graph, by the names that its JSON has for them.
class ValueNames {
 public:
  /// Gives the next number to an input or a result, or the next ones to a list of them.
  void define(const Json& argument, bool is_activation);
  size_t count() const { return are_activations_.size(); }
  bool reads_activations(const Operand& operand) const;

  /// Appends an argument unconverted, or the items of a list.
  void flatten_into(std::vector<Operand>& operands, const Json& argument) const;
  /// An argument in the form that an operator's schema wants. Throws InputError if it has none.
  Operand conformed(const Json& argument, const c10::Argument& wanted) const;

 private:
  Operand single(std::string_view kind, const Json& content) const;
  Operand conformed(Operand operand, std::string_view kind, const c10::TypePtr& type) const;

  std::unordered_map<std::string, size_t> numbers_;
  std::vector<bool> are_activations_;
  std::vector<bool> are_tensors_;
};

/// An archive writes one of several alternatives as an object with one key, such as "as_tensor".
std::pair<std::string_view, const Json&> alternative_in(const Json& json);

}  // namespace fulmen::detail
