#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/yaml/interpolation.h>

#include <algorithm>
#include <cstdlib>

namespace fulmen::detail {
namespace {

// Far above real use. A few lines can refer to one another beyond any memory.
constexpr size_t kMaxReferenceDepth = 32;
constexpr size_t kMaxWork = size_t{4} << 20U;

using Path = std::vector<const Node*>;

// Calls `change` with the number of backslashes before each "${", and puts in as many as it
// returns.
void respell(Node& node, const auto& change) {
  for (Node& child : node.children) respell(child, change);
  std::string& text = node.text;
  for (size_t at = text.find("${"); at != std::string::npos; at = text.find("${", at + 2)) {
    const size_t start = at == 0 ? 0 : text.find_last_not_of('\\', at - 1) + 1;
    const size_t count = change(at - start);
    text.replace(start, at - start, count, '\\');
    at = start + count;
  }
}

size_t closing_brace(std::string_view text, size_t open) {
  for (size_t at = open, depth = 0; at < text.size(); ++at) {
    if (text[at] == '{') ++depth;
    if (text[at] == '}' && --depth == 0) return at;
  }
  return std::string::npos;
}

std::string trimmed(std::string text) {
  text.erase(0, text.find_first_not_of(' '));
  text.erase(text.find_last_not_of(' ') + 1);
  return text;
}

const Node* child_of(const Node& node, const std::string& name) {
  if (node.is_list()) {
    const int64_t index = Node::scalar(name).as_integer().value_or(-1);
    return index >= 0 && index < std::ssize(node.children) ? &node.children[index] : nullptr;
  }
  return node.find(name);
}

class Resolver {
 public:
  /// The last node of the path, which starts at the config.
  Node resolved(const Path& path) {
    Node node = *path.back();
    spend(node, 64 + node.text.size());
    for (size_t index = 0; index < node.children.size(); ++index) {
      Path inner = path;
      inner.push_back(&path.back()->children[index]);
      node.children[index] = resolved(inner);
    }
    if (!node.is_scalar()) return node;
    Node value = expanded(node.text, path);
    value.key = node.key;
    value.key_where = node.key_where;
    value.for_replaced_class = node.for_replaced_class;
    return value;
  }

 private:
  void spend(const Node& node, size_t bytes) {
    work_ += bytes;
    if (work_ > kMaxWork)
      node.where.fail("with each ${...} filled in, the config is too large. Make it smaller.");
  }

  Node expanded(const std::string& text, const Path& path) {
    const Node& owner = *path.back();
    Node result = Node::scalar("", owner.where);
    size_t done = 0;
    for (size_t at = 0, end = 0; (at = text.find("${", done)) != std::string::npos;
         done = end + 1) {
      const size_t slashes =
          at - std::max(done, at == 0 ? 0 : text.find_last_not_of('\\', at - 1) + 1);
      result.text += text.substr(done, at - slashes - done) + std::string(slashes / 2, '\\');
      end = slashes % 2 == 0 ? closing_brace(text, at + 1) : std::string::npos;
      if (end == std::string::npos) {
        result.text += "${";
        end = at + 1;
        continue;
      }
      if (++depth_ > kMaxReferenceDepth)
        owner.where.fail(fmt::format("'{}' refers to itself. Give it a value.", owner.text));
      Node value = looked_up(trimmed(text.substr(at + 2, end - at - 2)), path);
      --depth_;
      if (!value.unresolved.empty()) {
        result.unresolved = value.unresolved;
        result.text += text.substr(at, end + 1 - at);
        continue;
      }
      // A path stays relative to the place where its start was typed.
      if (at == 0) result.where.folder = value.where.folder;
      if (at == 0 && end + 1 == text.size()) {
        value.where = result.where;
        return value;
      }
      result.text += value.is_scalar() ? value.text : value.brief();
      spend(owner, result.text.size());
    }
    result.text += text.substr(done);
    return result;
  }

  Node looked_up(const std::string& reference, const Path& path) {
    constexpr std::string_view kEnvironment = "oc.env:";
    if (reference.starts_with(kEnvironment))
      return from_environment(reference.substr(kEnvironment.size()), path);
    // Each leading dot goes up one level from the value itself.
    const size_t dots = std::min(reference.find_first_not_of('.'), reference.size());
    Path target(
        path.begin(),
        path.begin() +
            (dots == 0 ? 1
                       : std::max<ptrdiff_t>(1, std::ssize(path) - static_cast<ptrdiff_t>(dots))));
    std::string names = expanded(reference.substr(dots), path).text;
    std::ranges::replace(names, '[', '.');
    std::erase(names, ']');
    for (const std::string& name : split(names, '.')) {
      // A single logger has been made a list of one.
      const Node& parent = *target.back();
      if (parent.is_list() && parent.children.size() == 1 && child_of(parent, name) == nullptr)
        target.push_back(&parent.children.front());
      const Node* arguments = target.back()->find("init_args");
      if (arguments != nullptr && child_of(*target.back(), name) == nullptr)
        target.push_back(arguments);
      target.push_back(child_of(*target.back(), name));
      if (target.back() != nullptr) continue;
      return {.unresolved = fmt::format("holds ${{{}}}, which is neither an option that the config "
                                        "sets nor ${{oc.env:NAME}}.",
                                        reference)};
    }
    return resolved(target);
  }

  Node from_environment(const std::string& arguments, const Path& path) {
    const size_t comma = arguments.find(',');
    const std::string name = trimmed(arguments.substr(0, comma));
    const Location& where = path.back()->where;
    if (const char* value = std::getenv(name.c_str())) return Node::scalar(value, where);
    if (comma == std::string::npos) {
      return {.unresolved = fmt::format("needs the environment variable {0}. Set it, or give a "
                                        "default: ${{oc.env:{0},DEFAULT}}.",
                                        name)};
    }
    const std::string other = trimmed(arguments.substr(comma + 1));
    if (other == "null") return {.where = where};
    const bool is_quoted =
        other.size() > 1 && other.find_first_of("'\"") == 0 && other.back() == other.front();
    return expanded(is_quoted ? other.substr(1, other.size() - 2) : other, path);
  }

  size_t depth_ = 0;
  size_t work_ = 0;
};

}  // namespace

void resolve_interpolations(Node& config) { config = Resolver().resolved({&config}); }

void escape_interpolations(Node& config) {
  respell(config, [](size_t slashes) { return 2 * slashes + 1; });
}

// An even number is from a release that escaped nothing.
void unescape_interpolations(Node& config) {
  respell(config, [](size_t slashes) { return slashes % 2 == 1 ? slashes / 2 : slashes; });
}

}  // namespace fulmen::detail
