#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/data/tokenizer.h>

#include <algorithm>
#include <queue>

namespace fulmen::detail {

Tokenizer::Tokenizer(const Vocabulary& vocabulary) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (const auto& [bytes, id] : vocabulary.tokens) {
    ids.emplace(bytes, id);
    bytes_of_id_[id] = bytes;
  }
  const auto id_of = [&](const std::string& bytes) {
    if (const auto found = ids.find(bytes); found != ids.end()) return found->second;
    throw InputError(
        fmt::format("{}: the vocabulary lacks '{}', which is a byte or part of a merge. Use the "
                    "files of one byte-level BPE tokenizer.",
                    vocabulary.source, bytes));
  };
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte)
    byte_ids_[byte] = id_of(std::string(1, static_cast<char>(byte)));
  for (int32_t rank = 0; const auto& [left, right] : vocabulary.merges)
    merges_[pair_of(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  for (const Vocabulary::Token& token : vocabulary.added) {
    added_[static_cast<uint8_t>(token.bytes.front())].push_back(token);
    bytes_of_id_[token.id] = token.bytes;
    longest_added_ = std::max(longest_added_, token.bytes.size());
  }
  for (auto& tokens : added_)
    std::ranges::stable_sort(tokens, std::greater(),
                             [](const auto& token) { return token.bytes.size(); });
}

const Tokenizer::Merge* Tokenizer::merge_of(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_of(left, right));
  return found != merges_.end() ? &found->second : nullptr;
}

// A queue of the possible merges over a linked list, since a word can be as long as the text.
std::vector<int32_t> Tokenizer::merged(std::string_view word) const {
  constexpr int32_t kGone = -1;
  struct Symbol {
    int32_t id;
    size_t before;
    size_t after;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (size_t place = 0; place < word.size(); ++place)
    symbols.push_back({byte_ids_[static_cast<uint8_t>(word[place])], place - 1, place + 1});
  const auto merge_at = [&](size_t place) {
    const bool has_pair =
        place < word.size() && symbols[place].id != kGone && symbols[place].after < word.size();
    return has_pair ? merge_of(symbols[place].id, symbols[symbols[place].after].id) : nullptr;
  };
  using Candidate = std::pair<int32_t, size_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](size_t place) {
    if (const Merge* merge = merge_at(place)) queue.emplace(merge->rank, place);
  };
  for (size_t place = 0; place < word.size(); ++place) offer(place);
  while (!queue.empty()) {
    const auto [rank, place] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != rank) continue;
    Symbol& left = symbols[place];
    Symbol& right = symbols[left.after];
    left = {merge->result, left.before, right.after};
    right.id = kGone;
    if (left.after < word.size()) symbols[left.after].before = place;
    offer(left.before);
    offer(place);
  }
  std::vector<int32_t> ids;
  for (size_t place = 0; place < word.size(); place = symbols[place].after)
    ids.push_back(symbols[place].id);
  return ids;
}

void Tokenizer::encode_word(std::string_view word, std::vector<int32_t>& ids) {
  constexpr size_t kMostKnownWords = 200'000;
  constexpr size_t kLongestKnownWord = 64;
  if (word.size() > kLongestKnownWord) {
    std::ranges::copy(merged(word), std::back_inserter(ids));
    return;
  }
  if (known_words_.size() >= kMostKnownWords) known_words_.clear();
  std::vector<int32_t>& known = known_words_[std::string(word)];
  if (known.empty()) known = merged(word);
  ids.insert(ids.end(), known.begin(), known.end());
}

const Vocabulary::Token* Tokenizer::added_token_at(std::string_view text) const {
  for (const Vocabulary::Token& token : added_[static_cast<uint8_t>(text.front())]) {
    if (text.starts_with(token.bytes)) return &token;
  }
  return nullptr;
}

size_t Tokenizer::encode(std::string_view text, bool more_follows, std::vector<int32_t>& ids) {
  // Where a word ends depends on the next two characters, and on whether an added token starts
  // there.
  const size_t undecided = more_follows ? longest_added_ + 8 : 0;
  size_t done = 0;
  const auto is_decided = [&](size_t end) { return end + undecided <= text.size(); };
  while (done < text.size()) {
    const Vocabulary::Token* added = nullptr;
    size_t end = done;
    for (; end < text.size(); ++end) {
      added = added_token_at(text.substr(end));
      if (added != nullptr) break;
    }
    splitter_.split(text.substr(done, end - done), [&](std::string_view word) {
      if (!is_decided(word.data() - text.data() + word.size())) return;
      encode_word(word, ids);
      done += word.size();
    });
    if (added == nullptr || !is_decided(end)) break;
    ids.push_back(added->id);
    done += added->bytes.size();
  }
  return done;
}

std::string Tokenizer::decode(std::span<const int64_t> ids) const {
  std::string text;
  for (const int64_t id : ids) {
    const auto found = bytes_of_id_.find(id);
    text += found != bytes_of_id_.end() ? found->second : "\xEF\xBF\xBD";
  }
  return text;
}

}  // namespace fulmen::detail
