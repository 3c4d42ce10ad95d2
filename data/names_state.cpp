#include <fulmen/core/error.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/formats/json_file.h>
#include <fulmen/data/names_state.h>

#include <algorithm>

namespace fulmen::detail {

std::string text_of_names(const std::vector<std::string>& names) {
  Json list = Json::array();
  // A folder's name need not be UTF-8.
  for (const std::string& name : names) list.push_back(escape_stray_bytes(name));
  return list.dump();
}

std::vector<std::string> names_of_text(const std::string& text) {
  const Json list = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string))
    throw InputError("the checkpoint's list of classes or columns is damaged. Use another one.");
  std::vector<std::string> names;
  names.reserve(list.size());
  for (const Json& name : list) names.push_back(restore_stray_bytes(name.get<std::string>()));
  return names;
}

}  // namespace fulmen::detail
