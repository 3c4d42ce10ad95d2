#include <fulmen/data/text/vocabulary.h>

#include <algorithm>

namespace fulmen::detail {

void Vocabulary::add(AddedToken token) {
  if (token.text.empty()) return;
  if (const size_t* place = places_in_added_.find(token.text)) {
    AddedToken& known = added_[*place];
    token.id = known.id;
    if (known.is_special) token.is_normalized = known.is_normalized;
    token.is_special |= known.is_special;
    known = std::move(token);
    return;
  }
  next_id_ = std::max(next_id_, static_cast<int32_t>(std::max(ids.size(), scores.size())));
  const int32_t* id = ids.find(token.text);
  token.id = id != nullptr ? *id : next_id_;
  next_id_ = std::max(next_id_, token.id + 1);
  places_in_added_[token.text] = added_.size();
  added_.push_back(std::move(token));
}

const AddedToken* Vocabulary::find_added(std::string_view text) const {
  const size_t* place = places_in_added_.find(text);
  return place != nullptr ? &added_[*place] : nullptr;
}

}  // namespace fulmen::detail
