#include <fmt/format.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/vocabulary_files.h>

namespace fulmen::detail {
namespace {

void read_ids(Vocabulary& vocabulary, const Json& ids) {
  constexpr int64_t kMostTokens = 1 << 24;
  if (!ids.is_object() || ids.empty()) throw TokenizerProblem("has no map from tokens to ids");
  for (const auto& [token, id] : ids.items()) {
    if (!id.is_number_integer() || id < 0 || id >= kMostTokens) {
      throw TokenizerProblem(
          fmt::format("has a token id that is not from 0 to {}", kMostTokens - 1));
    }
    vocabulary.ids[token] = id.get<int32_t>();
  }
}

void add_merge(Vocabulary& vocabulary, const std::vector<std::string>& pair) {
  if (pair.size() != 2) {
    throw TokenizerProblem(
        fmt::format("merge {} is not of two tokens", vocabulary.merges.size() + 1));
  }
  vocabulary.merges.emplace_back(pair[0], pair[1]);
}

std::vector<std::string> lines_of_file(const std::filesystem::path& file) {
  std::vector<std::string> lines = split(decoded_text(read_file(file), file), '\n');
  if (!lines.empty() && lines.back().empty()) lines.pop_back();
  return lines;
}

bool is_two_tokens(std::string_view token, const Vocabulary& vocabulary) {
  for (size_t cut = 1; cut < token.size(); ++cut) {
    if (vocabulary.ids.find(token.substr(0, cut)) != nullptr &&
        vocabulary.ids.find(token.substr(cut)) != nullptr)
      return true;
  }
  return false;
}

}  // namespace

void read_model_tokens(Vocabulary& vocabulary, const Json& model) {
  const Json& tokens = model.at("vocab");
  if (tokens.is_array()) {
    for (const Json& token : tokens) {
      const std::string text = token.at(0);
      vocabulary.ids[text] = static_cast<int32_t>(vocabulary.scores.size());
      vocabulary.scores.push_back({text, token.at(1)});
    }
    return;
  }
  read_ids(vocabulary, tokens);
  if (!model.contains("merges")) return;
  for (const Json& merge : model.at("merges")) {
    add_merge(vocabulary, merge.is_string() ? split(merge.get<std::string>(), ' ')
                                            : merge.get<std::vector<std::string>>());
  }
}

void read_byte_pair_files(Vocabulary& vocabulary, const std::filesystem::path& folder) {
  with_json_file(folder / "vocab.json", [&](const Json& ids) {
    with_tokenizer_path(folder / "vocab.json", [&] { read_ids(vocabulary, ids); });
  });
  with_tokenizer_path(folder / "merges.txt", [&] {
    for (const std::string& line : lines_of_file(folder / "merges.txt")) {
      if (!line.empty() && !line.starts_with("#version")) add_merge(vocabulary, split(line, ' '));
    }
  });
}

void read_token_lines(Vocabulary& vocabulary, const std::filesystem::path& file) {
  for (int32_t id = 0; const std::string& line : lines_of_file(file))
    vocabulary.ids[without_space_after(line)] = id++;
}

void check_merges_are_whole(const Vocabulary& vocabulary) {
  TextMap<bool> made;
  for (const auto& [left, right] : vocabulary.merges) made[left + right] = true;
  const size_t unmade = std::ranges::count_if(vocabulary.ids, [&](const auto& token) {
    return made.find(token.first) == nullptr && vocabulary.find_added(token.first) == nullptr &&
           is_two_tokens(token.first, vocabulary);
  });
  // A whole vocabulary may have a few tokens that were put in by hand.
  const size_t merges = vocabulary.merges.size();
  if (unmade > (merges == 0 ? 0 : std::max<size_t>(100, merges / 20))) {
    throw TokenizerProblem(
        fmt::format("has {} merges, and lacks those of {} tokens in vocab.json", merges, unmade));
  }
}

}  // namespace fulmen::detail
