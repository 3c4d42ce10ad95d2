#include <fmt/format.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <ranges>

namespace fulmen::detail {
namespace {

// Cuts a word into the tokens whose scores have the highest sum.
class Unigram {
 public:
  Unigram(const Json& model, const Vocabulary& vocabulary)
      : vocabulary_(&vocabulary),
        unknown_(model.at("unk_id")),
        falls_back_to_bytes_(is_set(model, "byte_fallback")) {
    if (vocabulary.scores.empty() || unknown_ >= std::ssize(vocabulary.scores))
      throw TokenizerProblem("the vocabulary lacks the token of its unk_id");
    unknown_score_ = std::ranges::min(vocabulary.scores, {}, &ScoredToken::score).score - 10;
    for (const auto& [token, id] : vocabulary.ids) longest_ = std::max(longest_, token.size());
  }

  void operator()(TextPiece word, std::vector<int32_t>& ids) const {
    const std::vector<Path> best = best_paths(word.text);
    std::vector<std::string_view> tokens;
    for (size_t end = word.text.size(); end > 0;) {
      size_t begin = best[end].start;
      // Unknown letters in a row are one token.
      while (best[end].id == unknown_ && begin > 0 && best[begin].id == unknown_)
        begin = best[begin].start;
      tokens.push_back(word.text.substr(begin, end - begin));
      end = begin;
    }
    for (const std::string_view token : tokens | std::views::reverse) {
      const int32_t* id = vocabulary_->ids.find(token);
      if (id == nullptr && unknown_ < 0)
        throw TokenizerProblem(fmt::format("has no token for '{}', and no unk_id", token));
      if (id != nullptr || !falls_back_to_bytes_ || !add_byte_tokens(token, *vocabulary_, ids))
        ids.push_back(id != nullptr ? *id : unknown_);
    }
  }

 private:
  // The best way to a place in the word, and its last token.
  struct Path {
    double score = -std::numeric_limits<double>::infinity();
    size_t start = 0;
    int32_t id = 0;
  };

  std::vector<Path> best_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    best.front().score = 0;
    for (std::string_view rest = word; !rest.empty();) {
      const size_t start = word.size() - rest.size();
      const auto offer = [&](size_t end, int32_t id, double score) {
        score += best[start].score;
        if (score > best[end].score) best[end] = {score, start, id};
      };
      take_character(rest);
      const size_t letter_end = word.size() - rest.size();
      const size_t last = std::max(letter_end, std::min(word.size(), start + longest_));
      for (size_t end = letter_end; end <= last; ++end) {
        if (end > letter_end && end < word.size() && !starts_character(word[end])) continue;
        if (const int32_t* id = vocabulary_->ids.find(word.substr(start, end - start))) {
          offer(end, *id, vocabulary_->scores[*id].score);
        } else if (end == letter_end) {
          offer(end, unknown_, unknown_score_);
        }
      }
    }
    return best;
  }

  const Vocabulary* vocabulary_;
  int32_t unknown_;
  bool falls_back_to_bytes_;
  double unknown_score_ = 0;
  size_t longest_ = 0;
};

}  // namespace

PieceEncoder make_unigram(const Json& model, const Vocabulary& vocabulary) {
  return Unigram(model, vocabulary);
}

}  // namespace fulmen::detail
