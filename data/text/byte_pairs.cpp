#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/data/text/byte_pairs.h>

#include <algorithm>
#include <queue>

namespace fulmen::detail {

BytePairs::BytePairs(const Vocabulary& vocabulary) : splitter_(vocabulary.pipeline.digits) {
  std::unordered_map<std::string_view, int32_t> ids;
  for (const Vocabulary::Token& token : vocabulary.tokens) ids.emplace(token.bytes, token.id);
  const auto id_of = [&](const std::string& bytes) {
    if (const auto found = ids.find(bytes); found != ids.end()) return found->second;
    throw InputError(
        fmt::format("{}: the vocabulary lacks '{}', which is part of a merge. Use the "
                    "files of one byte-level BPE tokenizer.",
                    vocabulary.source, bytes));
  };
  // SmolLM2 lacks some control characters and bytes that UTF-8 never has. They give no token.
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    const auto found = ids.find(std::string(1, static_cast<char>(byte)));
    byte_ids_[byte] = found != ids.end() ? found->second : kNoToken;
  }
  for (int32_t rank = 0; const auto& [left, right] : vocabulary.merges)
    merges_[pair_of(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
}

const BytePairs::Merge* BytePairs::merge_of(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_of(left, right));
  return found != merges_.end() ? &found->second : nullptr;
}

// A queue of the possible merges over a linked list, since a word can be as long as the text.
std::vector<int32_t> BytePairs::merged(std::string_view given) const {
  std::string word(given);
  std::erase_if(word, [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)] == kNoToken; });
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
        place < word.size() && symbols[place].id != kNoToken && symbols[place].after < word.size();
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
    right.id = kNoToken;
    if (left.after < word.size()) symbols[left.after].before = place;
    offer(left.before);
    offer(place);
  }
  std::vector<int32_t> ids;
  for (size_t place = 0; place < word.size(); place = symbols[place].after)
    ids.push_back(symbols[place].id);
  return ids;
}

void BytePairs::encode_word(std::string_view word, std::vector<int32_t>& ids) {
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

size_t BytePairs::encode(std::string_view text, size_t limit, std::vector<int32_t>& ids) {
  size_t done = 0;
  splitter_.split(text, [&](std::string_view word) {
    if (static_cast<size_t>(word.data() - text.data()) + word.size() > limit) return;
    encode_word(word, ids);
    done += word.size();
  });
  return done;
}

}  // namespace fulmen::detail
