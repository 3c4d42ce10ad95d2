#include <fulmen/data/built_in_data.h>

namespace fulmen::detail {

DataLoaderOptions options_for(Split split, DataLoaderOptions options) {
  if (split != Split::train) options.shuffle = options.drop_last = false;
  return options;
}

void describe_allow_overlap(Schema& schema, bool& allow_overlap) {
  schema.field("allow_overlap", allow_overlap, "Let a score have samples that were trained on");
}

std::optional<double> ReleasedOptions::number(const std::string& name) const {
  return is_set(name) ? Node::scalar(options_.text(name)).as_number() : std::nullopt;
}

bool ReleasedOptions::had_source(const std::filesystem::path& path) const {
  const auto name_of = [](const std::filesystem::path& whole) {
    return (whole.has_filename() ? whole : whole.parent_path()).filename();
  };
  for (const char* option : {"path", "train"}) {
    if (is_set(option)) return name_of(options_.text(option)) == name_of(path);
  }
  return options_.integer("is_ckpt_path") != 0;
}

}  // namespace fulmen::detail
