#include <fmt/format.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <queue>

namespace fulmen::detail {
namespace {

class BytePairs {
 public:
  BytePairs(const Json& model, const Vocabulary& vocabulary)
      : vocabulary_(&vocabulary),
        unknown_(model.at("unk_token")),
        prefix_(model.at("continuing_subword_prefix")),
        suffix_(model.at("end_of_word_suffix")),
        fuses_unknown_(is_set(model, "fuse_unk")),
        falls_back_to_bytes_(is_set(model, "byte_fallback")),
        prefers_whole_words_(is_set(model, "ignore_merges")) {
    merges_.reserve(vocabulary.merges.size());
    for (int32_t rank = 0; const auto& [left, right] : vocabulary.merges) {
      const auto id_of = [&](const std::string& token) { return need(token, "part of a merge"); };
      const uint64_t pair = pair_of(id_of(left), id_of(right));
      merges_[pair] = {rank++, id_of(left + right.substr(std::min(prefix_.size(), right.size())))};
    }
  }

  void operator()(TextPiece word, std::vector<int32_t>& ids) const {
    if (const int32_t* id = prefers_whole_words_ ? vocabulary_->ids.find(word.text) : nullptr) {
      ids.push_back(*id);
    } else {
      add_merged(letters_of(word.text), ids);
    }
  }

 private:
  static constexpr int32_t kMergedAway = -1;
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  static uint64_t pair_of(int32_t left, int32_t right) {
    return static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
  }

  int32_t need(const std::string& token, std::string_view role) const {
    if (const int32_t* id = vocabulary_->ids.find(token)) return *id;
    throw TokenizerProblem(fmt::format("the vocabulary lacks '{}', which is {}", token, role));
  }

  // Without an unk_token, a letter that the vocabulary lacks gives nothing. With one, that token
  // comes after any bytes that follow it, as in `tokenizers`.
  std::vector<int32_t> letters_of(std::string_view word) const {
    std::vector<int32_t> ids;
    ids.reserve(word.size());
    bool owes_unknown = false;
    const auto settle = [&] {
      if (std::exchange(owes_unknown, false)) ids.push_back(need(unknown_, "its unk_token"));
    };
    for (std::string letter; !word.empty(); letter = prefix_) {
      letter += take_letter(word);
      if (word.empty()) letter += suffix_;
      if (const int32_t* id = vocabulary_->ids.find(letter)) {
        settle();
        ids.push_back(*id);
      } else if (!falls_back_to_bytes_ || !add_byte_tokens(letter, *vocabulary_, ids)) {
        if (!fuses_unknown_) settle();
        owes_unknown = !unknown_.empty();
      }
    }
    settle();
    return ids;
  }

  // A queue of the possible merges over a linked list, since a word can be as long as the text.
  void add_merged(const std::vector<int32_t>& letters, std::vector<int32_t>& ids) const {
    struct Symbol {
      int32_t id;
      size_t before;
      size_t after;
    };
    const size_t size = letters.size();
    std::vector<Symbol> symbols(size);
    for (size_t place = 0; place < size; ++place)
      symbols[place] = {letters[place], place - 1, place + 1};
    const auto merge_at = [&](size_t place) -> const Merge* {
      if (place >= size || symbols[place].id == kMergedAway || symbols[place].after >= size)
        return nullptr;
      const auto found = merges_.find(pair_of(symbols[place].id, symbols[symbols[place].after].id));
      return found != merges_.end() ? &found->second : nullptr;
    };
    using Candidate = std::pair<int32_t, size_t>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
    const auto offer = [&](size_t place) {
      if (const Merge* merge = merge_at(place)) queue.emplace(merge->rank, place);
    };
    for (size_t place = 0; place < size; ++place) offer(place);
    while (!queue.empty()) {
      const auto [rank, place] = queue.top();
      queue.pop();
      const Merge* merge = merge_at(place);
      if (merge == nullptr || merge->rank != rank) continue;
      Symbol& left = symbols[place];
      Symbol& right = symbols[left.after];
      left = {merge->result, left.before, right.after};
      right.id = kMergedAway;
      if (left.after < size) symbols[left.after].before = place;
      offer(left.before);
      offer(place);
    }
    for (size_t place = 0; place < size; place = symbols[place].after)
      ids.push_back(symbols[place].id);
  }

  const Vocabulary* vocabulary_;
  std::string unknown_;
  std::string prefix_;
  std::string suffix_;
  bool fuses_unknown_;
  bool falls_back_to_bytes_;
  bool prefers_whole_words_;
  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace

PieceEncoder make_byte_pairs(const Json& model, const Vocabulary& vocabulary) {
  return BytePairs(model, vocabulary);
}

}  // namespace fulmen::detail
