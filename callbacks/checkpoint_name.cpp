#include <fmt/format.h>
#include <fulmen/callbacks/checkpoint_name.h>
#include <fulmen/core/error.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

[[noreturn]] void refuse(const std::string& part) {
  throw OptionError("filename", fmt::format("has the malformed part '{}'. Write parts like "
                                            "{{epoch}}, {{step:06d}} or {{val_loss:.2f}}.",
                                            part));
}

std::string fill(const std::string& field, const Metrics& metrics, bool with_name) {
  const size_t colon = std::min(field.find(':'), field.size());
  std::string name = field.substr(0, colon);
  const std::string format = "{" + field.substr(colon) + "}";
  const double value = metrics.contains(name) ? metrics.at(name) : 0;
  const bool as_integer = format.ends_with("d}") || ((name == "epoch" || name == "step") &&
                                                     format.find('.') == std::string::npos);
  // No file name has room for a width of four digits, and one of ten would fill the memory.
  const auto is_digit = [](char letter, bool /*wanted*/) { return letter >= '0' && letter <= '9'; };
  if (name.empty() || !std::ranges::search_n(format, 4, true, is_digit).empty())
    refuse("{" + field + "}");
  // "val/loss" is a common name, and must not turn into a folder.
  std::ranges::replace_if(
      name, [](unsigned char letter) { return letter == '/' || letter == '\\' || letter < ' '; },
      '_');
  const std::string label = with_name ? name + "=" : "";
  if (std::isnan(value)) return label + "nan";
  try {
    return label + (as_integer ? fmt::format(fmt::runtime(format), std::llround(value))
                               : fmt::format(fmt::runtime(format), value));
  } catch (const fmt::format_error&) {
    refuse("{" + field + "}");
  }
}

// `replace` is given what stands between each pair of braces.
std::string with_fields_replaced(const std::string& pattern, const auto& replace) {
  std::string name;
  size_t done = 0;
  for (size_t open = pattern.find('{'); open != std::string::npos; open = pattern.find('{', done)) {
    const size_t close = pattern.find('}', open);
    if (close == std::string::npos) refuse(pattern.substr(open));
    name += pattern.substr(done, open - done);
    name += replace(pattern.substr(open + 1, close - open - 1));
    done = close + 1;
  }
  return name + pattern.substr(done);
}

}  // namespace

std::string checkpoint_name(const std::string& pattern, const Metrics& metrics,
                            bool with_metric_names) {
  return with_fields_replaced(
      pattern, [&](const std::string& field) { return fill(field, metrics, with_metric_names); });
}

std::set<std::string> metrics_in_name(const std::string& pattern) {
  std::set<std::string> names;
  with_fields_replaced(pattern, [&](const std::string& field) {
    names.insert(field.substr(0, field.find(':')));
    return fill(field, {}, /*with_name=*/false);
  });
  return names;
}

}  // namespace fulmen::detail
