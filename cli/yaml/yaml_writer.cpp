#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/text.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>

namespace fulmen::detail {
namespace {

// Whether every YAML reader, Python's included, takes the text for a string without quotes.
bool is_plain_word(const Node& node) {
  const auto is_safe = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  const bool could_be_date = node.text.find_first_not_of("0123456789-") == std::string::npos;
  return std::ranges::all_of(node.text, is_safe) && !could_be_date && !node.as_number() &&
         !node.as_boolean() && lowercase(node.text) != "null";
}

void emit(YAML::Emitter& out, const Node& node) {
  if (node.is_map()) {
    if (node.children.empty()) out << YAML::Flow;
    out << YAML::BeginMap;
    for (const Node& entry : node.children) {
      out << YAML::Key << entry.key << YAML::Value;
      emit(out, entry);
    }
    out << YAML::EndMap;
  } else if (node.is_list()) {
    if (std::ranges::none_of(node.children, &Node::is_map)) out << YAML::Flow;
    out << YAML::BeginSeq;
    for (const Node& item : node.children) emit(out, item);
    out << YAML::EndSeq;
  } else if (node.is_null()) {
    out << YAML::Null;
  } else {
    if (node.is_string && !is_plain_word(node)) out << YAML::DoubleQuoted;
    out << node.text;
  }
}

}  // namespace

std::string to_yaml(const Node& node) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  emit(out, node);
  return out.c_str();
}

}  // namespace fulmen::detail
