#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/formats/json_file.h>

namespace fulmen::detail {

void with_json_file(const std::filesystem::path& path,
                    const std::function<void(const Json&)>& use) {
  const auto refuse = [&](std::string_view problem) {
    throw InputError(
        fmt::format("{}: {}. Correct the file, or download it again.", path.string(), problem));
  };
  // Copying or printing a value recurses.
  const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    if (depth > 64) refuse("is nested more than 64 levels deep");
    return true;
  };
  try {
    use(Json::parse(decoded_text(read_file(path), path), limit_depth));
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse(message.substr(message.find("] ") + 2, 200));
  }
}

}  // namespace fulmen::detail
