#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace fulmen::detail {

/// A map that a string_view can search.
template <class Value>
class TextMap {
 public:
  const Value* find(std::string_view text) const {
    const auto found = values_.find(text);
    return found != values_.end() ? &found->second : nullptr;
  }
  Value& operator[](std::string_view text) { return values_[std::string(text)]; }
  size_t size() const { return values_.size(); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, Value, Hash, std::equal_to<>> values_;
};

/// A token that is cut out of a text before the model sees it, such as "<|endoftext|>".
struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool is_special = true;
  /// It is looked for after the normalizer has run.
  bool is_normalized = false;
  bool takes_space_before = false;
  bool takes_space_after = false;
  bool is_whole_word = false;
};

struct ScoredToken {
  std::string text;
  double score = 0;
};

/// A tokenizer's tokens, spelled as in its files.
class Vocabulary {
 public:
  struct Roles {
    std::optional<int32_t> end_of_text;
    std::optional<int32_t> padding;
  };

  /// Gives the token its id as `tokenizers` does, whatever a file says: the one that its text has
  /// already, or else the next. Call it once `ids` is complete.
  void add(AddedToken token);
  const std::vector<AddedToken>& added() const { return added_; }
  /// Null if there is none.
  const AddedToken* find_added(std::string_view text) const;

  /// The model's tokens.
  TextMap<int32_t> ids;
  /// For Unigram, by id. A text may be there twice.
  std::vector<ScoredToken> scores;
  /// For BPE. Earlier ones come first.
  std::vector<std::pair<std::string, std::string>> merges;

 private:
  std::vector<AddedToken> added_;
  TextMap<size_t> places_in_added_;
  int32_t next_id_ = 0;
};

}  // namespace fulmen::detail
