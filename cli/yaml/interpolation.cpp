#include <fmt/format.h>
#include <fulmen/cli/yaml/interpolation.h>
#include <fulmen/core/option_types.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace fulmen::detail {
namespace {

// Far above real use. A few lines can refer to one another beyond any memory.
constexpr size_t kMaxReferenceDepth = 32;
constexpr size_t kMaxWork = size_t{4} << 20U;

using Path = std::vector<const Node*>;

// Calls `change` with the number of backslashes before each "${", and puts in as many as it
// returns.
std::string respelled(std::string text, const auto& change) {
  for (size_t at = text.find("${"); at != std::string::npos; at = text.find("${", at + 2)) {
    const size_t start = at == 0 ? 0 : text.find_last_not_of('\\', at - 1) + 1;
    const size_t count = change(at - start);
    text.replace(start, at - start, count, '\\');
    at = start + count;
  }
  return text;
}

std::string escaped(const std::string& text) {
  return respelled(text, [](size_t slashes) { return 2 * slashes + 1; });
}

bool is_from_environment(const Node& node) {
  return !node.reference.empty() || std::ranges::any_of(node.children, is_from_environment);
}

// Text as a config spells it, put together from parts.
class SavedText {
 public:
  void add(const std::string& text) { plain_ += text; }
  void add(Node value) {
    if (!is_from_environment(value)) {
      add(value.brief());
      return;
    }
    escape_interpolations(value);
    const std::string reference = value.brief();
    // Backslashes before a reference are doubled, or they would escape it.
    const size_t slashes = plain_.size() - (plain_.find_last_not_of('\\') + 1);
    done_ += escaped(std::exchange(plain_, "")) +
             std::string(reference.starts_with("${") ? slashes : 0, '\\') + reference;
  }
  /// Empty if no part is from the environment.
  std::string reference() const { return done_.empty() ? "" : done_ + escaped(plain_); }

 private:
  std::string done_;
  std::string plain_;
};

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
    SavedText saved;
    const auto add = [&](const std::string& part) {
      result.text += part;
      saved.add(part);
    };
    size_t done = 0;
    for (size_t at = 0, end = 0; (at = text.find("${", done)) != std::string::npos;
         done = end + 1) {
      const size_t slashes =
          at - std::max(done, at == 0 ? 0 : text.find_last_not_of('\\', at - 1) + 1);
      add(text.substr(done, at - slashes - done) + std::string(slashes / 2, '\\'));
      end = slashes % 2 == 0 ? closing_brace(text, at + 1) : std::string::npos;
      if (end == std::string::npos) {
        add("${");
        end = at + 1;
        continue;
      }
      if (++depth_ > kMaxReferenceDepth)
        owner.where.fail(fmt::format("'{}' refers to itself. Give it a value.", owner.text));
      Node value = looked_up(trimmed(text.substr(at + 2, end - at - 2)), path);
      --depth_;
      if (!value.unresolved.empty()) {
        if (result.unresolved.empty() || result.may_be_text) {
          result.unresolved = value.unresolved;
          result.may_be_text = value.may_be_text;
        }
        add(text.substr(at, end + 1 - at));
        continue;
      }
      // A path stays relative to the place where its start was typed.
      if (at == 0) result.where.folder = value.where.folder;
      if (at == 0 && end + 1 == text.size()) {
        value.where = result.where;
        return value;
      }
      result.text += value.is_scalar() ? value.text : value.brief();
      saved.add(value);
      spend(owner, result.text.size());
    }
    add(text.substr(done));
    result.reference = saved.reference();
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
      // A prompt may hold ${HOME}, but not the name of one of the config's sections.
      const bool is_meant = dots > 0 || target.size() > 2;
      return {.unresolved = fmt::format("holds ${{{}}}, which is neither an option that the config "
                                        "sets nor ${{oc.env:NAME}}.",
                                        reference),
              .may_be_text = !is_meant};
    }
    return resolved(target);
  }

  Node from_environment(const std::string& arguments, const Path& path) {
    const size_t comma = arguments.find(',');
    const std::string name = trimmed(arguments.substr(0, comma));
    const Location& where = path.back()->where;
    if (const char* text = std::getenv(name.c_str())) {
      Node value = Node::scalar(text, where);
      // Without the default, which a later run must not take in its place unnoticed.
      value.reference = "${oc.env:" + name + "}";
      return value;
    }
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

void keep_references(Node& written, const Node& typed) {
  for (size_t index = 0; index < written.children.size(); ++index) {
    Node& child = written.children[index];
    // One value is short for a list of one.
    const Node* own = typed.is_scalar()
                          ? &typed
                          : child_of(typed, written.is_map() ? child.key : std::to_string(index));
    if (own != nullptr) keep_references(child, *own);
  }
  if (!written.is_string || typed.reference.empty() || typed.text.empty()) return;
  if (written.text == typed.text) {
    written.reference = typed.reference;
  } else if (typed.text.find("://") == std::string::npos || typed.text.starts_with("file:///")) {
    // A path has been made absolute, and a command may have added a folder to it.
    const std::string path = Codec<std::filesystem::path>::read(typed);
    if (!written.text.starts_with(path)) return;
    const bool is_relative =
        typed.text.find_first_of("/~") != 0 && !typed.text.starts_with("file:");
    written.reference = (is_relative ? escaped(typed.where.folder / "") : "") + typed.reference +
                        escaped(written.text.substr(path.size()));
  }
  if (!written.reference.empty()) written.text = written.reference;
}

void escape_interpolations(Node& config) {
  for (Node& child : config.children) escape_interpolations(child);
  config.text = config.reference.empty() ? escaped(config.text) : config.reference;
}

void resolve_saved_interpolations(Node& config) {
  for (Node& child : config.children) resolve_saved_interpolations(child);
  if (config.text.find("${oc.env:") != std::string::npos) {
    resolve_interpolations(config);
    return;
  }
  // An even number is from a release that escaped nothing.
  config.text = respelled(config.text,
                          [](size_t slashes) { return slashes % 2 == 1 ? slashes / 2 : slashes; });
}

}  // namespace fulmen::detail
