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

// The export has listed the settings that differ from transformers' defaults.
GenerationConfig generation_config_in(const Json& json) {
  GenerationConfig config;
  config.positions = optional_in<int64_t>(json, "positions");
  Json rest = json.at("settings");
  const auto take = [&]<class T>(const char* key, T& target) {
    if (!rest.contains(key)) return;
    const Json& value = rest.at(key);
    if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
      target = value.is_array() ? value.get<T>() : T{value.get<int64_t>()};
    } else {
      target = value.get<T>();
    }
    rest.erase(key);
  };
  take("decoder_start_token_id", config.decoder_start);
  take("eos_token_id", config.ends);
  take("forced_bos_token_id", config.forced_first);
  take("forced_eos_token_id", config.forced_last);
  take("suppress_tokens", config.suppressed);
  take("begin_suppress_tokens", config.suppressed_first);
  take("max_new_tokens", config.max_new_tokens);
  take("max_length", config.max_length);
  take("min_new_tokens", config.min_new_tokens);
  take("min_length", config.min_length);
  take("no_repeat_ngram_size", config.no_repeat_ngram_size);
  take("repetition_penalty", config.repetition_penalty);
  take("do_sample", config.samples);
  take("temperature", config.temperature);
  take("top_k", config.top_k);
  take("top_p", config.top_p);
  for (const auto& [key, value] : rest.items()) config.unsupported.push_back(key);
  return config;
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
    if (entry.contains("packed")) manifest.packed[stage] = entry.at("packed").get<std::string>();
  }
  for (const Json& group : json.at("groups")) {
    manifest.groups.push_back({group.at("parameters").get<std::vector<std::string>>(),
                               optional_in<double>(group, "lr"),
                               optional_in<double>(group, "weight_decay")});
  }
  manifest.is_encoder_decoder = json.value("is_encoder_decoder", false);
  manifest.classes = json.value("classes", manifest.classes);
  manifest.omitted_inputs = json.value("omitted_inputs", manifest.omitted_inputs);
  const Json base = json.value("pretrained", Json::object());
  manifest.pretrained = {base.value("submodule", ""),
                         base.value("name_or_path", ""),
                         base.value("class", ""),
                         base.value("library", ""),
                         base.value("tied", std::vector<std::string>()),
                         base.value("foreign_weight", ""),
                         base.value("words", std::map<int64_t, std::string>())};
  if (json.contains("generation"))
    manifest.generation = generation_config_in(json.at("generation"));
  return manifest;
}

}  // namespace fulmen::detail
