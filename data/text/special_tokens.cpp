#include <fmt/format.h>
#include <fulmen/data/text/special_tokens.h>
#include <fulmen/data/text/tokenizer_config.h>

#include <array>
#include <map>

namespace fulmen::detail {
namespace {

// In the order in which transformers numbers them.
constexpr std::array kTokenRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};

// Those of a model's own roles, such as "image_token". Their order in the file is not known here.
std::vector<AddedToken> tokens_of_own_roles(const Json& settings) {
  std::vector<AddedToken> tokens;
  for (const auto& [key, token] : settings.items()) {
    if (key.ends_with("_token") && std::ranges::count(kTokenRoles, key) == 0)
      tokens.push_back(added_token_of(token, /*is_special=*/true));
  }
  for (const Json& token : settings.value("model_specific_special_tokens", Json()))
    tokens.push_back(added_token_of(token, /*is_special=*/true));
  return tokens;
}

std::vector<AddedToken> tokens_with_roles(const Json& settings) {
  std::vector<AddedToken> tokens;
  tokens.reserve(kTokenRoles.size());
  for (const char* key : kTokenRoles)
    tokens.push_back(added_token_of(settings.value(key, Json()), /*is_special=*/true));
  std::ranges::move(tokens_of_own_roles(settings), std::back_inserter(tokens));
  return tokens;
}

std::vector<AddedToken> tokens_without_roles(const Json& settings) {
  std::vector<AddedToken> tokens;
  const Json older = settings.value("additional_special_tokens", Json());
  for (const Json& token : settings.value("extra_special_tokens", older))
    tokens.push_back(added_token_of(token, /*is_special=*/true));
  return tokens;
}

bool has_token(const std::vector<AddedToken>& tokens, const std::string& text) {
  return std::ranges::find(tokens, text, &AddedToken::text) != tokens.end();
}

// A map of extra tokens gives each a role.
void move_extra_roles(Json& settings) {
  if (!settings.value("extra_special_tokens", Json()).is_object()) return;
  settings["model_specific_special_tokens"].update(settings["extra_special_tokens"]);
  settings.erase("extra_special_tokens");
}

void refuse_unordered(const Vocabulary& vocabulary, const Json& settings) {
  std::string first;
  for (const AddedToken& token : tokens_of_own_roles(settings)) {
    if (token.text.empty() || vocabulary.find_added(token.text) != nullptr ||
        vocabulary.ids.find(token.text) != nullptr)
      continue;
    if (first.empty()) first = token.text;
    if (first != token.text) {
      throw TokenizerProblem(fmt::format("gives no ids to '{}' and '{}', as save_pretrained would",
                                         first, token.text));
    }
  }
}

}  // namespace

AddedToken added_token_of(const Json& token, bool is_special) {
  is_special |= is_set(token, "special");
  const bool says = token.contains("normalized") && token.at("normalized").is_boolean();
  return {.text = content_of(token),
          .is_special = is_special,
          .is_normalized = says ? is_set(token, "normalized") : !is_special,
          .takes_space_before = is_set(token, "lstrip"),
          .takes_space_after = is_set(token, "rstrip"),
          .is_whole_word = is_set(token, "single_word")};
}

void merge_older_token_files(Json& settings, const Json& added_in_file,
                             const std::filesystem::path& folder) {
  if (settings.contains("additional_special_tokens")) {
    settings.emplace("extra_special_tokens", Json(settings["additional_special_tokens"]));
    settings.erase("additional_special_tokens");
  }
  move_extra_roles(settings);
  if (settings.contains("added_tokens_decoder")) return;
  Json names = read_optional_object(folder / "special_tokens_map.json");
  move_extra_roles(names);
  for (const Json& token : names.value("extra_special_tokens", Json()))
    settings["extra_special_tokens"].push_back(token);
  names.erase("extra_special_tokens");
  settings.update(names);

  const std::vector<AddedToken> special = tokens_with_roles(settings);
  const Json extra = settings.value("extra_special_tokens", Json());
  Json& listed = settings["added_tokens_decoder"];
  const Json ids = read_optional_object(folder / "added_tokens.json");
  for (const auto& [text, id] : ids.items()) {
    listed[id.dump()]["content"] = text;
    listed[id.dump()]["special"] =
        has_token(special, text) || std::ranges::count(extra, text, content_of) > 0;
  }
  for (const Json& token : added_in_file) listed[token.at("id").dump()] = token;
}

void add_tokens_of_settings(Vocabulary& vocabulary, const Json& settings, bool resets_flags) {
  std::vector<AddedToken> named = tokens_with_roles(settings);
  std::map<int64_t, AddedToken> listed;
  for (const auto& [id, token] : settings.at("added_tokens_decoder").items()) {
    listed[Json::parse(id).get<int64_t>()] =
        added_token_of(token, has_token(named, content_of(token)));
  }
  for (const auto& [id, token] : listed) vocabulary.add(token);
  refuse_unordered(vocabulary, settings);
  std::ranges::move(tokens_without_roles(settings), std::back_inserter(named));
  std::vector<AddedToken> unlisted = named;
  std::erase_if(unlisted, [&](const auto& token) { return vocabulary.find_added(token.text); });
  for (const AddedToken& token : unlisted) vocabulary.add(token);
  if (!resets_flags) return;
  for (const AddedToken& token : named) vocabulary.add({.text = token.text});
}

std::optional<int32_t> id_of_role(const Vocabulary& vocabulary, const Json& settings,
                                  const std::string& key) {
  const AddedToken* token = vocabulary.find_added(content_of(settings.value(key, Json())));
  return token != nullptr ? std::optional(token->id) : std::nullopt;
}

}  // namespace fulmen::detail
