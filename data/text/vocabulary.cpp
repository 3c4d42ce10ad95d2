#include <fmt/format.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/pipeline_reader.h>
#include <fulmen/data/text/vocabulary.h>

#include <array>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostTokens = 1 << 24;

// The files spell each byte as a printable character: itself if it is one, or else one from U+0100
// on.
constexpr auto kSpellings = [] {
  std::array<char32_t, 256> spellings{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < spellings.size(); ++byte) {
    const bool is_printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    spellings[byte] = is_printable ? byte : spare++;
  }
  return spellings;
}();

// A token that is spelled otherwise is one that no merge can make, and stays as it is.
std::string spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const Character character = first_character(rest);
    const auto* found = std::ranges::find(kSpellings, character.code);
    if (character.length == 0 || found == kSpellings.end()) return std::string(spelling);
    bytes += static_cast<char>(found - kSpellings.begin());
    rest.remove_prefix(character.length);
  }
  return bytes;
}

int32_t token_id(const Json& id, const fs::path& path) {
  if (!id.is_number_integer() || id < 0 || id >= kMostTokens)
    refuse_tokenizer(path, fmt::format("has a token id that is not from 0 to {}", kMostTokens - 1));
  return id.get<int32_t>();
}

void add_tokens(Vocabulary& vocabulary, const Json& ids, const fs::path& path) {
  if (!ids.is_object()) refuse_tokenizer(path, "has no map from tokens to ids");
  for (const auto& [spelling, id] : ids.items()) {
    vocabulary.tokens.push_back(
        {vocabulary.pipeline.word_piece ? spelling : spelled_bytes(spelling), token_id(id, path)});
  }
}

void add_merge(Vocabulary& vocabulary, const std::vector<std::string>& pair, const fs::path& path) {
  if (pair.size() != 2) {
    refuse_tokenizer(path,
                     fmt::format("merge {} is not of two tokens", vocabulary.merges.size() + 1));
  }
  vocabulary.merges.emplace_back(spelled_bytes(pair[0]), spelled_bytes(pair[1]));
}

void refuse_stripping(const Json& token, const std::string& content, const fs::path& path) {
  for (const char* flag : {"lstrip", "rstrip", "single_word"}) {
    if (is_set(token, flag))
      refuse_tokenizer(path, fmt::format("sets {} for '{}' in its added_tokens", flag, content));
  }
}

void add_literal(Vocabulary& vocabulary, const Json& token, const Json& id, const fs::path& path) {
  const auto content = token.at("content").get<std::string>();
  refuse_stripping(token, content, path);
  if (content.empty()) return;
  vocabulary.added.push_back(
      {content, token_id(id, path), is_set(token, "normalized"), is_set(token, "special")});
}

void read_whole_tokenizer(Vocabulary& vocabulary, const Json& file, const fs::path& path) {
  const Json& model = file.at("model");
  vocabulary.pipeline = read_pipeline(file, path);
  add_tokens(vocabulary, model.at("vocab"), path);
  const Json none = Json::array();
  for (const Json& merge : vocabulary.pipeline.word_piece ? none : model.at("merges")) {
    add_merge(vocabulary,
              merge.is_string() ? split(merge.get<std::string>(), ' ')
                                : merge.get<std::vector<std::string>>(),
              path);
  }
  for (const Json& token : file.value("added_tokens", Json::array()))
    add_literal(vocabulary, token, token.at("id"), path);
}

void read_separate_files(Vocabulary& vocabulary, const fs::path& folder) {
  with_json_file(folder / "vocab.json", [&](const Json& ids) {
    add_tokens(vocabulary, ids, folder / "vocab.json");
    constexpr const char* kEndOfText = "<|endoftext|>";
    if (ids.contains(kEndOfText)) vocabulary.added.push_back({kEndOfText, ids.at(kEndOfText)});
  });
  const fs::path merges = folder / "merges.txt";
  for (const std::string& line : split(decoded_text(read_file(merges), merges), '\n')) {
    if (!line.empty() && !line.starts_with("#version"))
      add_merge(vocabulary, split(line, ' '), merges);
  }
  const fs::path added = folder / "added_tokens.json";
  if (!fs::exists(added)) return;
  with_json_file(added, [&](const Json& ids) {
    for (const auto& [content, id] : ids.items())
      add_literal(vocabulary, {{"content", content}}, id, added);
  });
}

// A token that only a name such as "bos_token" makes special keeps its id, or gets the next one.
void add_named_token(Vocabulary& vocabulary, const Json& token, const fs::path& path) {
  if (!token.is_string() && !token.is_object()) return;
  const auto content = (token.is_object() ? token.at("content") : token).get<std::string>();
  const auto is_it = [&](const Vocabulary::Token& other) { return other.bytes == content; };
  if (content.empty() || std::ranges::any_of(vocabulary.added, is_it)) return;
  if (token.is_object()) refuse_stripping(token, content, path);
  int32_t next = 0;
  for (const auto* tokens : {&vocabulary.tokens, &vocabulary.added}) {
    for (const Vocabulary::Token& other : *tokens) next = std::max(next, other.id + 1);
  }
  const auto known = std::ranges::find_if(vocabulary.tokens, is_it);
  vocabulary.added.push_back({content, known != vocabulary.tokens.end() ? known->id : next});
}

// In the order in which transformers numbers them.
void add_named_tokens(Vocabulary& vocabulary, const Json& names, const fs::path& path) {
  for (const char* key :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    add_named_token(vocabulary, names.value(key, Json()), path);
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : names.value(key, Json())) add_named_token(vocabulary, token, path);
  }
}

// The token of this name in the settings, or else the one that is usual for the role.
std::optional<int32_t> id_for_role(const Vocabulary& vocabulary, const Json& names,
                                   const char* role, const char* usual) {
  const Json named = names.value(role, Json());
  const Json content = named.is_object() ? named.value("content", Json()) : named;
  const auto token =
      std::ranges::find(vocabulary.added, content.is_string() ? content.get<std::string>() : usual,
                        &Vocabulary::Token::bytes);
  return token != vocabulary.added.end() ? std::optional(token->id) : std::nullopt;
}

fs::path folder_of_tokenizer(const fs::path& path) {
  return fs::is_regular_file(path) ? path.parent_path() : path;
}

}  // namespace

Vocabulary read_vocabulary(const fs::path& path) {
  const fs::path folder = folder_of_tokenizer(path);
  Vocabulary vocabulary{.source = path};
  if (const fs::path whole = folder == path ? folder / "tokenizer.json" : path; fs::exists(whole)) {
    with_json_file(whole, [&](const Json& file) { read_whole_tokenizer(vocabulary, file, whole); });
  } else if (fs::exists(folder / "vocab.json")) {
    read_separate_files(vocabulary, folder);
  } else {
    throw OptionError(
        "tokenizer",
        fmt::format("names '{}', which {}. Name a folder with tokenizer.json, or with vocab.json "
                    "and merges.txt.",
                    folder.string(), fs::exists(folder) ? "holds no tokenizer" : "does not exist"));
  }
  const fs::path settings = folder / "tokenizer_config.json";
  Json names = Json::object();
  if (fs::exists(settings)) {
    with_json_file(settings, [&](const Json& file) {
      if (is_set(file, "add_prefix_space")) refuse_tokenizer(settings, "sets add_prefix_space");
      const Json added = file.value("added_tokens_decoder", Json::object());
      for (const auto& [id, token] : added.items())
        add_literal(vocabulary, token, Json::parse(id), settings);
      apply_tokenizer_config(vocabulary.pipeline, file);
      names = file;
    });
  }
  // As in transformers, the older file counts only where the settings do not list the tokens.
  const fs::path older = folder / "special_tokens_map.json";
  const fs::path last =
      fs::exists(older) && !names.contains("added_tokens_decoder") ? older : settings;
  if (fs::exists(last)) {
    with_json_file(last, [&](const Json& file) {
      names.update(file);
      add_named_tokens(vocabulary, names, last);
    });
  }
  vocabulary.roles = {id_for_role(vocabulary, names, "eos_token", "<|endoftext|>"),
                      id_for_role(vocabulary, names, "pad_token", "[PAD]")};
  return vocabulary;
}

void copy_vocabulary(const fs::path& path, const fs::path& to) {
  const fs::path from = folder_of_tokenizer(path);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt",
                           "added_tokens.json", "special_tokens_map.json"}) {
    if (fs::exists(from / name)) write_file_atomically(to / name, {read_file(from / name)});
  }
  if (from != path) write_file_atomically(to / "tokenizer.json", {read_file(path)});
}

void write_byte_vocabulary(const fs::path& folder) {
  std::string ids;
  for (size_t byte = 0; byte < kSpellings.size(); ++byte) {
    ids += fmt::format("{}\"\\u{:04x}\": {}", byte == 0 ? "{" : ", ",
                       static_cast<uint32_t>(kSpellings[byte]), byte);
  }
  write_file_atomically(folder / "vocab.json", {ids, "}\n"});
  write_file_atomically(folder / "merges.txt", {"#version: 0.2\n"});
  write_file_atomically(folder / "tokenizer_config.json",
                        {R"({"bos_token": null, "eos_token": null, "unk_token": null})", "\n"});
}

}  // namespace fulmen::detail
