#include <fmt/format.h>
#include <fulmen/cli/transformers_folder.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/text.h>
#include <fulmen/data/answer_data.h>
#include <fulmen/data/has_tokenizer.h>
#include <fulmen/data/images/image_folder_data.h>
#include <fulmen/models/exported/archive.h>

namespace fulmen::detail {
namespace {

using FolderFiles = std::map<std::string, std::string>;

void change_json(FolderFiles& files, const std::string& name, const auto& change) {
  Json json = Json::parse(files.contains(name) ? files[name] : "{}", nullptr, false);
  if (!json.is_object())
    throw InputError(fmt::format("the archive's {} is damaged. Export the model again.", name));
  change(json);
  files[name] = json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void name_classes(Json& config, const std::vector<std::string>& classes) {
  Json& names = config["id2label"];
  if (names.size() < classes.size()) return;
  for (size_t label = 0; label < classes.size(); ++label)
    names[std::to_string(label)] = classes[label];
  config["label2id"] = Json::object();
  for (const auto& [label, name] : names.items())
    config["label2id"][name.get<std::string>()] = Json::parse(label);
}

// transformers knows nothing of a standardized target, so the last layer takes the scale back.
void give_units_of_target(State& weights, const DataInfo& info) {
  if (info.target_mean == 0 && info.target_std == 1) return;
  std::vector<std::string> heads;
  for (const auto& [name, tensor] : weights.tensors()) {
    if (name.ends_with(".bias") && tensor.sizes().equals({1}))
      heads.push_back(name.substr(0, name.size() - 4));
  }
  if (heads.size() != 1) {
    throw OptionError("output",
                      "names a folder for transformers, whose model has no bias to give the target "
                      "its mean back. Train with data.standardize_target set to false.");
  }
  const auto scaled = [&](const char* name) {
    return weights.tensor(heads[0] + name).to(at::kFloat) * info.target_std;
  };
  weights.set_tensor(heads[0] + "weight", scaled("weight"));
  weights.set_tensor(heads[0] + "bias", scaled("bias") + info.target_mean);
}

// Of transformers' image processors, this one resizes, crops and normalizes just as it is told.
Json image_processor_for(const ImageTransformOptions& transform) {
  const Json square = {{"height", transform.size}, {"width", transform.size}};
  const bool crops = transform.eval_crop == "center";
  return {{"image_processor_type", "BitImageProcessor"},
          {"size", crops ? Json{{"shortest_edge", transform.resized_edge()}} : square},
          {"resample", transform.interpolation == "bicubic" ? 3 : 2},
          {"do_center_crop", crops},
          {"crop_size", square},
          {"image_mean", transform.mean},
          {"image_std", transform.std}};
}

// So that `generate` stops where the answers have.
void add_end_of_answers(Json& config, const std::vector<int64_t>& end) {
  if (end.size() > 1)
    note("note: an answer ends with several tokens. Pass their text to generate as stop_strings.");
  if (end.size() != 1) return;
  Json& ends = config["eos_token_id"];
  if (!ends.is_array()) ends = ends.is_null() ? Json::array() : Json::array({ends});
  if (std::ranges::count(ends, Json(end[0])) == 0) ends.push_back(end[0]);
}

void follow_data(FolderFiles& files, State& weights, const Exported& model, DataModule& data) {
  const DataInfo info = data.data_info();
  if (info.is_regression) give_units_of_target(weights, info);
  change_json(files, "config.json", [&](Json& config) {
    if (info.is_regression) config["problem_type"] = "regression";
    if (!info.classes.empty())
      name_classes(config, model.classes().empty() ? info.classes : model.classes());
  });
  if (const auto* answers = dynamic_cast<const AnswerData*>(&data);
      answers != nullptr && files.contains("generation_config.json")) {
    change_json(files, "generation_config.json",
                [&](Json& config) { add_end_of_answers(config, answers->answer_end()); });
  }
  if (const auto* pictures = dynamic_cast<const ImageFolderData*>(&data)) {
    files.erase("processor_config.json");
    files["preprocessor_config.json"] = image_processor_for(pictures->transform()).dump(2) + "\n";
  }
}

}  // namespace

void write_transformers_folder(const std::filesystem::path& folder, const Exported& model,
                               const State& weights, DataModule* data) {
  const auto* tokenizer = dynamic_cast<const HasTokenizer*>(data);
  FolderFiles files;
  with_archive(model.path(), [&](Archive& archive) {
    files = archive.files_in("pretrained");
    if (tokenizer == nullptr) files.merge(archive.files_in("pretrained/tokenizer"));
  });
  if (!files.contains("config.json")) {
    throw OptionError(
        "output",
        fmt::format(
            "names a folder for transformers, but {} holds no config of such a model. Export "
            "the model again with fulmen.export, and pass that file as --model.path. For "
            "plain weights, end the name in .safetensors.",
            model.path().string()));
  }
  const PretrainedBase& base = model.pretrained_base();
  if (!base.foreign_weight.empty()) {
    throw OptionError(
        "output",
        printable(fmt::format(
            "names a folder for transformers, which would not load '{}': the model was changed "
            "after from_pretrained. End the name in .safetensors, and load that into the same "
            "Python "
            "model. In place of peft, export the plain model and use the callback Lora.",
            base.foreign_weight)));
  }
  State own = base.submodule.empty() ? weights : weights.part(base.submodule);
  for (const auto& [name, tensor] : weights.tensors()) {
    if (base.submodule.empty() || name.starts_with(base.submodule + ".") ||
        !tensor.is_floating_point())
      continue;
    note(fmt::format("note: the folder holds only '{}', and so lacks '{}'.", base.submodule, name));
    break;
  }
  for (const std::string& name : base.tied) own.erase(name);
  if (data != nullptr) follow_data(files, own, model, *data);
  // transformers loads all weights in one type, which must hold those that were trained.
  at::ScalarType type = at::kBool;
  for (const auto& [name, tensor] : own.tensors()) {
    if (tensor.is_floating_point() && tensor.dim() > 1)
      type = c10::promoteTypes(type, tensor.scalar_type());
  }
  change_json(files, "config.json",
              [&](Json& config) { config["dtype"] = c10::getDtypeNames(type).first; });
  own.set_text("format", "pt");

  create_folder(folder);
  write_safetensors(folder / "model.safetensors", own);
  if (tokenizer != nullptr) tokenizer->save_tokenizer(folder);
  for (const auto& [name, bytes] : files) write_file_atomically(folder / name, {bytes});
  if (tokenizer == nullptr && std::ranges::none_of(files, [](const auto& file) {
        return file.first.starts_with("tokenizer") || file.first.ends_with("processor_config.json");
      }))
    note(
        "note: neither the data nor the archive has a tokenizer or a processor. Save yours to the "
        "folder.");
}

}  // namespace fulmen::detail
