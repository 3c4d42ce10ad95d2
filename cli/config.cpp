#include <fmt/format.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/lightning_config.h>
#include <fulmen/cli/optimizer_groups.h>
#include <fulmen/cli/yaml/interpolation.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/strategy.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/trainer/checkpoint/relocation.h>
#include <fulmen/trainer/placement.h>
#include <fulmen/trainer/settings.h>

#include <random>

namespace fulmen::detail {
namespace {

uint64_t read_seed(const Node* given) {
  if (draws_seed(given)) return std::random_device()();
  const auto seed = given->as_integer();
  if (seed && *seed >= 0) return static_cast<uint64_t>(*seed);
  given->where.fail(
      fmt::format("option 'seed_everything' must be a whole number from 0 up, or true, not '{}'.",
                  given->brief()));
}

// Writes the options, with `${oc.env:NAME}` in place of text that came from the environment and may
// be a secret. Numbers and fixed choices are no secrets, so they are written as they are.
Node write_typed(const Schema& schema, const Node* typed) {
  Node written = write_options(schema);
  for (const FieldSpec& field : fields_of(schema)) {
    Node* value = written.find(field.name);
    const Node* own = typed != nullptr ? typed->find(field.name) : nullptr;
    const bool is_word = !field.choices.empty() || field.name == "precision";
    if (value != nullptr && own != nullptr && !field.type.empty() && !is_word)
      keep_references(*value, *own);
  }
  return written;
}

template <class Options>
Node write_section(Options options, const Node* typed) {
  return write_typed(schema_of(options), typed);
}

template <class Base, class... Args>
std::vector<std::string> names_in(const Registry<Base, Args...>& registry) {
  std::vector<std::string> names;
  for (const auto& entry : registry.entries()) names.push_back(entry.first);
  return names;
}

bool names_class_in(const Registry<Strategy>& registry, const Node* object) {
  return object != nullptr &&
         std::ranges::count(names_in(registry), lowercase(class_named_by(*object)), lowercase) > 0;
}

void check_object_keys(const Node& object, const std::string& section) {
  std::vector<std::string> keys = {"class_path", "init_args"};
  if (section == "lr_scheduler") keys.emplace_back("interval");
  if (section == "optimizer") keys.emplace_back("groups");
  for (const Node& entry : object.children) {
    if (std::ranges::count(keys, entry.key) > 0) continue;
    const std::string guess = did_you_mean(entry.key, keys);
    entry.key_where.fail(
        fmt::format("unknown option '{}.{}'. {}", section, entry.key,
                    guess.empty() ? "A class's options go under 'init_args'." : guess));
  }
}

template <class Base, class... Args>
std::optional<Choice<Base, Args...>> choose(const Registry<Base, Args...>& registry,
                                            const Node& object, const std::string& section) {
  if (object.is_null()) return std::nullopt;
  if (object.is_map()) check_object_keys(object, section);
  const Node* class_path = object.find("class_path");
  if (class_path == nullptr || !class_path->is_scalar()) {
    object.where.fail(
        fmt::format("'{}' needs a 'class_path'. {}", section, suggest("", names_in(registry))));
  }
  const std::string name = class_named_by(object);
  auto entry = registry.entries().find(name);
  if (entry == registry.entries().end()) {
    entry = std::ranges::find(registry.entries(), lowercase(name),
                              [](const auto& other) { return lowercase(other.first); });
  }
  if (entry == registry.entries().end()) {
    class_path->where.fail(fmt::format("unknown class '{}' for '{}'. {}", name, section,
                                       suggest(name, names_in(registry))));
  }
  Choice<Base, Args...> choice{section, entry->first, object, entry->second.blueprint()};
  const Node* arguments = object.find("init_args");
  read_options(choice.blueprint.schema,
               arguments != nullptr ? *arguments : Node{.where = class_path->where},
               section + ".init_args");
  return choice;
}

template <class Base>
std::vector<Choice<Base>> choose_all(const Registry<Base>& registry, const Node& objects,
                                     const std::string& section) {
  if (objects.is_scalar()) {
    objects.where.fail(
        fmt::format("option '{}' must be a list of classes, not '{}'.", section, objects.text));
  }
  std::vector<Choice<Base>> choices;
  for (const Node& object : objects.children) {
    if (auto choice = choose(registry, object, section)) choices.push_back(std::move(*choice));
  }
  return choices;
}

template <class Chosen>
Node write_object(const Chosen& choice) {
  Node object = Node::map();
  object.set("class_path", Node::string(choice.class_name));
  Node arguments = write_typed(choice.blueprint.schema, choice.source.find("init_args"));
  if (!arguments.children.empty()) object.set("init_args", std::move(arguments));
  return object;
}

template <class Chosen>
Node write_object(const std::optional<Chosen>& choice) {
  return choice ? write_object(*choice) : Node();
}

template <class Chosen>
Node write_objects(const std::vector<Chosen>& choices) {
  Node list = Node::list();
  for (const Chosen& choice : choices) list.children.push_back(write_object(choice));
  return list;
}

std::optional<std::string> read_interval(const Node& lr_scheduler) {
  std::optional<std::string> interval;
  if (const Node* given = lr_scheduler.find("interval")) {
    Schema schema;
    schema.field("interval", interval, "").one_of({"epoch", "step"});
    Node map = Node::map();
    map.children.push_back(*given);
    read_options(schema, map, "lr_scheduler");
  }
  return interval;
}

std::vector<GroupChoice> read_groups(const OptimizerChoice& optimizer, const Catalog& catalog) {
  const Node* listed = optimizer.source.find("groups");
  if (listed == nullptr || listed->is_null()) return {};
  if (!listed->is_list() || !std::ranges::all_of(listed->children, &Node::is_map)) {
    listed->where.fail(
        "option 'optimizer.groups' must be a list, such as [{parameters: ['*.bias'], weight_decay: "
        "0}, {}].");
  }
  std::vector<GroupChoice> groups;
  for (const Node& entry : listed->children) {
    GroupChoice& group = groups.emplace_back(GroupChoice{{}, optimizer, entry});
    group.options.blueprint = catalog.optimizers.entries().at(optimizer.class_name).blueprint();
    Schema schema = group.options.blueprint.schema;
    schema.field("parameters", group.patterns, "");
    Node values = write_options(optimizer.blueprint.schema);
    for (const Node& own : entry.children) values.set(own.key, own).key_where = own.key_where;
    read_options(schema, values, "optimizer.groups");
    if (std::ranges::count_if(groups, &GroupChoice::has_the_rest) > 1)
      entry.where.fail("a second group lacks 'parameters'. Only one can have all the rest.");
  }
  return groups;
}

}  // namespace

// Even `false` gets a seed, since the saved config must repeat the run.
bool draws_seed(const Node* seed) {
  return seed == nullptr || seed->is_null() || seed->as_boolean();
}

std::optional<std::string> search_word(const Node& ckpt_path) {
  const std::string word = lowercase(ckpt_path.text);
  return is_search_word(word) ? std::optional(word) : std::nullopt;
}

Node saved_config(const FoundCheckpoint& checkpoint) {
  Node config =
      parse_config(checkpoint.state.text("config"),
                   {"the config in " + checkpoint.path.string(), checkpoint.path.parent_path()});
  resolve_saved_interpolations(config);
  // If the root came from a variable that is no longer set, use the path that the checkpoint
  // records.
  if (!nearest_node(config, "trainer.default_root_dir").unresolved.empty()) {
    set_option(config, "trainer.default_root_dir",
               checkpoint.state.contains(kRootKey) ? Node::string(checkpoint.state.text(kRootKey))
                                                   : Node());
  }
  return config;
}

std::optional<FoundCheckpoint> checkpoint_with_config(
    const Node& given, const std::vector<std::filesystem::path>& run_dirs) {
  namespace fs = std::filesystem;
  const Node* ckpt_path = given.find("ckpt_path");
  if (ckpt_path == nullptr || ckpt_path->text.empty()) return std::nullopt;
  const std::optional<std::string> word = search_word(*ckpt_path);
  const fs::path path = word ? fs::path(*word) : Codec<fs::path>::read(*ckpt_path);
  std::error_code unreadable;
  // A missing file is reported later, when the config is checked, with its line.
  if (!word && !fs::exists(path, unreadable)) return std::nullopt;
  auto found = find_checkpoint(path, run_dirs, Contents::none);
  if (found && !found->state.contains("config")) found.reset();
  return found;
}

// A folder's pattern may end in a slash.
bool has_value(const Node& node, const std::string& text) {
  return node.text == text || node.text == text + "/" ||
         std::ranges::any_of(node.children,
                             [&](const Node& child) { return has_value(child, text); });
}

void Sections::describe(Schema& schema) {
  schema.field("seed_everything", seed_everything,
               "A seed, or true to draw one; the saved config holds it");
  schema.field("trainer", trainer, "The trainer's options");
  schema.field("amp", amp, "Tunes the precision");
  schema.field("model", model, "The module: class_path and init_args");
  schema.field("data", data, "The data module");
  schema.field("optimizer", optimizer,
               "Takes the place of the module's optimizer and schedule; 'groups' may stand beside "
               "class_path");
  schema.field("lr_scheduler", lr_scheduler,
               "The schedule; beside class_path, 'interval' is epoch or step");
  schema
      .field("ckpt_path", ckpt_path,
             "A checkpoint to resume or to evaluate: a file, 'last' or 'best'")
      .must_exist();
  Field weights =
      schema.field("weights_path", weights_path,
                   "A checkpoint, or a file of safetensors or torch.save, to take weights from");
  if (!may_resume) weights.must_exist();
  schema.field("weights_strict", weights_strict,
               "False loads the weights that fit by name and shape, and lists the rest");
  schema.field("weights_prefix", weights_prefix,
               "Load only the weights whose names start with this, as in 'model.', without it");
  // Lightning's switch for unpickling; loading here never runs code.
  schema.without_effect("weights_only");
  schema.without_effect("verbose");
  schema.without_effect("return_predictions");
}

void TrainerSection::describe(Schema& schema) {
  options.describe(schema);
  schema.field("logger", logger, "False for no metrics.csv, or loggers to use besides it");
  schema.field("callbacks", callbacks, "A list of callbacks, each a class_path with init_args");
  schema.field("plugins", plugins, "A precision plugin, in place of 'precision' and 'amp'");
}

void locate(const OptionError& error, const Node& scope, const std::string& section) {
  std::string option = error.option();
  if (!section.empty()) option = option.substr(option.rfind('.') + 1);
  const Node& node = nearest_node(scope, option);
  const Location& where =
      node.is_scalar() || node.key_where.label.empty() ? node.where : node.key_where;
  where.fail(fmt::format("option '{}{}' {}", section.empty() ? "" : section + ".", option,
                         error.problem()));
}

Node take_options(Node& tree, const Schema& schema) {
  Node own = Node::map(tree.where);
  const auto is_own = [&](const Node& entry) { return has_option(schema, entry.key); };
  std::ranges::copy_if(tree.children, std::back_inserter(own.children), is_own);
  std::erase_if(tree.children, is_own);
  Sections sections;
  std::vector<std::string> names;
  for (const FieldSpec& field : fields_of(schema)) names.push_back(field.name);
  for (const Node& entry : tree.children) {
    if (has_option(schema_of(sections), entry.key) || entry.is_map()) continue;
    entry.key_where.fail(
        fmt::format("unknown option '{}'. {}", entry.key, suggest(entry.key, names)));
  }
  read_options(schema, own, "");
  return own;
}

Config::Config(const Node& tree, const Catalog& catalog) : source(tree) {
  const Node* given_checkpoint = tree.find("ckpt_path");
  const auto word = given_checkpoint != nullptr ? search_word(*given_checkpoint) : std::nullopt;
  Node top = tree;
  if (word) top.set("ckpt_path", {});
  Sections sections{.may_resume = given_checkpoint != nullptr && !given_checkpoint->is_null()};
  const Schema top_level = schema_of(sections);
  for (const Node& entry : top.children) {
    if (has_option(top_level, entry.key)) continue;
    if (TrainerSection inner; has_option(schema_of(inner), entry.key))
      entry.key_where.fail(
          fmt::format("unknown option '{0}'. Did you mean 'trainer.{0}'?", entry.key));
  }
  read_options(top_level, top, "");
  seed = read_seed(tree.find("seed_everything"));
  ckpt_path = word ? *word : sections.ckpt_path;
  weights_path = sections.weights_path;
  weights_strict = sections.weights_strict;
  weights_prefix = sections.weights_prefix;

  TrainerSection section;
  section.options.default_root_dir = std::filesystem::current_path();
  leave_out_lightning_classes(sections.trainer, catalog);
  if (Node* given = sections.trainer.find("strategy"); names_class_in(catalog.strategies, given)) {
    strategy = choose(catalog.strategies, *given, "trainer.strategy");
    std::erase_if(sections.trainer.children,
                  [](const Node& entry) { return entry.key == "strategy"; });
  }
  read_options(schema_of(section), sections.trainer, "trainer");
  trainer = section.options;
  // Warn here, since the Trainer cannot tell a typed "norm" from the default. A saved config lists
  // both options, so it gets no warning.
  const Node* algorithm = sections.trainer.find("gradient_clip_algorithm");
  warn_if_unused(algorithm != nullptr && lowercase(algorithm->text) == "norm" &&
                     sections.trainer.find("gradient_clip_val") == nullptr,
                 "trainer.gradient_clip_algorithm", "without gradient_clip_val");
  trainer.precision = policy_of(trainer.precision).name;
  read_options(schema_of(trainer.amp), sections.amp, "amp");
  if (const auto wanted = section.logger.as_boolean()) {
    trainer.logger = *wanted;
  } else {
    loggers = choose_all(catalog.loggers, section.logger, "trainer.logger");
  }
  callbacks = choose_all(catalog.callbacks, section.callbacks, "trainer.callbacks");
  plugins = choose_all(catalog.plugins, section.plugins, "trainer.plugins");

  model = choose(catalog.models, sections.model, "model");
  data = choose(catalog.data, sections.data, "data");
  optimizer = choose(catalog.optimizers, sections.optimizer, "optimizer");
  if (optimizer) groups = read_groups(*optimizer, catalog);
  lr_scheduler = choose(catalog.lr_schedulers, sections.lr_scheduler, "lr_scheduler");
  interval = read_interval(sections.lr_scheduler);
}

std::pair<std::unique_ptr<Module>, std::unique_ptr<DataModule>> Config::seed_and_build() {
  // Each rank may have drawn a seed of its own.
  seed = place(trainer).group->first("the seed", seed);
  seed_everything(seed);
  std::unique_ptr<Module> module = model ? model->build() : nullptr;
  return {std::move(module), data ? data->build() : std::make_unique<DataModule>()};
}

TrainerOptions Config::trainer_options() const {
  TrainerOptions options = trainer;
  for (const auto& choice : callbacks) options.callbacks.push_back(choice.build());
  for (const auto& choice : loggers) options.loggers.push_back(choice.build());
  for (const auto& choice : plugins) options.plugins.push_back(choice.build());
  if (strategy) options.strategy.custom = strategy->build();
  return options;
}

RunOptions Config::run_options() const {
  RunOptions options{.ckpt_path = ckpt_path,
                     .weights_path = weights_path,
                     .config = to_text(),
                     .settings = settings_of(to_tree()),
                     .weights_strict = weights_strict,
                     .weights_prefix = weights_prefix,
                     .run_dirs = run_dirs};
  options.settings[kConfigFilesSetting] = config_files;
  if (optimizer) use_optimizer(options, *optimizer, groups);
  if (lr_scheduler) options.lr_scheduler = lr_scheduler->build();
  if (interval) options.interval = interval == "step" ? Interval::step : Interval::epoch;
  return options;
}

std::string Config::to_text() const {
  Node tree = to_tree();
  escape_interpolations(tree);
  return to_yaml(tree) + "\n";
}

Node Config::to_tree() const {
  Node with_groups = write_object(optimizer);
  if (optimizer && !groups.empty()) with_groups.set("groups", *optimizer->source.find("groups"));
  Node schedule = write_object(lr_scheduler);
  if (lr_scheduler) schedule.set("interval", interval ? Node::string(*interval) : Node());
  const TrainerSection section{
      trainer, loggers.empty() ? Codec<bool>::write(trainer.logger) : write_objects(loggers),
      write_objects(callbacks), write_objects(plugins)};
  Node tree = write_section(Sections{.trainer = write_section(section, source.find("trainer")),
                                     .amp = write_section(trainer.amp, source.find("amp")),
                                     .model = write_object(model),
                                     .data = write_object(data),
                                     .optimizer = with_groups,
                                     .lr_scheduler = schedule,
                                     .ckpt_path = ckpt_path,
                                     .weights_path = weights_path,
                                     .weights_strict = weights_strict,
                                     .weights_prefix = weights_prefix},
                            &source);
  if (strategy) tree.find("trainer")->set("strategy", write_object(strategy));
  tree.set("seed_everything", Node::scalar(std::to_string(seed)));
  return tree;
}

}  // namespace fulmen::detail
