#include <fmt/format.h>
#include <fulmen/data/chat/value.h>

#include <algorithm>
#include <array>

namespace fulmen::detail::jinja {
namespace {

// A namespace counts as this deep, and holds only what is shallower, so it never holds itself.
constexpr size_t kNamespaceDepth = 80;
constexpr size_t kDeepestValue = 100;

void put_entry(Entries& entries, Value key, Value value) {
  const auto found = std::ranges::find(entries, key, &Entries::value_type::first);
  if (found == entries.end()) {
    entries.emplace_back(std::move(key), std::move(value));
  } else {
    found->second = std::move(value);
  }
}

}  // namespace

void Extent::include(const Value& value) {
  Extent inner{0, 1};
  if (const auto* text = value.as<Text>()) inner.size += text->size();
  if (const auto* list = value.as<List>()) inner = list->extent;
  if (const auto* loop = value.as<Loop>()) inner = loop->list->extent;
  if (const auto* dict = value.as<Dict>()) inner = dict->extent;
  depth = std::max(depth, inner.depth + 1);
  size += inner.size + 16;
  if (depth > kDeepestValue || size > Text::kLongest)
    throw TemplateError("a value is too deep, or grows beyond 64 MB");
}

const Value* Dict::find(const Value& key) const {
  const auto found = std::ranges::find(entries, key, &Entries::value_type::first);
  return found != entries.end() ? &found->second : nullptr;
}

Value Value::list_of(Values items, Sequence kind) {
  Extent extent;
  for (const Value& item : items) extent.include(item);
  Value result;
  result.data_ = std::make_shared<const List>(List{std::move(items), kind, extent});
  return result;
}

Value Value::dict_of(Entries entries, bool is_namespace) {
  Dict dict{{}, is_namespace, {.depth = is_namespace ? kNamespaceDepth : 1}};
  for (auto& [key, value] : entries) {
    dict.extent.include(key);
    dict.extent.include(value);
    put_entry(dict.entries, std::move(key), std::move(value));
  }
  Value result;
  result.data_ = std::make_shared<const Dict>(std::move(dict));
  return result;
}

void Value::assign(const std::string& name, const Value& value) const {
  if (!is<Dict>() || is_mapping()) refuse("a namespace");
  Extent extent;
  extent.include(value);
  if (extent.depth > kNamespaceDepth)
    throw TemplateError("a namespace is given another, or a value that is too deep");
  put_entry(as<Dict>()->entries, name, value);
}

bool Value::is_mapping() const { return is<Dict>() && !as<Dict>()->is_namespace; }

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  if (const auto* own = as<Text>()) return own->size() > 0;
  if (const auto* own = as<List>()) return !own->items.empty() || own->kind == Sequence::lazy;
  if (is_mapping()) return !entries().empty();
  return !is<Undefined>() && !is_none();
}

void Value::refuse(std::string_view wanted) const {
  constexpr std::array kTypes = {"nothing", "none",   "a boolean", "an integer", "a number",
                                 "a text",  "a list", "a dict",    "a loop",     "a function"};
  if (const auto* undefined = as<Undefined>())
    throw TemplateError(fmt::format("'{}' is undefined", undefined->name));
  throw TemplateError(
      fmt::format("{} stands where {} is needed", kTypes.at(data_.index()), wanted));
}

int64_t Value::integer() const {
  if (!is_integer()) refuse("an integer");
  return is<bool>() ? static_cast<int64_t>(*as<bool>()) : *as<int64_t>();
}

double Value::number() const {
  if (!is_number()) refuse("a number");
  return is<double>() ? *as<double>() : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (!is<Text>()) refuse("a text");
  return *as<Text>();
}

const Entries& Value::entries() const {
  if (!is_mapping()) refuse("a dict");
  return as<Dict>()->entries;
}

std::shared_ptr<const List> Value::iterated() const {
  if (is<List>()) return std::get<std::shared_ptr<const List>>(data_);
  Values all;
  if (const auto* own = as<Text>()) {
    const std::vector<size_t> starts = own->character_starts();
    if (starts.size() > Text::kLongest / 16) throw TemplateError("a text is too long for a loop");
    for (size_t place = 1; place < starts.size(); ++place)
      all.emplace_back(own->part(starts[place - 1], starts[place]));
  } else if (is_mapping()) {
    for (const auto& entry : entries()) all.push_back(entry.first);
  } else if (!is<Undefined>()) {
    refuse("a list");
  }
  return list_of(std::move(all)).iterated();
}

Values Value::items() const { return iterated()->items; }

bool Value::operator==(const Value& other) const {
  if (is_integer() && other.is_integer()) return integer() == other.integer();
  if (is_number() && other.is_number()) return number() == other.number();
  if (data_.index() != other.data_.index()) return false;
  if (is<Text>()) return text().bytes() == other.text().bytes();
  if (const auto* own = as<List>())
    return own->kind == other.as<List>()->kind && own->items == other.as<List>()->items;
  if (is_mapping() && other.is_mapping()) {
    return entries().size() == other.entries().size() &&
           std::ranges::all_of(entries(), [&](const auto& entry) {
             const Value* theirs = other.as<Dict>()->find(entry.first);
             return theirs != nullptr && *theirs == entry.second;
           });
  }
  return is<Dict>() ? as<Dict>() == other.as<Dict>() : is_none() || is<Undefined>();
}

bool Value::operator<(const Value& other) const {
  if (is<Text>()) return text().bytes() < other.text().bytes();
  if (!is<List>() || !other.is<List>()) return number() < other.number();
  const Values& own = as<List>()->items;
  const Values& theirs = other.as<List>()->items;
  const auto [left, right] = std::mismatch(own.begin(), own.end(), theirs.begin(), theirs.end());
  return right != theirs.end() && (left == own.end() || *left < *right);
}

}  // namespace fulmen::detail::jinja
