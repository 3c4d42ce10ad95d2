#pragma once

#include <fulmen/data/chat/value.h>

namespace fulmen::detail::jinja {

/// Arithmetic, a comparison, `in` or `~`.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

/// `subject.name`, which prefers a method, and `subject[key]`, which prefers an item.
Value attribute_of(const Value& subject, const Value& name);
Value item_of(const Value& subject, const Value& key);
Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step);

}  // namespace fulmen::detail::jinja
