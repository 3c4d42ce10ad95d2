#include <fmt/format.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <ranges>

namespace fulmen::detail {
namespace {

constexpr std::string_view kObjects[] = {"model", "data", "optimizer", "lr_scheduler"};
constexpr std::string_view kObjectLists[] = {"callbacks", "logger", "plugins"};
constexpr std::string_view kObjectKeys[] = {"class_path", "init_args", "interval", "dict_kwargs"};

bool is_among(std::string_view name, const auto& names) {
  return std::ranges::count(names, name) > 0;
}

void replace_value(Node& entry, Node value) {
  value.key = std::move(entry.key);
  value.key_where = std::move(entry.key_where);
  entry = std::move(value);
}

// "AdamW" is short for {class_path: AdamW}.
void spell_out_object(Node& object) {
  if (!object.is_scalar() || object.as_boolean()) return;
  Node map = Node::map(object.where);
  map.set("class_path", object);
  replace_value(object, std::move(map));
}

// One object is short for a list of one.
void spell_out_objects(Node& objects) {
  spell_out_object(objects);
  if (objects.is_map()) {
    Node list = Node::list(objects.where);
    list.children.push_back(objects);
    replace_value(objects, std::move(list));
  }
  for (Node& object : objects.children) spell_out_object(object);
}

void merge(Node& earlier, Node later) {
  if (!earlier.is_map() || !later.is_map()) {
    replace_value(earlier, std::move(later));
    return;
  }
  const Node* old_class = earlier.find("class_path");
  const Node* new_class = later.find("class_path");
  Node* old_arguments = earlier.find("init_args");
  if (old_class != nullptr && new_class != nullptr && old_arguments != nullptr &&
      old_class->text != new_class->text) {
    for (Node& argument : old_arguments->children) argument.for_replaced_class = true;
  }
  for (Node& entry : later.children) {
    if (Node* existing = earlier.find(entry.key)) {
      existing->key_where = entry.key_where;
      merge(*existing, std::move(entry));
    } else {
      earlier.children.push_back(std::move(entry));
    }
  }
}

// {a: {b: value}} for the path a, b.
Node nested(const std::vector<std::string>& path, Node value) {
  for (const std::string& part : path | std::views::reverse) {
    Node map = Node::map(value.where);
    map.set(part, std::move(value));
    value = std::move(map);
  }
  return value;
}

std::vector<std::string> inside_object(std::vector<std::string> path) {
  if (!path.empty() && !is_among(path.front(), kObjectKeys)) path.insert(path.begin(), "init_args");
  return path;
}

Node* objects_in(Node& config, const std::string& list) {
  Node* trainer = config.find("trainer");
  Node* objects = trainer != nullptr ? trainer->find(list) : nullptr;
  return objects != nullptr && objects->is_list() ? objects : nullptr;
}

}  // namespace

void merge_config(Node& config, Node later) {
  // A section with nothing under it, perhaps all commented out, changes nothing.
  std::erase_if(later.children, [](const Node& section) {
    return section.is_null() && (section.key == "trainer" || section.key == "amp");
  });
  for (Node& section : later.children) {
    if (is_among(section.key, kObjects)) spell_out_object(section);
    if (section.key != "trainer") continue;
    for (Node& option : section.children) {
      // So that a later `ddp` keeps the options that were given for it.
      if (option.key == "strategy") spell_out_object(option);
      if (is_among(option.key, kObjectLists)) spell_out_objects(option);
    }
  }
  merge(config, std::move(later));
}

void merge_file(Node& config, Node file) {
  std::vector<Node> flags;
  const auto take_flags = [&](Node& section, const std::string& start) {
    std::erase_if(section.children, [&](const Node& entry) {
      if (entry.key.find_first_of(".+") == std::string::npos) return false;
      flags.emplace_back(entry).key = start + entry.key;
      return true;
    });
  };
  take_flags(file, "");
  if (Node* trainer = file.find("trainer")) take_flags(*trainer, "trainer.");
  merge_config(config, std::move(file));
  for (const Node& flag : flags) set_option(config, flag.key, flag);
}

void set_option(Node& config, std::string name, Node value) {
  const bool adds = name.ends_with('+');
  if (adds) name.pop_back();
  std::vector<std::string> path = split(name, '.');
  const bool in_list = path.size() >= 2 && path[0] == "trainer" && is_among(path[1], kObjectLists);
  Node* objects = in_list ? objects_in(config, path[1]) : nullptr;
  if (adds && (!in_list || path.size() > 2)) {
    value.where.fail(
        fmt::format("'--{0}+' cannot be added to. Give the whole value with --{0}.", name));
  }

  if (adds && objects != nullptr) {
    spell_out_objects(value);
    objects->children.insert(objects->children.end(), value.children.begin(), value.children.end());
  } else if (in_list && path.size() > 2) {
    if (objects == nullptr || objects->children.empty()) {
      value.where.fail(
          fmt::format("'--{0}' sets an option of the last class in trainer.{1}, and there is none. "
                      "Put --trainer.{1}+=CLASS before it.",
                      name, path[1]));
    }
    merge(objects->children.back(),
          nested(inside_object({path.begin() + 2, path.end()}), std::move(value)));
  } else if (path.size() > 2 && path[0] == "trainer" && path[1] == "strategy") {
    merge_config(config,
                 nested({path[0], path[1]},
                        nested(inside_object({path.begin() + 2, path.end()}), std::move(value))));
  } else if (is_among(path[0], kObjects) && name != "optimizer.groups") {
    merge_config(config, nested({path[0]}, nested(inside_object({path.begin() + 1, path.end()}),
                                                  std::move(value))));
  } else {
    merge_config(config, nested(path, std::move(value)));
  }
}

std::string class_named_by(const Node& object) {
  const Node* path = object.is_map() ? object.find("class_path") : &object;
  return path != nullptr ? path->text.substr(path->text.rfind('.') + 1) : "";
}

const Node& nearest_node(const Node& config, const std::string& name) {
  const Node* node = &config;
  for (const std::string& part : split(name, '.')) {
    const Node* arguments = node->find("init_args");
    const Node* next = arguments != nullptr ? arguments->find(part) : node->find(part);
    if (next == nullptr) break;
    node = next;
  }
  return *node;
}

}  // namespace fulmen::detail
