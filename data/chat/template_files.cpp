#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/formats/json_file.h>
#include <fulmen/core/text.h>
#include <fulmen/data/chat/template_files.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kNamedTemplates = "additional_chat_templates";

TemplateSource source_in(const fs::path& file) {
  return {decoded_text(read_file(file), file), file};
}

TemplateSources sources_in_json(const fs::path& file) {
  TemplateSources sources;
  if (!fs::exists(file)) return sources;
  const auto add = [&](const std::string& name, const std::string& text) {
    // Jinja reads any line break as "\n".
    sources[name] = {decoded_text(text, file), file};
  };
  with_json_file(file, [&](const Json& settings) {
    const Json given = settings.value("chat_template", Json());
    if (given.is_string()) return add("default", given);
    for (const auto& [key, entry] : given.items())
      add(given.is_object() ? Json(key) : entry.at("name"),
          given.is_object() ? entry : entry.at("template"));
  });
  return sources;
}

Json settings_in(const fs::path& file) {
  Json settings = Json::object();
  if (fs::exists(file)) with_json_file(file, [&](const Json& json) { settings.update(json); });
  return settings;
}

// What a class of transformers takes if the files say nothing.
Json default_tokens(const Json& family) {
  const std::string name = lowercase(family.is_string() ? family.get<std::string>() : "");
  if (name.starts_with("gpt"))
    return {{"bos_token", "<|endoftext|>"}, {"eos_token", "<|endoftext|>"}};
  if (name.starts_with("llama") || name.starts_with("roberta") || name.starts_with("bart"))
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}};
  return Json::object();
}

}  // namespace

TemplateSources read_chat_templates(const fs::path& path) {
  if (path.extension() == ".json" && !fs::is_directory(path)) return sources_in_json(path);
  if (!fs::is_directory(path)) return {{"default", source_in(path)}};
  TemplateSources sources;
  if (fs::exists(path / kTemplateFile)) sources["default"] = source_in(path / kTemplateFile);
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path / kNamedTemplates, absent)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".jinja") sources[file.stem()] = source_in(file);
  }
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    if (sources.empty()) sources = sources_in_json(path / name);
  }
  return sources;
}

void write_chat_templates(const TemplateSources& sources, const fs::path& folder) {
  // transformers would prefer it for chats with tools.
  fs::remove(folder / kNamedTemplates / "tool_use.jinja");
  for (const auto& [name, source] : sources) {
    const fs::path file = name == "default"
                              ? folder / kTemplateFile
                              : folder / kNamedTemplates / fs::path(name + ".jinja").filename();
    create_folder(file.parent_path());
    write_file_atomically(file, {source.text});
  }
}

std::map<std::string, std::string> read_special_tokens(const fs::path& folder) {
  const Json settings = settings_in(folder / "tokenizer_config.json");
  Json names = default_tokens(settings.contains("tokenizer_class")
                                  ? settings["tokenizer_class"]
                                  : settings_in(folder / "config.json")["model_type"]);
  names.update(settings);
  if (const Json more = settings.value("extra_special_tokens", Json()); more.is_object())
    names.update(more);
  if (!settings.contains("added_tokens_decoder"))
    names.update(settings_in(folder / "special_tokens_map.json"));
  std::map<std::string, std::string> tokens;
  for (const auto& [name, token] : names.items()) {
    const Json text = token.is_object() ? token.value("content", Json()) : token;
    if (name.ends_with("_token") && text.is_string()) tokens[name] = text;
  }
  return tokens;
}

}  // namespace fulmen::detail
