#pragma once

#include <filesystem>
#include <map>
#include <string>

// Where transformers keeps chat templates, and the tokens that they name.
namespace fulmen::detail {

struct TemplateSource {
  std::string text;
  std::filesystem::path file;
};
/// By name: "default", and for some models "tool_use" and more.
using TemplateSources = std::map<std::string, TemplateSource>;

/// From a tokenizer's folder, from a JSON file of one, or from a file of Jinja. May be empty.
TemplateSources read_chat_templates(const std::filesystem::path& path);
void write_chat_templates(const TemplateSources& sources, const std::filesystem::path& folder);

/// The texts of `bos_token` and the like.
std::map<std::string, std::string> read_special_tokens(const std::filesystem::path& folder);

}  // namespace fulmen::detail
