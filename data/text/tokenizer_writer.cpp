#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/special_tokens.h>
#include <fulmen/data/text/tokenizer_config.h>
#include <fulmen/data/text/tokenizer_reader.h>
#include <fulmen/data/text/tokenizer_writer.h>

#include <array>
#include <map>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Their content, by their names.
using TokenizerFiles = std::map<fs::path, std::string>;

constexpr std::array kTokenizerFiles = {"tokenizer.json",
                                        "tokenizer_config.json",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.json",
                                        "merges.txt",
                                        "vocab.txt",
                                        "spiece.model",
                                        "tokenizer.model",
                                        "spm.model",
                                        "sentencepiece.bpe.model",
                                        "chat_template.jinja"};

TokenizerFiles chat_templates_in(const fs::path& folder) {
  TokenizerFiles files;
  if (const fs::path name = "chat_template.jinja"; fs::exists(folder / name))
    files[name] = read_file(folder / name);
  const fs::path more = "additional_chat_templates";
  if (!fs::is_directory(folder / more)) return files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / more)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".jinja") files[more / file.filename()] = read_file(file);
  }
  return files;
}

TokenizerFiles files_of_folder(const fs::path& folder) {
  TokenizerFiles files = chat_templates_in(folder);
  for (const fs::path name : kTokenizerFiles) {
    if (!fs::exists(folder / name)) continue;
    files[name] = read_file(folder / name);
    // transformers would take a byte-order mark for a part of the first token.
    if (name.extension() == ".txt" || name.extension() == ".json")
      files[name] = decoded_text(files[name], folder / name);
  }
  // The class may be known only from config.json, which belongs to the model.
  const Json config = read_tokenizer_config(folder);
  if (config != read_optional_object(folder / "tokenizer_config.json"))
    files["tokenizer_config.json"] = config.dump(2) + "\n";
  return files;
}

// Of the settings beside the file, only those are kept that cannot change the ids.
TokenizerFiles files_of_named_file(const fs::path& path) {
  const TokenizerSpec spec = read_tokenizer(path);
  Json beside = read_optional_object(path.parent_path() / "tokenizer_config.json");
  merge_older_token_files(beside, Json(), path.parent_path());
  Json config;
  config["tokenizer_class"] = kPlainTokenizerClass;
  for (const auto& [key, value] : beside.items()) {
    if (key == "chat_template" || key == "model_max_length") config[key] = value;
    if (key.ends_with("_token") && id_of_role(spec.vocabulary, beside, key))
      config[key] = content_of(value);
  }
  for (const AddedToken& token : spec.vocabulary.added()) {
    if (token.id == spec.roles.end_of_text) config["eos_token"] = token.text;
    if (token.id == spec.roles.padding) config["pad_token"] = token.text;
  }
  TokenizerFiles files = chat_templates_in(path.parent_path());
  files["tokenizer.json"] = decoded_text(read_file(path), path);
  files["tokenizer_config.json"] = config.dump(2) + "\n";
  return files;
}

// A file that is left of another tokenizer could overrule the new ones.
void replace_tokenizer(const fs::path& folder, const TokenizerFiles& files) {
  for (const auto& [name, content] : files) {
    create_folder((folder / name).parent_path());
    write_file_atomically(folder / name, {content});
  }
  for (const char* name : kTokenizerFiles) {
    if (!files.contains(name)) fs::remove(folder / name);
  }
}

}  // namespace

void copy_vocabulary(const fs::path& path, const fs::path& to) {
  const bool is_file = fs::is_regular_file(path);
  const fs::path from = is_file ? fs::absolute(path).parent_path() : path;
  // The user's own files stay as they are.
  if (fs::exists(to) && fs::equivalent(from, to) &&
      (!is_file || path.filename() == "tokenizer.json"))
    return;
  replace_tokenizer(to, is_file ? files_of_named_file(path) : files_of_folder(path));
}

void write_byte_vocabulary(const fs::path& folder) {
  Json ids;
  for (int byte = 0; byte < 256; ++byte) {
    std::string spelling;
    append_spelling(std::string(1, static_cast<char>(byte)), spelling);
    ids[spelling] = byte;
  }
  replace_tokenizer(folder, {{"vocab.json", ids.dump() + "\n"},
                             {"merges.txt", "#version: 0.2\n"},
                             {"tokenizer_config.json",
                              R"({"bos_token": null, "eos_token": null, "unk_token": null})"
                              "\n"}});
}

}  // namespace fulmen::detail
