#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/schema.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cmath>

namespace fulmen {

using detail::FieldSpec;

Field& Field::bound(FieldSpec::Bound added) {
  spec_->bounds.push_back(std::move(added));
  return *this;
}

Field& Field::one_of(std::vector<std::string> choices) {
  spec_->choices = std::move(choices);
  return *this;
}

Field& Field::alias(std::string spelling, std::string value) {
  spec_->aliases.emplace_back(std::move(spelling), std::move(value));
  return *this;
}

Field& Field::set(bool& flag) {
  flag = true;
  return *this;
}

void Schema::unsupported(std::string name, std::vector<std::string> defaults, std::string advice) {
  fields_.push_back({.name = std::move(name),
                     .help = std::move(advice),
                     .use = FieldSpec::Use::unsupported,
                     .choices = std::move(defaults)});
}

void Schema::without_effect(std::string name) {
  fields_.push_back({.name = std::move(name), .use = FieldSpec::Use::without_effect});
}

namespace detail {
namespace {

namespace fs = std::filesystem;

std::string qualified(const std::string& path, const std::string& name) {
  return path.empty() ? name : path + "." + name;
}

std::string range_of(const FieldSpec& field) {
  std::vector<std::string> parts;
  parts.reserve(field.bounds.size());
  for (const auto& bound : field.bounds) {
    parts.push_back(fmt::format("{} {}", bound.relation, bound.limit));
  }
  return fmt::format("{}", fmt::join(parts, " and "));
}

bool means(const Node& value, const std::string& spelling) {
  const Node other = Node::scalar(spelling);
  return lowercase(spelling) == lowercase(value.brief()) ||
         (value.as_boolean() && value.as_boolean() == other.as_boolean()) ||
         (value.as_number() && value.as_number() == other.as_number());
}

const std::string* find_choice(const FieldSpec& field, const Node& value) {
  const auto found = std::ranges::find_if(
      field.choices, [&](const std::string& choice) { return means(value, choice); });
  return found != field.choices.end() ? &*found : nullptr;
}

void check_exists(const Node& value) {
  std::string problem = problem_if_missing(Codec<fs::path>::read(value));
  if (!problem.empty()) throw BadValue(value.where, std::move(problem));
}

// Checks each scalar in `value`, and respells choices.
void apply_limits(const FieldSpec& field, Node& value) {
  for (Node& item : value.children) apply_limits(field, item);
  if (!value.is_scalar()) return;
  // A field without a type holds a whole section, whose options are read later.
  if (!value.unresolved.empty() && !field.type.empty()) {
    if (!value.may_be_text || !field.type.ends_with(Codec<std::string>::name()))
      throw BadValue(value.where, value.unresolved);
    warn(fmt::format(R"({}: option '{}' {} It is kept as text; write \${{ to mean that.)",
                     value.where.label, field.name, value.unresolved));
  }
  for (const auto& [spelling, meaning] : field.aliases) {
    if (means(value, spelling)) value.text = meaning;
  }
  if (!field.choices.empty()) {
    const std::string* choice = find_choice(field, value);
    if (choice == nullptr) {
      throw BadValue(
          value.where,
          fmt::format("cannot be '{}'. {}", value.reference.empty() ? value.text : value.reference,
                      suggest(value.text, field.choices)));
    }
    value.text = *choice;
  }
  if (field.must_exist) check_exists(value);
  const auto number = value.as_number();
  if (!number || std::isnan(*number)) return;
  if (field.holds_numbers && std::isinf(*number) && !field.allow_infinity) {
    refuse_value(value, "a finite number");
  }
  for (const auto& bound : field.bounds) {
    if (!bound.holds(*number, bound.limit)) refuse_value(value, range_of(field));
  }
}

void read_field(const FieldSpec& field, Node value) {
  if (field.use == FieldSpec::Use::without_effect) return;
  if (field.use == FieldSpec::Use::unsupported) {
    if (value.is_null() || find_choice(field, value) != nullptr) return;
    throw BadValue(
        value.where,
        fmt::format("is not supported at '{}'. {} Remove it, or set it to {}.", value.brief(),
                    field.help, field.choices.empty() ? "null" : field.choices.front()));
  }
  if (value.is_null() && !field.holds_null) return;
  apply_limits(field, value);
  field.read(value);
}

bool is_blank(const Node* value) {
  return value == nullptr || (value->text.empty() && value->children.empty());
}

std::vector<std::string> active_names(const Schema& schema) {
  std::vector<std::string> names;
  for (const FieldSpec& field : fields_of(schema)) {
    if (field.use == FieldSpec::Use::active) names.push_back(field.name);
  }
  return names;
}

std::string default_of(const FieldSpec& field) {
  const Node value = field.write();
  if (!value.is_string) return value.brief();
  return value.text.empty() ? "\"\"" : value.text;
}

}  // namespace

const std::deque<FieldSpec>& fields_of(const Schema& schema) { return schema.fields_; }

bool has_option(const Schema& schema, std::string_view name) {
  return std::ranges::count(fields_of(schema), name, &FieldSpec::name) > 0;
}

void read_options(const Schema& schema, const Node& map, const std::string& path) {
  if (!map.is_map() && !map.is_null()) {
    map.where.fail(fmt::format("'{}' must hold lines of the form 'name: value', not '{}'.",
                               path.empty() ? "the config" : path, map.brief()));
  }
  const auto& fields = fields_of(schema);
  std::vector<std::string> unused;
  for (const Node& entry : map.children) {
    const std::string name = qualified(path, entry.key);
    const auto field = std::ranges::find(fields, entry.key, &FieldSpec::name);
    if (field == fields.end() && entry.for_replaced_class) {
      note(fmt::format("{}: dropping '{}', which belongs to the class that was replaced.",
                       entry.key_where.label, name));
      continue;
    }
    if (field == fields.end()) {
      entry.key_where.fail(
          fmt::format("unknown option '{}'. {}", name, suggest(entry.key, active_names(schema))));
    }
    if (field->use == FieldSpec::Use::without_effect && !entry.is_null()) unused.push_back(name);
    try {
      read_field(*field, entry);
    } catch (const BadValue& bad) {
      bad.where.fail(fmt::format("option '{}' {}", name, bad.problem));
    }
  }
  if (!unused.empty())
    note(
        fmt::format("note: fulmen has no use for {}. No result changes.", fmt::join(unused, ", ")));
  for (const FieldSpec& field : fields) {
    if (field.required && is_blank(map.find(field.name))) {
      map.where.fail(fmt::format("option '{}' is required. Set it to: {}.",
                                 qualified(path, field.name), field.help));
    }
  }
}

Node write_options(const Schema& schema) {
  Node map = Node::map();
  for (const FieldSpec& field : fields_of(schema)) {
    if (field.use == FieldSpec::Use::active) map.set(field.name, field.write());
  }
  return map;
}

std::string options_help(const Schema& schema) {
  std::string text;
  for (const FieldSpec& field : fields_of(schema)) {
    if (field.use != FieldSpec::Use::active) continue;
    std::vector<std::string> facts = {
        field.choices.empty() ? field.type : fmt::format("{}", fmt::join(field.choices, " | ")),
        range_of(field), field.required ? "required" : "default " + default_of(field)};
    std::erase(facts, "");
    text += fmt::format("  {} ({})\n      {}\n", field.name, fmt::join(facts, ", "), field.help);
  }
  return text.empty() ? "  No options.\n" : text;
}

}  // namespace detail
}  // namespace fulmen
