#include <fulmen/models/exported/archive.h>
#include <fulmen/models/exported/manifest.h>
#include <fulmen/models/exported/metric_specs.h>

namespace fulmen::detail {
namespace {

template <class T>
std::optional<T> optional_in(const Json& json, const char* key) {
  return json.contains(key) ? std::optional(json.at(key).get<T>()) : std::nullopt;
}

Manifest::LoggedValue logged_value_in(const Json& json) {
  const std::string reduce = json.value("reduce_fx", "mean");
  const Json metric = json.value("metric", Json::object());
  return {json.at("output").get<std::string>(),
          json.at("name").get<std::string>(),
          {.on_step = optional_in<bool>(json, "on_step"),
           .on_epoch = optional_in<bool>(json, "on_epoch"),
           .prog_bar = json.value("prog_bar", false),
           .logger = json.value("logger", true),
           .batch_size = optional_in<int64_t>(json, "batch_size"),
           .reduce = reduce == "sum"   ? Reduce::sum
                     : reduce == "min" ? Reduce::min
                     : reduce == "max" ? Reduce::max
                                       : Reduce::mean,
           .add_dataloader_idx = json.value("add_dataloader_idx", true)},
          json.value("weight", ""),
          metric.contains("name") ? metric_of_spec(metric) : nullptr,
          json.value("target", ""),
          metric.value("program", "")};
}

}  // namespace

Manifest Manifest::of(Archive& archive) {
  constexpr const char* kRecord = "extra/fulmen.json";
  constexpr std::pair<Stage, const char*> kStages[] = {{Stage::fit, "train"},
                                                       {Stage::validate, "validation"},
                                                       {Stage::test, "test"},
                                                       {Stage::predict, "predict"}};
  Manifest manifest;
  if (!archive.has_record(kRecord)) {
    for (const auto& [stage, name] : kStages) manifest.steps[stage] = {"model"};
    return manifest;
  }
  const Json json = archive.json(kRecord);
  if (json.at("format") != 1 && json.at("format") != 2)
    throw InputError("a newer fulmen.export has written it. Update fulmen.");
  manifest.logs_itself = json.at("logs_itself").get<bool>();
  for (const auto& [stage, name] : kStages) {
    if (stage != Stage::fit && !json.at("steps").contains(name)) continue;
    const Json& entry = json.at("steps").at(name);
    Step& step = manifest.steps[stage] = {entry.at("program").get<std::string>()};
    for (const Json& logged : entry.at("logs")) step.logs.push_back(logged_value_in(logged));
    step.dims_above_one = entry.value("dims_above_one", step.dims_above_one);
  }
  for (const Json& group : json.at("groups")) {
    manifest.groups.push_back({group.at("parameters").get<std::vector<std::string>>(),
                               optional_in<double>(group, "lr"),
                               optional_in<double>(group, "weight_decay")});
  }
  manifest.classes = json.value("classes", manifest.classes);
  manifest.omitted_inputs = json.value("omitted_inputs", manifest.omitted_inputs);
  const Json base = json.value("pretrained", Json::object());
  manifest.pretrained = {base.value("submodule", ""), base.value("name_or_path", ""),
                         base.value("class", ""), base.value("library", "")};
  return manifest;
}

}  // namespace fulmen::detail
