#include <fmt/format.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

#include <ranges>
#include <unicode/uchar.h>

namespace fulmen::detail {
namespace {

// Gives `take` the delimiters of a text, as matches, and what is between them.
using Cutter = std::function<void(std::string_view text, const Regex::Take& take)>;

Cutter cutter_of(Regex pattern) { return std::bind_front(&Regex::cut, std::move(pattern)); }

template <class Predicate>
Cutter at_characters(Predicate is_delimiter) {
  return [is_delimiter](std::string_view text, const Regex::Take& take) {
    size_t done = 0;
    for (std::string_view rest = text; !rest.empty();) {
      const size_t place = text.size() - rest.size();
      if (!is_delimiter(take_character(rest))) continue;
      if (place > done) take(text.substr(done, place - done), false);
      done = text.size() - rest.size();
      take(text.substr(place, done - place), true);
    }
    if (done < text.size()) take(text.substr(done), false);
  };
}

Cutter at_character(std::string_view character) {
  if (character.empty()) throw TokenizerProblem("has a pre_tokenizer with an empty delimiter");
  return at_characters([wanted = take_character(character)](auto code) { return code == wanted; });
}

bool is_punctuation(int32_t code) {
  return code < 0x80 ? code > ' ' && code < 0x7F && !u_isalnum(code)
                     : is_in_category(code, U_GC_P_MASK, kUnicodeOfBert);
}

bool is_numeric(int32_t code) { return is_in_category(code, U_GC_N_MASK, kNewestUnicode); }

// Whether a piece joins the one before it, by which of the two are delimiters.
using JoinRule = bool (*)(bool before, bool here);

JoinRule join_rule(const std::string& behavior) {
  if (behavior == "Isolated" || behavior == "Removed") return nullptr;
  if (behavior == "Contiguous") return [](bool before, bool here) { return before == here; };
  if (behavior == "MergedWithNext") return [](bool before, bool here) { return before && !here; };
  if (behavior == "MergedWithPrevious")
    return [](bool before, bool here) { return here && !before; };
  throw TokenizerProblem(fmt::format("has the behavior {}, which fulmen lacks", behavior));
}

PieceEncoder with_split(Cutter cutter, const std::string& behavior, PieceEncoder encoder,
                        bool inverts = false) {
  return [cut = std::move(cutter), next = std::move(encoder), joins = join_rule(behavior), inverts,
          removes = behavior == "Removed"](TextPiece whole, std::vector<int32_t>& ids) {
    std::string_view word = whole.text.substr(0, 0);
    bool was_delimiter = false;
    const auto flush = [&] {
      if (word.empty() || (removes && was_delimiter)) return;
      next({word, whole.is_first && word.data() == whole.text.data()}, ids);
    };
    const auto take = [&](std::string_view piece, bool is_match) {
      const bool is_delimiter = is_match != inverts;
      if (joins != nullptr && joins(was_delimiter, is_delimiter)) {
        word = {word.data(), word.size() + piece.size()};
      } else {
        flush();
        word = piece;
      }
      was_delimiter = is_delimiter;
    };
    cut(whole.text, std::cref(take));
    flush();
  };
}

PieceEncoder with_byte_level(const Json& step, PieceEncoder encoder) {
  encoder = [next = std::move(encoder), spelling = std::string()](
                TextPiece piece, std::vector<int32_t>& ids) mutable {
    spelling.clear();
    append_spelling(piece.text, spelling);
    next({spelling, piece.is_first}, ids);
  };
  if (is_set(step, "use_regex")) {
    const Regex words(R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
    encoder = with_split(cutter_of(words), "Isolated", std::move(encoder));
  }
  if (!is_set(step, "add_prefix_space")) return encoder;
  return [next = std::move(encoder)](TextPiece piece, std::vector<int32_t>& ids) {
    next({(piece.text.starts_with(' ') ? "" : " ") + std::string(piece.text), piece.is_first}, ids);
  };
}

PieceEncoder with_metaspace(const Json& step, PieceEncoder encoder) {
  const std::string mark = step.at("replacement");
  const std::string scheme = step.at("prepend_scheme");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    throw TokenizerProblem(fmt::format("has the prepend_scheme {}, which fulmen lacks", scheme));
  if (is_set(step, "split"))
    encoder = with_split(at_character(mark), "MergedWithNext", std::move(encoder));
  return [next = std::move(encoder), mark, scheme](TextPiece piece, std::vector<int32_t>& ids) {
    std::string text = replaced(piece.text, " ", mark);
    const bool prepends = scheme == "always" || (scheme == "first" && piece.is_first);
    if (prepends && !text.starts_with(mark)) text.insert(0, mark);
    next({text, piece.is_first}, ids);
  };
}

PieceEncoder with_step(const Json& step, PieceEncoder next) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") return with_byte_level(step, std::move(next));
  if (type == "Metaspace") return with_metaspace(step, std::move(next));
  if (type == "Split") {
    return with_split(cutter_of(pattern_of(step)), step.at("behavior"), std::move(next),
                      is_set(step, "invert"));
  }
  if (type == "Digits") {
    return with_split(at_characters(is_numeric),
                      is_set(step, "individual_digits") ? "Isolated" : "Contiguous",
                      std::move(next));
  }
  if (type == "Punctuation")
    return with_split(at_characters(is_punctuation), step.at("behavior"), std::move(next));
  if (type == "CharDelimiterSplit") {
    return with_split(at_character(step.at("delimiter").get<std::string>()), "Removed",
                      std::move(next));
  }
  // The rest cut at white space first.
  if (type == "BertPreTokenizer")
    next = with_split(at_characters(is_punctuation), "Isolated", std::move(next));
  if (type == "Whitespace")
    next = with_split(at_characters(is_word_character), "Contiguous", std::move(next));
  return with_split(at_characters(is_white_space), "Removed", std::move(next));
}

}  // namespace

PieceEncoder with_pre_tokenizer(const StageSteps& steps, PieceEncoder next) {
  for (const Json& step : steps | std::views::reverse) next = with_step(step, std::move(next));
  return next;
}

}  // namespace fulmen::detail
