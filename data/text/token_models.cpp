#include <fmt/format.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

namespace fulmen::detail {
namespace {

int32_t id_of_unknown(const Json& model, const Vocabulary& vocabulary) {
  const std::string token = model.at("unk_token");
  if (const int32_t* id = vocabulary.ids.find(token)) return *id;
  throw TokenizerProblem(fmt::format("the vocabulary lacks its unk_token '{}'", token));
}

PieceEncoder make_word_level(const Json& model, const Vocabulary& vocabulary) {
  return [&vocabulary, unknown = id_of_unknown(model, vocabulary)](TextPiece word,
                                                                   std::vector<int32_t>& ids) {
    const int32_t* id = vocabulary.ids.find(word.text);
    ids.push_back(id != nullptr ? *id : unknown);
  };
}

// The longest piece that the vocabulary has, again and again.
bool add_word_pieces(std::string_view word, const std::string& prefix, const Vocabulary& vocabulary,
                     std::vector<int32_t>& ids) {
  for (size_t marked = 0; !word.empty(); marked = prefix.size()) {
    std::string piece = prefix.substr(0, marked).append(word);
    while (piece.size() > marked && vocabulary.ids.find(piece) == nullptr) piece.pop_back();
    if (piece.size() == marked) return false;
    ids.push_back(*vocabulary.ids.find(piece));
    word.remove_prefix(piece.size() - marked);
  }
  return true;
}

PieceEncoder make_word_pieces(const Json& model, const Vocabulary& vocabulary) {
  return [&vocabulary, unknown = id_of_unknown(model, vocabulary),
          prefix = model.at("continuing_subword_prefix").get<std::string>(),
          most = model.at("max_input_chars_per_word").get<int64_t>()](TextPiece word,
                                                                      std::vector<int32_t>& ids) {
    const size_t before = ids.size();
    if (std::ranges::count_if(word.text, starts_character) <= most &&
        add_word_pieces(word.text, prefix, vocabulary, ids))
      return;
    ids.resize(before);
    ids.push_back(unknown);
  };
}

// Most words of a text come again. Each has one place in the table, which it takes from any other.
PieceEncoder with_cache(PieceEncoder encoder) {
  constexpr size_t kPlaces = 1 << 18;
  constexpr size_t kLongestWord = 128;
  // Short strings hold their content themselves, so a usual word is found in one read of memory.
  struct alignas(64) Known {
    std::string word;
    std::u32string ids;
  };
  return [next = std::move(encoder), table = std::vector<Known>(kPlaces)](
             TextPiece word, std::vector<int32_t>& ids) mutable {
    Known& known = table[std::hash<std::string_view>()(word.text) % kPlaces];
    if (known.word == word.text) {
      for (const char32_t id : known.ids) ids.push_back(static_cast<int32_t>(id));
      return;
    }
    const int64_t before = std::ssize(ids);
    next(word, ids);
    if (word.text.size() > kLongestWord) return;
    known.word = word.text;
    known.ids.assign(ids.begin() + before, ids.end());
  };
}

}  // namespace

bool add_byte_tokens(std::string_view text, const Vocabulary& vocabulary,
                     std::vector<int32_t>& ids) {
  const size_t before = ids.size();
  for (const char byte : text) {
    const int32_t* id = vocabulary.ids.find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)));
    if (id == nullptr) {
      ids.resize(before);
      return false;
    }
    ids.push_back(*id);
  }
  return true;
}

PieceEncoder make_model(const TokenizerSpec& spec) {
  const std::string type = spec.model.at("type");
  if (type == "WordLevel") return make_word_level(spec.model, spec.vocabulary);
  if (type == "WordPiece") return with_cache(make_word_pieces(spec.model, spec.vocabulary));
  if (type == "Unigram") return with_cache(make_unigram(spec.model, spec.vocabulary));
  return with_cache(make_byte_pairs(spec.model, spec.vocabulary));
}

}  // namespace fulmen::detail
