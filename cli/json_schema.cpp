#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/json_schema.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/precisions.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace fulmen::detail {
namespace {

using OrderedJson = nlohmann::ordered_json;

// YAML 1.1, which Python reads, takes 1e-3 for text.
constexpr const char* kNumeral =
    R"(^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9_]+)([eE][-+]?[0-9]+)?$|^[-+]?\.?[iI][nN][fF]$)";

OrderedJson as_json(const Node& node) {
  if (node.is_null()) return nullptr;
  if (!node.is_scalar()) {
    OrderedJson all = node.is_map() ? OrderedJson::object() : OrderedJson::array();
    for (const Node& child : node.children)
      (node.is_map() ? all[child.key] : all.emplace_back()) = as_json(child);
    return all;
  }
  if (node.is_string) return node.text;
  if (const auto whole = node.as_integer()) return *whole;
  if (const auto number = node.as_number(); number && std::isfinite(*number)) return *number;
  if (const auto truth = node.as_boolean()) return *truth;
  return node.text;
}

OrderedJson of_types(std::vector<std::string> types) {
  // Everywhere, null means the default.
  types.emplace_back("null");
  return {{"type", types}};
}

OrderedJson any_of(std::vector<OrderedJson> forms) { return {{"anyOf", std::move(forms)}}; }

OrderedJson choices_of(const FieldSpec& field) {
  OrderedJson choices = OrderedJson::array();
  for (const std::string& choice : field.choices) choices.push_back(as_json(Node::scalar(choice)));
  for (const auto& [spelling, meaning] : field.aliases)
    choices.push_back(as_json(Node::scalar(spelling)));
  choices.push_back(nullptr);
  return {{"enum", choices}};
}

OrderedJson number_of(const FieldSpec& field, const std::string& type) {
  const std::map<std::string_view, const char*> keywords = {{"at least", "minimum"},
                                                            {"at most", "maximum"},
                                                            {"above", "exclusiveMinimum"},
                                                            {"below", "exclusiveMaximum"}};
  OrderedJson number = of_types({type, "string"});
  number["pattern"] = kNumeral;
  for (const FieldSpec::Bound& bound : field.bounds)
    number[keywords.at(bound.relation)] = bound.limit;
  return number;
}

// `type` is a codec's name. One that is not known here may hold anything.
OrderedJson value_of(const FieldSpec& field, const std::string& type) {
  constexpr std::string_view kList = "list of ";
  if (type.starts_with(kList)) {
    const std::vector<std::string> words = split(type.substr(kList.size()), ' ');
    const std::optional<int64_t> count = Node::scalar(words.front()).as_integer();
    const std::string item_type =
        type.substr(kList.size() + (count ? words.front().size() + 1 : 0));
    const OrderedJson item =
        value_of(field, count ? item_type.substr(0, item_type.size() - 1) : item_type);
    OrderedJson list = of_types({"array"});
    list["items"] = item;
    if (!count) return any_of({list, item});
    list["minItems"] = list["maxItems"] = *count;
    return list;
  }
  if (type.starts_with("map of ")) {
    OrderedJson map = of_types({"object"});
    map["additionalProperties"] = value_of(field, type.substr(type.find(" to ") + 4));
    return map;
  }
  if (!field.choices.empty()) return choices_of(field);
  OrderedJson value = OrderedJson::object();
  if (type == Codec<bool>::name()) value = of_types({"boolean"});
  if (type == Codec<int64_t>::name()) value = number_of(field, "integer");
  if (type == Codec<double>::name() || type == Codec<BatchCount>::name())
    value = number_of(field, "number");
  if (type == Codec<Duration>::name()) value = of_types({"string", "object", "integer"});
  if (type == Codec<std::string>::name() || type == Codec<std::filesystem::path>::name())
    value = of_types({"string", "number", "boolean"});
  return field.aliases.empty() ? value : any_of({value, choices_of(field)});
}

OrderedJson options_of(const Schema& schema) {
  OrderedJson options = of_types({"object"});
  options["properties"] = OrderedJson::object();
  options["additionalProperties"] = false;
  for (const FieldSpec& field : fields_of(schema)) {
    OrderedJson& option = options["properties"][field.name] = OrderedJson::object();
    if (field.use == FieldSpec::Use::without_effect) {
      option["description"] = "Accepted, and without effect";
    } else if (field.use == FieldSpec::Use::unsupported) {
      option = choices_of(field);
      option["description"] = "Supported only at its default. " + field.help;
    } else {
      option = value_of(field, field.type);
      option["description"] = field.help;
      if (!field.required && !field.type.empty()) option["default"] = as_json(field.write());
    }
  }
  return options;
}

template <class Options>
OrderedJson section_of() {
  Options options;
  const Schema schema = schema_of(options);
  return options_of(schema);
}

// The name in any letter case, by itself or as the end of a Python path.
std::string pattern_of(const std::string& name) {
  std::string pattern;
  for (const unsigned char letter : name) {
    if (std::isalpha(letter) != 0) {
      pattern += fmt::format("[{:c}{:c}]", std::toupper(letter), std::tolower(letter));
    } else {
      if (std::string_view(R"(\^$.*+?()[]{}|)").find(static_cast<char>(letter)) !=
          std::string::npos)
        pattern += '\\';
      pattern += static_cast<char>(letter);
    }
  }
  return R"((^|\.))" + pattern + "$";
}

OrderedJson object_of(const auto& registry) {
  std::vector<std::string> names;
  std::vector<std::string> patterns;
  OrderedJson by_class = OrderedJson::array();
  for (const auto& [name, entry] : registry.entries()) {
    names.push_back(name);
    patterns.push_back(pattern_of(name));
    OrderedJson& rule = by_class.emplace_back();
    rule["if"]["type"] = "object";
    rule["if"]["required"] = {"class_path"};
    rule["if"]["properties"]["class_path"]["pattern"] = patterns.back();
    OrderedJson& arguments = rule["then"]["properties"]["init_args"] =
        options_of(entry.blueprint().schema);
    arguments["description"] = entry.summary;
  }
  // `pattern` holds only for a name by itself, and the rest only for a map.
  OrderedJson object = of_types({"string", "object"});
  object["pattern"] = fmt::format("{}", fmt::join(patterns, "|"));
  object["examples"] = names;
  object["properties"]["class_path"] = {
      {"type", "string"}, {"pattern", object["pattern"]}, {"examples", names}};
  object["properties"]["init_args"] = of_types({"object"});
  object["additionalProperties"] = false;
  object["allOf"] = by_class;
  return object;
}

OrderedJson strategy_schema() {
  OrderedJson strategy = of_types({"string", "object"});
  strategy["examples"] = {"auto", "ddp", "zero"};
  strategy["properties"] = section_of<StrategyOptions>()["properties"];
  strategy["properties"]["class_path"] = {
      {"type", "string"}, {"examples", OrderedJson::array({"DDPStrategy", "ZeroStrategy"})}};
  for (const char* key : {"init_args", "dict_kwargs"})
    strategy["properties"][key] = section_of<StrategyOptions>();
  strategy["additionalProperties"] = false;
  return strategy;
}

}  // namespace

std::string json_schema(const Catalog& catalog) {
  OrderedJson root = {{"$schema", "http://json-schema.org/draft-07/schema#"},
                      {"title", "A fulmen config"}};
  root.update(section_of<Sections>());
  root["definitions"] = OrderedJson::object();
  OrderedJson& sections = root["properties"];
  sections["amp"].update(section_of<AmpOptions>());
  OrderedJson& trainer = sections["trainer"];
  trainer.update(section_of<TrainerSection>());
  trainer["properties"]["strategy"].update(strategy_schema());
  for (const PrecisionPolicy& policy : all_policies())
    trainer["properties"]["precision"]["examples"].push_back(policy.name);

  catalog.for_each([&](std::string_view section, const auto& registry) {
    const std::string name(section.substr(section.find('.') + 1));
    OrderedJson object = object_of(registry);
    if (name == "lr_scheduler")
      object["properties"]["interval"]["enum"] = {"epoch", "step", nullptr};
    if (name == "optimizer") object["properties"]["groups"]["type"] = {"array", "null"};
    if (name == section) {
      sections[name].update(object);
      return;
    }
    root["definitions"][name] = object;
    const OrderedJson one = {{"$ref", "#/definitions/" + name}};
    OrderedJson& option = trainer["properties"][name];
    if (name == "strategy") {
      option = {{"anyOf", {option, one}}};
      return;
    }
    option["if"]["type"] =
        name == "logger" ? OrderedJson::array({"array", "boolean"}) : OrderedJson("array");
    option["then"]["items"] = one;
    option["else"] = one;
  });
  return root.dump(2, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace fulmen::detail
