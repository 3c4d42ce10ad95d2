#include <fmt/format.h>
#include <fulmen/cli/lightning_config.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr std::string_view kSubcommands[] = {"fit", "validate", "test", "predict"};
// With it, Lightning pays no heed to SLURM.
constexpr std::string_view kOwnEnvironment = "LightningEnvironment";

bool is_subcommand(const Node& entry) { return std::ranges::count(kSubcommands, entry.key) > 0; }

// Whether fulmen can do without the class that the object names. If so, it warns.
bool is_needless(const Node& object) {
  struct Kind {
    std::vector<std::string_view> classes;
    std::string_view instead;
  };
  static const Kind kKinds[] = {
      {{"WandbLogger", "MLFlowLogger", "CometLogger", "NeptuneLogger", "LitLogger", "DummyLogger",
        "AimLogger", "DVCLiveLogger", "SwanLabLogger"},
       "Metrics go to metrics.csv, and to TensorBoardLogger if you add it."},
      {{"AsyncCheckpointIO", "TorchCheckpointIO"}, "fulmen writes checkpoints in its own way."},
      {{"SLURMEnvironment", "TorchElasticEnvironment", "KubeflowEnvironment"},
       "fulmen finds its job from torchrun's or SLURM's variables, and does not requeue it."},
      {{kOwnEnvironment}, "trainer.join_job: false does its work, and is taken as set."},
      {{"OnExceptionCheckpoint"}, "ModelCheckpoint has save_on_exception."},
      {{"GPUStatsMonitor"}, "DeviceStatsMonitor does its work."}};
  const std::string name = class_named_by(object);
  return std::ranges::any_of(kKinds, [&](const Kind& kind) {
    if (std::ranges::count(kind.classes, name) == 0) return false;
    warn(fmt::format("{}: fulmen has no {}, so it is left out. No result changes. {}",
                     object.where.label, name, kind.instead));
    return true;
  });
}

void leave_out_of(Node* objects, const auto& registry) {
  if (objects == nullptr || !objects->is_list()) return;
  std::erase_if(objects->children, [&](const Node& object) {
    return !registry.entries().contains(class_named_by(object)) && is_needless(object);
  });
}

bool names_own_environment(const Node& node) {
  return class_named_by(node) == kOwnEnvironment ||
         std::ranges::any_of(node.children, names_own_environment);
}

void replace_profiler(Node& trainer) {
  const Node* profiler = trainer.find("profiler");
  if (profiler == nullptr || lowercase(profiler->text) == "simple") return;
  static const std::map<std::string, std::string> kOwn = {{"simpleprofiler", "simple"},
                                                          {"advanced", "simple"},
                                                          {"advancedprofiler", "simple"},
                                                          {"pytorch", "trace"},
                                                          {"pytorchprofiler", "trace"}};
  const auto own = kOwn.find(lowercase(class_named_by(*profiler)));
  if (own == kOwn.end()) return;
  warn(fmt::format("{}: fulmen's profiler '{}' takes the place of {} and its options.",
                   profiler->where.label, own->second, class_named_by(*profiler)));
  trainer.set("profiler", Node::scalar(own->second, profiler->where));
}

}  // namespace

Node section_for_command(Node file, std::string& command) {
  const auto sections = std::ranges::count_if(file.children, is_subcommand);
  if (const Node* named = file.find("subcommand"); named != nullptr && command.empty())
    command = named->text;
  std::erase_if(file.children, [](const Node& entry) { return entry.key == "subcommand"; });
  if (sections == 0) return file;
  if (const auto other = std::ranges::find_if_not(file.children, is_subcommand);
      other != file.children.end()) {
    other->key_where.fail(fmt::format(
        "'{}' stands beside a command's section, such as 'fit:'. Move it into that section.",
        other->key));
  }
  if (command.empty() && sections == 1) command = file.children.front().key;
  const Node* own = file.find(command);
  const Node* section = own != nullptr ? own : file.find("fit");
  if (section != own && !command.empty())
    note(fmt::format("note: {} has no section '{}', so 'fit' is used.", file.where.label, command));
  if (section == nullptr || !section->is_map())
    file.where.fail(fmt::format("there are no options under '{}:'. Add that section.", command));
  return *section;
}

void read_sub_configs(Node& value, const std::string& name) {
  if (name.empty() || name == "trainer") {
    for (Node& entry : value.children)
      read_sub_configs(entry, name.empty() ? entry.key : name + "." + entry.key);
  }
  constexpr std::string_view kSections[] = {"trainer",         "amp",
                                            "model",           "data",
                                            "optimizer",       "lr_scheduler",
                                            "trainer.logger",  "trainer.callbacks",
                                            "trainer.plugins", "trainer.strategy"};
  const std::string suffix = lowercase(std::filesystem::path(value.text).extension().string());
  if (std::ranges::count(kSections, name) == 0 ||
      (suffix != ".yaml" && suffix != ".yml" && suffix != ".json"))
    return;
  Node content = read_yaml(Codec<std::filesystem::path>::read(value));
  content.key = value.key;
  content.key_where = value.key_where;
  // A file that only named another could name itself.
  if (!content.is_scalar()) read_sub_configs(content, name);
  value = std::move(content);
}

void leave_out_lightning_classes(Node& trainer, const Catalog& catalog) {
  if (names_own_environment(trainer) && trainer.find("join_job") == nullptr)
    trainer.set("join_job", Node::scalar("false", trainer.where));
  leave_out_of(trainer.find("logger"), catalog.loggers);
  leave_out_of(trainer.find("callbacks"), catalog.callbacks);
  leave_out_of(trainer.find("plugins"), catalog.plugins);
  replace_profiler(trainer);
  Node* strategy = trainer.find("strategy");
  if (Node* arguments = strategy != nullptr ? strategy->find("init_args") : nullptr) {
    std::erase_if(arguments->children, [](const Node& entry) {
      return (entry.key == "cluster_environment" || entry.key == "checkpoint_io") &&
             is_needless(entry);
    });
  }
}

}  // namespace fulmen::detail
