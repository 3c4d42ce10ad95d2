#include <fmt/format.h>
#include <fulmen/core/option_types.h>
#include <fulmen/core/text.h>

#include <cmath>
#include <cstdlib>
#include <map>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDurationForms =
    "a duration: DD:HH:MM:SS, as in 00:12:00:00, or units, as in {hours: 12}";

double seconds_from_units(const Node& node) {
  static const std::map<std::string, double> kUnits = {
      {"weeks", 604800}, {"days", 86400},        {"hours", 3600},       {"minutes", 60},
      {"seconds", 1},    {"milliseconds", 1e-3}, {"microseconds", 1e-6}};
  double seconds = 0;
  for (const Node& entry : node.children) {
    const auto unit = kUnits.find(entry.key);
    if (unit == kUnits.end()) {
      throw BadValue(
          entry.key_where,
          fmt::format("has no unit '{}'. {}", entry.key,
                      suggest(entry.key, {"weeks", "days", "hours", "minutes", "seconds"})));
    }
    seconds += unit->second * Codec<double>::read(entry);
  }
  return seconds;
}

// Lightning's DD:HH:MM:SS, or H:MM:SS as Python prints a timedelta.
double seconds_from_clock(const Node& node) {
  constexpr double kSecondsIn[] = {1, 60, 3600, 86400};
  const std::vector<std::string> parts = split(node.text, ':');
  if (parts.size() != 3 && parts.size() != 4) refuse_value(node, kDurationForms);
  double seconds = 0;
  for (size_t place = 0; place < parts.size(); ++place) {
    const auto count = Node::scalar(parts[parts.size() - 1 - place]).as_number();
    if (!count || *count < 0) refuse_value(node, kDurationForms);
    seconds += *count * kSecondsIn[place];
  }
  return seconds;
}

}  // namespace

void refuse_value(const Node& node, std::string_view expected) {
  throw BadValue(node.where, fmt::format("must be {}, not '{}'.", expected,
                                         node.reference.empty() ? node.brief() : node.reference));
}

void refuse_list_without_brackets(const Node& node) {
  if (!node.is_scalar() || node.text.find(',') == std::string::npos || node.text.starts_with('['))
    return;
  throw BadValue(node.where,
                 fmt::format("is a list, which needs brackets: write '[{}]'. A number is written "
                             "with a point, and without commas.",
                             node.text));
}

bool Codec<bool>::read(const Node& node) {
  const auto value = node.as_boolean();
  if (!value) refuse_value(node, name());
  return *value;
}

double Codec<double>::read(const Node& node) {
  const auto value = node.as_number();
  if (!value || std::isnan(*value)) refuse_value(node, "a number, such as 0.5 or 1e-3");
  return *value;
}

Node Codec<double>::write(double value) {
  std::string text = fmt::format("{}", value);
  // Python's YAML reader takes a number without a point for an integer or, as in 1e-08, for text.
  if (!std::isfinite(value)) {
    text.insert(text.size() - 3, ".");
  } else if (text.find('.') == std::string::npos) {
    text.insert(std::min(text.find('e'), text.size()), ".0");
  }
  return Node::scalar(text);
}

std::string Codec<std::string>::read(const Node& node) {
  if (!node.is_scalar()) refuse_value(node, "text (in quotes, if it holds brackets or a colon)");
  return node.text;
}

fs::path Codec<fs::path>::read(const Node& node) {
  if (!node.is_scalar() || node.text.empty()) refuse_value(node, "a path");
  fs::path path = node.text;
  const size_t scheme = node.text.find("://");
  if (scheme != std::string::npos && scheme > 0 && node.text.find('/') > scheme) {
    if (lowercase(node.text).starts_with("file:///")) return node.text.substr(scheme + 3);
    throw BadValue(node.where, fmt::format("is the URL '{}', but fulmen only uses local paths. "
                                           "Mount that storage, or copy the files.",
                                           node.text));
  }
  if (const char* home = std::getenv("HOME"); home != nullptr && *path.begin() == "~") {
    path = home + node.text.substr(1);
  }
  if (node.where.folder.empty()) return path;
  // Tidies "..", but only through the file system: the folder before it may be a link.
  path = node.where.folder / path;
  std::error_code unreadable;
  const fs::path folder = fs::weakly_canonical(path.parent_path(), unreadable);
  return unreadable ? path : (folder / path.filename()).lexically_normal();
}

Node Codec<fs::path>::write(const fs::path& value) {
  return value.empty() ? Node() : Node::string(value.string());
}

BatchCount Codec<BatchCount>::read(const Node& node) {
  const auto count = node.as_integer();
  const bool typed_as_count = node.text.find_first_of(".eE") == std::string::npos;
  if (count && *count >= 0 && (typed_as_count || *count > 1)) return *count;
  const auto fraction = node.as_number();
  if (fraction && *fraction >= 0 && *fraction <= 1) return *fraction;
  refuse_value(node, "a whole number, or a fraction from 0.0 to 1.0");
}

Node Codec<BatchCount>::write(BatchCount value) {
  return value.is_fraction() ? Codec<double>::write(value.value())
                             : Node::scalar(fmt::format("{}", value.value()));
}

Duration Codec<Duration>::read(const Node& node) {
  const double seconds = node.is_map() ? seconds_from_units(node) : seconds_from_clock(node);
  if (!std::isfinite(seconds) || seconds < 0) refuse_value(node, kDurationForms);
  return Duration(seconds);
}

Node Codec<Duration>::write(Duration value) {
  Node node = Node::map();
  node.set("seconds", Codec<double>::write(value.count()));
  return node;
}

}  // namespace fulmen::detail
