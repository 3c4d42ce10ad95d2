#include <fmt/format.h>
#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>

namespace fulmen::detail {
namespace {

// Far above real use. Aliases can multiply a small file beyond any memory.
constexpr size_t kMaxBytes = size_t{1} << 20U;
constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxValues = 20'000;

bool is_indented_with_tab(const std::string& line) {
  const size_t start = line.find_first_not_of(" \t");
  return start != std::string::npos && line[start] != '#' && line.find('\t') < start;
}

// yaml-cpp's own messages do not name these causes, and an editor does not show them.
std::string advice_on(const std::vector<std::string>& lines) {
  int number = 0;
  for (const std::string& line : lines) {
    ++number;
    if (line.find('\0') != std::string::npos)
      return "The config is not text, or else it is UTF-16. Is this the right file?";
    if (is_indented_with_tab(line)) {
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

// Builds the tree event by event, so that a limit is met before memory is.
class Reader final : public YAML::EventHandler {
 public:
  Reader(Location source, bool with_lines) : source_(std::move(source)), with_lines_(with_lines) {}

  Node read(const std::string& text) {
    lines_ = split(text, '\n');
    std::istringstream stream(text);
    try {
      for (YAML::Parser parser(stream); parser.HandleNextDocument(*this);) {
      }
    } catch (const YAML::Exception& error) {
      at(error.mark)
          .fail(fmt::format("this is not valid YAML: {}. {}", error.msg, advice_on(lines_)));
    }
    return root_.value_or(Node{.where = source_});
  }

 private:
  /// A list or a map that is being read.
  struct Open {
    Node node;
    YAML::anchor_t anchor;
    bool is_flow;
    std::optional<Node> key;
    std::vector<Node> merged;
  };

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp starts documents without end at a token that it cannot place, such as a comma.
    if (std::exchange(document_start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "unexpected text");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    count(mark, 0);
    close({.where = at(mark)}, anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    count(mark, text.size());
    refuse_tab_before(mark);
    close(Node::scalar(text, at(mark)), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor))
      at(mark).fail("this alias refers to a section that it is part of. Remove it.");
    count_again(anchors_.at(anchor), mark, open_.size());
    close(anchors_.at(anchor), YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value style) override {
    open(Node::list(at(mark)), mark, anchor, style);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    open(Node::map(at(mark)), mark, anchor, style);
  }
  void OnSequenceEnd() override { OnMapEnd(); }
  void OnMapEnd() override {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (const Node& source : done.merged) {
      if (!source.is_map())
        source.where.fail("'<<' merges sections only. Point it at one, as in '<<: *defaults'.");
      for (const Node& entry : source.children) {
        if (done.node.find(entry.key) == nullptr) done.node.children.push_back(entry);
      }
    }
    close(std::move(done.node), done.anchor);
  }

  Location at(const YAML::Mark& mark) const {
    if (!with_lines_ || mark.is_null()) return source_;
    return {fmt::format("{}:{}:{}", source_.label, mark.line + 1, mark.column + 1), source_.folder};
  }

  void count(const YAML::Mark& mark, size_t bytes, size_t depth = 0) {
    if (std::max(depth, open_.size()) > kMaxDepth)
      at(mark).fail(fmt::format(
          "the config nests deeper than the limit of {} levels. Check its brackets and aliases.",
          kMaxDepth));
    bytes_ += bytes;
    if (++values_ > kMaxValues || bytes_ > kMaxBytes) {
      at(mark).fail(
          fmt::format("with its aliases expanded, the config is over the limit of {} values or {} "
                      "bytes. Make it smaller.",
                      kMaxValues, kMaxBytes));
    }
  }
  void count_again(const Node& node, const YAML::Mark& mark, size_t depth) {
    count(mark, node.key.size() + node.text.size(), depth);
    for (const Node& child : node.children) count_again(child, mark, depth + 1);
  }

  // yaml-cpp lets some tabs pass, and counts each as one space, which an editor does not.
  void refuse_tab_before(const YAML::Mark& mark) const {
    const bool is_key =
        !open_.empty() && !open_.back().is_flow && open_.back().node.is_map() && !open_.back().key;
    if (is_key && mark.line < std::ssize(lines_) && is_indented_with_tab(lines_[mark.line]))
      at(mark).fail("this line is indented with a tab: use spaces.");
  }

  void open(Node node, const YAML::Mark& mark, YAML::anchor_t anchor,
            YAML::EmitterStyle::value style) {
    count(mark, 0);
    open_.push_back({std::move(node), anchor, style == YAML::EmitterStyle::Flow});
  }

  void close(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) {
      if (node.is_null()) return;
      if (root_) {
        node.where.fail(
            "a second document starts here. Remove the '---' before it, or move it to a file of "
            "its own and pass --config twice.");
      }
      root_ = std::move(node);
    } else if (Open& parent = open_.back(); parent.node.is_list()) {
      parent.node.children.push_back(std::move(node));
    } else if (parent.key) {
      add_entry(parent, *std::exchange(parent.key, std::nullopt), std::move(node));
    } else if (node.is_scalar()) {
      parent.key = std::move(node);
    } else {
      node.where.fail(
          "an option's name must be plain text. Put a value that holds braces in quotes.");
    }
  }

  static void add_entry(Open& map, const Node& key, Node value) {
    if (key.text == "<<") {
      const std::vector<Node> sources = value.is_list() ? value.children : std::vector{value};
      map.merged.insert(map.merged.end(), sources.begin(), sources.end());
      return;
    }
    if (const Node* earlier = map.node.find(key.text)) {
      key.where.fail(fmt::format("'{}' is given twice; the first is at {}. Merge the two.",
                                 key.text, earlier->key_where.label));
    }
    if (map.is_flow && value.is_null() && key.as_number() && !map.node.children.empty()) {
      key.where.fail(
          fmt::format("'{0},{1}' reads as two entries. Write the number with a point: {0}.{1}",
                      map.node.children.back().brief(), key.text));
    }
    // yaml-cpp places an empty value at whatever follows it.
    if (value.is_null()) value.where = key.where;
    value.key_where = key.where;
    value.key = key.text;
    map.node.children.push_back(std::move(value));
  }

  Location source_;
  bool with_lines_;
  std::vector<std::string> lines_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  std::optional<Node> root_;
  int document_start_ = -1;
  size_t values_ = 0;
  size_t bytes_ = 0;
};

Node parse_yaml(const std::string& text, const Location& source) {
  if (text.size() > kMaxBytes)
    source.fail(fmt::format(
        "the config is too large: the limit is {} bytes. Is this the right file?", kMaxBytes));
  const std::string decoded = decoded_text(text, source.label);
  // Zero bytes are for yaml-cpp to judge: YAML allows UTF-16 without a byte-order mark.
  return Reader(source, /*with_lines=*/true)
      .read(decoded.find('\0') == std::string::npos ? decoded : text);
}

Node as_config(Node config) {
  if (config.is_null())
    config.where.fail("the config is empty. It needs a 'model' and a 'data' section at least.");
  if (!config.is_map()) {
    config.where.fail(
        "a config must consist of sections such as 'model:' and 'data:'. Is this the right file?");
  }
  return config;
}

}  // namespace

Node parse_config(const std::string& text, const Location& source) {
  return as_config(parse_yaml(text, source));
}

Node read_yaml(const std::filesystem::path& path) {
  return parse_yaml(read_file(path, kMaxBytes + 1),
                    {path.string(), std::filesystem::absolute(path).parent_path()});
}

Node read_config(const std::filesystem::path& path) { return as_config(read_yaml(path)); }

Node parse_value(const std::string& text, const Location& where) {
  if (text == "null") return {.where = where};
  // "{epoch}-{step}" is a file name pattern, not a map.
  const bool is_map = text.starts_with('{') && text.ends_with('}') &&
                      (text == "{}" || text.find(": ") != std::string::npos ||
                       text.find("\":") != std::string::npos);
  // And "[INST] Hello" is a prompt.
  const bool is_enclosed =
      text.size() > 1 && text.find_first_of("[\"'") == 0 &&
      text[text.find_last_not_of(" \n")] == (text.front() == '[' ? ']' : text.front());
  try {
    if (is_map || is_enclosed) return Reader(where, /*with_lines=*/false).read(text);
  } catch (const InputError&) {
    // `[INST] Hello [/INST]` and `"Hello," she said, "go"` are prompts too, not broken YAML.
    const size_t first_end = text.find(text.front() == '[' ? ']' : text.front(), 1);
    const bool is_nested = text.front() == '[' && text.find_first_of("[{", 1) < first_end;
    if (is_map || is_nested || (text.front() == '[' && first_end == text.rfind(']'))) throw;
  }
  return Node::scalar(text, where);
}

}  // namespace fulmen::detail
