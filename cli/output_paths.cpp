#include <fmt/format.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/relocation.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

bool names_output(std::string_view option) {
  return option == "default_root_dir" || option == "dirpath" || option == "save_dir" ||
         option == "exclude_batches_path";
}

fs::path under(const fs::path& root, const fs::path& path) {
  return root / (path.has_filename() ? path : path.parent_path()).filename();
}

void follow(Node& node, const Relocation& relocation, const fs::path& root) {
  for (Node& child : node.children) follow(child, relocation, root);
  if (!node.is_scalar() || !node.text.starts_with('/')) return;
  const std::optional<fs::path> moved = relocation.counterpart(node.text);
  std::error_code absent;
  if (node.key == "default_root_dir") {
    node.text = root;
  } else if (names_output(node.key)) {
    node.text = moved.value_or(under(root, node.text));
  } else if (moved && (fs::exists(*moved, absent) || !fs::exists(node.text, absent))) {
    // An input that was left behind is read where it is.
    node.text = *moved;
  }
}

}  // namespace

bool is_saved_by_run(const Node& config, const fs::path& file) {
  // Saved configs carry no mark, but they list every option. A config that is written by hand is
  // unlikely to list this one. Files on users' disks depend on the choice, so do not change it.
  constexpr const char* kRareOption = "trainer.update_kernels";
  return file.filename() == "config.yaml" &&
         fs::absolute(file).parent_path().filename().string().starts_with("version_") &&
         nearest_node(config, "trainer.default_root_dir").text.find("${") == std::string::npos &&
         nearest_node(config, kRareOption).is_scalar();
}

void follow_moved_file(Node& saved, const fs::path& file) {
  const Relocation relocation(file, settings_of(saved));
  if (!relocation.has_moved()) return;
  const fs::path root = nearest_node(saved, "trainer.default_root_dir").text;
  note(printable(fmt::format("{} is from a run under {}, which is left alone.", file.string(),
                             root.string())));
  follow(saved, relocation, relocation.counterpart(root).value_or(fs::current_path()));
}

void confine_outputs(Config& config) {
  const auto confine = [&](const auto& choices) {
    for (const auto& choice : choices) {
      for (const FieldSpec& field : fields_of(choice.blueprint.schema)) {
        if (field.use != FieldSpec::Use::active || !names_output(field.name)) continue;
        if (const Node path = field.write(); path.is_scalar())
          field.read(Node::string(under(config.trainer.default_root_dir, path.text)));
      }
    }
  };
  confine(config.callbacks);
  confine(config.loggers);
}

}  // namespace fulmen::detail
