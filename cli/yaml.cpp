#include <fmt/format.h>
#include <fulmen/cli/yaml.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>

namespace fulmen::detail {
namespace {

// Far above real use. An alias can refer to itself, or multiply a small file beyond any memory.
constexpr int kMaxDepth = 64;
constexpr int kMaxValues = 100'000;

// YAML ends a line at a lone carriage return too, but yaml-cpp does not.
std::string with_line_feeds(std::string text) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

// yaml-cpp's own messages do not name these causes, and an editor does not show them.
std::string advice_on(const std::string& text) {
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    if (line.substr(0, line.find_first_not_of(" \t")).find('\t') != std::string::npos) {
      return fmt::format("Line {} is indented with a tab: use spaces.", number);
    }
    if (line.substr(0, line.find('#')).find("\xC2\xA0") != std::string::npos) {
      return fmt::format(
          "Line {} holds a non-breaking space, as text copied from a page may: retype it.", number);
    }
    if (line.starts_with("```"))
      return fmt::format("Line {} is a Markdown fence: remove it.", number);
  }
  return "Check the indentation, brackets and quotes here and just above.";
}

class Reader {
 public:
  Reader(Location source, bool with_lines) : source_(std::move(source)), with_lines_(with_lines) {}

  Node read(const std::string& text) {
    try {
      std::vector<YAML::Node> documents = YAML::LoadAll(with_line_feeds(text));
      while (!documents.empty() && documents.back().IsNull()) documents.pop_back();
      if (documents.size() > 1) {
        at(documents[1].Mark())
            .fail(
                "a second document starts here. Remove the '---' before it, or move it to a file "
                "of its own and pass --config twice.");
      }
      return documents.empty() ? Node{.where = source_} : convert(documents.front(), 0);
    } catch (const YAML::Exception& error) {
      at(error.mark)
          .fail(fmt::format("this is not valid YAML: {}. {}", error.msg, advice_on(text)));
    }
  }

 private:
  Location at(const YAML::Mark& mark) const {
    if (!with_lines_ || mark.is_null()) return source_;
    return {fmt::format("{}:{}:{}", source_.label, mark.line + 1, mark.column + 1), source_.folder};
  }

  Node convert(const YAML::Node& yaml, int depth) {
    const Location where = at(yaml.Mark());
    if (depth > kMaxDepth || ++values_ > kMaxValues) {
      where.fail(fmt::format(
          "the config nests deeper than {} levels, or holds over {} values. Check its aliases.",
          kMaxDepth, kMaxValues));
    }
    if (yaml.IsScalar()) return Node::scalar(yaml.Scalar(), where);
    if (yaml.IsMap()) return convert_map(yaml, where, depth);
    if (!yaml.IsSequence()) return {.where = where};
    Node list = Node::list(where);
    for (const YAML::Node& item : yaml) list.children.push_back(convert(item, depth + 1));
    return list;
  }

  Node convert_map(const YAML::Node& yaml, const Location& where, int depth) {
    Node map = Node::map(where);
    std::vector<Node> merged;
    for (const auto& entry : yaml) {
      const Location key_where = at(entry.first.Mark());
      if (!entry.first.IsScalar()) {
        key_where.fail(
            "an option's name must be plain text. Put a value that holds braces in quotes.");
      }
      const std::string key = entry.first.Scalar();
      Node value = convert(entry.second, depth + 1);
      if (key == "<<") {
        const std::vector<Node> sources = value.is_list() ? value.children : std::vector{value};
        merged.insert(merged.end(), sources.begin(), sources.end());
        continue;
      }
      if (const Node* earlier = map.find(key)) {
        key_where.fail(fmt::format("'{}' is given twice; the first is at {}. Merge the two.", key,
                                   earlier->key_where.label));
      }
      // yaml-cpp places an empty value at whatever follows it.
      if (value.is_null()) value.where = key_where;
      value.key_where = key_where;
      map.set(key, std::move(value));
    }
    for (const Node& source : merged) {
      if (!source.is_map())
        source.where.fail("'<<' merges sections only. Point it at one, as in '<<: *defaults'.");
      for (const Node& entry : source.children) {
        if (map.find(entry.key) == nullptr) map.children.push_back(entry);
      }
    }
    return map;
  }

  Location source_;
  bool with_lines_;
  int values_ = 0;
};

// Whether every YAML reader, Python's included, takes the text for a string without quotes.
bool is_plain_word(const Node& node) {
  const auto is_safe = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  const bool could_be_date = node.text.find_first_not_of("0123456789-") == std::string::npos;
  return std::ranges::all_of(node.text, is_safe) && !could_be_date && !node.as_number() &&
         !node.as_boolean() && lowercase(node.text) != "null";
}

void emit(YAML::Emitter& out, const Node& node) {
  if (node.is_map()) {
    if (node.children.empty()) out << YAML::Flow;
    out << YAML::BeginMap;
    for (const Node& entry : node.children) {
      out << YAML::Key << entry.key << YAML::Value;
      emit(out, entry);
    }
    out << YAML::EndMap;
  } else if (node.is_list()) {
    if (std::ranges::none_of(node.children, &Node::is_map)) out << YAML::Flow;
    out << YAML::BeginSeq;
    for (const Node& item : node.children) emit(out, item);
    out << YAML::EndSeq;
  } else if (node.is_null()) {
    out << YAML::Null;
  } else {
    if (node.is_string && !is_plain_word(node)) out << YAML::DoubleQuoted;
    out << node.text;
  }
}

}  // namespace

Node parse_config(const std::string& text, const Location& source) {
  Node config = Reader(source, /*with_lines=*/true).read(text);
  if (config.is_null())
    source.fail("the config is empty. It needs a 'model' and a 'data' section at least.");
  if (!config.is_map()) {
    config.where.fail(
        "a config must consist of sections such as 'model:' and 'data:'. Is this the right file?");
  }
  return config;
}

Node read_config(const std::filesystem::path& path) {
  return parse_config(read_file(path),
                      {path.string(), std::filesystem::absolute(path).parent_path()});
}

Node parse_value(const std::string& text, const Location& where) {
  if (text == "null") return {.where = where};
  // "{epoch}-{step}" is a file name pattern, not a map.
  const bool is_map = text.starts_with('{') && text.ends_with('}') &&
                      (text == "{}" || text.find(": ") != std::string::npos ||
                       text.find("\":") != std::string::npos);
  if (is_map || text.find_first_of("[\"'") == 0)
    return Reader(where, /*with_lines=*/false).read(text);
  return Node::scalar(text, where);
}

std::string to_yaml(const Node& node) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  emit(out, node);
  return out.c_str();
}

}  // namespace fulmen::detail
