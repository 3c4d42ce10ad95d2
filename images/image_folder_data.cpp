#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/files.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/names_state.h>
#include <fulmen/images/image_files.h>
#include <fulmen/images/image_folder_data.h>
#include <fulmen/images/transform.h>

#include <mutex>
#include <numeric>
#include <set>

namespace fulmen {
namespace {

using detail::ImageFiles;
using detail::Split;

class Pictures : public Dataset {
 public:
  /// `labels` has one for each file, and `indices` the files to use.
  Pictures(std::shared_ptr<const ImageFiles> files, std::vector<int32_t> labels,
           std::vector<int64_t> indices, detail::ImageTransform transform)
      : files_(std::move(files)),
        labels_(std::move(labels)),
        indices_(std::move(indices)),
        transform_(std::move(transform)) {}

  int64_t size() const override { return std::ssize(indices_); }
  bool mixes_seed_with_row() const override { return true; }
  std::string source() const override { return files_->folder; }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    const int64_t side = transform_.size();
    const at::Tensor x = at::empty({std::ssize(rows), 3, side, side}, at::kFloat);
    const at::Tensor y = at::empty({std::ssize(rows)}, at::kLong);
    for (int64_t place = 0; const int64_t row : rows) {
      const int64_t file = indices_.at(row);
      files_->open(file, [&](detail::Decoder& picture) {
        transform_.apply(picture, detail::mix(seed, row),
                         x.data_ptr<float>() + place * x.stride(0));
        if (!picture.damage.empty()) warn_once(file, picture.damage);
      });
      y.data_ptr<int64_t>()[place++] = labels_[file] >= 0 ? labels_[file] : -100;
    }
    return {{"x", x}, {"y", y}};
  }

 private:
  // Pillow reads such a file too, so it is not worth ending a run for.
  void warn_once(int64_t file, const std::string& damage) const {
    const std::scoped_lock lock(mutex_);
    if (!warned_of_.insert(file).second) return;
    warn(detail::printable(fmt::format(
        "{}: the picture is damaged, and used as far as it can be read: {}. Replace or remove it, "
        "or set data.skip_damaged to true.",
        (files_->folder / files_->names[file]).string(), damage)));
  }

  std::shared_ptr<const ImageFiles> files_;
  std::vector<int32_t> labels_;
  std::vector<int64_t> indices_;
  detail::ImageTransform transform_;
  mutable std::mutex mutex_;
  mutable std::set<int64_t> warned_of_;
};

// "" for a picture that is in no class's folder.
std::string class_of(const std::string& name) {
  const size_t end = name.find('/');
  return end == std::string::npos ? "" : detail::composed(name.substr(0, end));
}

// -1 for a picture of no class.
std::vector<int32_t> labels_of(const ImageFiles& files, const std::vector<std::string>& classes,
                               bool is_lenient) {
  std::map<std::string, int32_t> label_of;
  for (int32_t label = 0; const std::string& name : classes) label_of[name] = label++;
  std::vector<int32_t> labels;
  labels.reserve(files.names.size());
  for (const std::string& name : files.names) {
    const std::string own = class_of(name);
    const auto found = label_of.find(own);
    labels.push_back(found != label_of.end() ? found->second : -1);
    if (labels.back() >= 0 || own.empty() || is_lenient) continue;
    throw InputError(fmt::format("{}: is no class that the model is trained on. {:.1000}",
                                 (files.folder / own).string(), detail::suggest(own, classes)));
  }
  const int64_t loose = is_lenient ? 0 : std::ranges::count(labels, -1);
  const std::string problem =
      fmt::format("{}: {} picture(s) lie in no class's folder", files.folder.string(), loose);
  if (loose == std::ssize(labels)) throw InputError(problem + ". Make a folder for each class.");
  if (loose > 0) warn(detail::printable(problem + ", and are left out."));
  return labels;
}

}  // namespace

void ImageFolderDataOptions::describe(Schema& schema) {
  schema.field("train", train, "A folder with a folder of pictures for each class");
  schema.field("val", val, "The same, to validate on");
  schema.field("test", test, "The same, to test on");
  schema.field("predict", predict,
               "A picture, or any folder of them; by default test, or else val");
  schema.field("val_fraction", val_fraction, "Without val, the share of each class to validate on")
      .min(0)
      .below(1);
  schema.field("split_seed", split_seed, "Chooses that share; by default seed_everything").min(0);
  schema.field("skip_damaged", skip_damaged,
               "Leave out, and name, the pictures that are damaged or too large");
  schema.field("max_pixels", max_pixels, "A larger picture is refused before it is decoded").min(1);
  transform.describe(schema);
  loader.describe(schema);
}

ImageFolderData::ImageFolderData(const Options& options)
    : options_(checked(options, "data")), seed_(options_.split_seed) {
  detail::Decoder::require_libraries();
  const ImageTransformOptions& given = options_.transform;
  const ImageTransformOptions usual;
  detail::warn_if_unused(options_.val && options_.val_fraction > 0, "data.val_fraction",
                         "beside data.val");
  detail::warn_if_unused(given.train_crop != "random_resized" &&
                             (given.scale != usual.scale || given.ratio != usual.ratio),
                         "data.scale or ratio", "unless train_crop is random_resized");
  detail::warn_if_unused(given.resize && given.eval_crop == "none" &&
                             (given.train_crop == "none" || given.train_crop == "random_resized"),
                         "data.resize", "without a center or random crop");
  if (options_.val) options_.val_fraction = 0;
}

std::shared_ptr<const ImageFiles> ImageFolderData::files_in(const std::filesystem::path& folder,
                                                            const std::string& option) {
  std::shared_ptr<const ImageFiles>& files = files_[folder];
  if (files) return files;
  detail::require_existing(folder, option);
  return files = std::make_shared<ImageFiles>(
             folder, detail::ImageChecks{options_.max_pixels, options_.skip_damaged});
}

void ImageFolderData::find_classes() {
  if (!seed_) seed_ = detail::global_seed();
  if (!classes_.empty()) return;
  if (!options_.train) {
    throw OptionError("data.train",
                      "is required, unless ckpt_path tells the classes. Set it to a folder with a "
                      "folder of pictures for each class.");
  }
  std::set<std::string> names;
  for (const std::string& name : files_in(*options_.train, "data.train")->names)
    names.insert(class_of(name));
  names.erase("");
  const bool holds_splits =
      names.contains("train") && (names.contains("val") || names.contains("test"));
  if (names.size() < 2 || holds_splits) {
    throw OptionError(
        "data.train",
        fmt::format("names '{}', which {}. Name the folder that has a folder for each class.",
                    options_.train->string(),
                    holds_splits ? "holds 'train' beside other splits"
                                 : fmt::format("has {} folder(s) with pictures", names.size())));
  }
  classes_.assign(names.begin(), names.end());
  for (const auto& entry : std::filesystem::directory_iterator(*options_.train)) {
    const std::string name = entry.path().filename();
    if (entry.is_directory() && std::isalnum(static_cast<unsigned char>(name.front())) != 0 &&
        !names.contains(detail::composed(name)))
      warn(detail::printable(entry.path().string() + ": holds no picture, so it is no class."));
  }
}

std::optional<DataLoader> ImageFolderData::loader_of(Split split) {
  const std::array folders = {
      std::pair(options_.train, "data.train"), std::pair(options_.val, "data.val"),
      std::pair(options_.test, "data.test"), std::pair(options_.predict, "data.predict")};
  auto place = static_cast<size_t>(split);
  const bool is_share = split == Split::val && options_.val_fraction > 0;
  if (is_share) place = 0;
  while (split == Split::predict && place > 0 && !folders.at(place).first) --place;
  const auto& [folder, option] = folders.at(place);
  if (!folder) return std::nullopt;

  if (options_.train || split != Split::predict) find_classes();
  const std::shared_ptr<const ImageFiles> files = files_in(*folder, option);
  std::vector<int32_t> labels = labels_of(*files, classes_, split == Split::predict);
  std::vector<int64_t> indices(labels.size());
  if (split == Split::predict) {
    predicted_ = files;
    std::iota(indices.begin(), indices.end(), 0);
  } else {
    const double share = place == 0 ? options_.val_fraction : 0;
    indices = detail::split_rows(labels, share, 0, seed_.value()).at(is_share ? 1 : 0);
  }
  if (indices.empty()) return std::nullopt;
  const bool is_training = split == Split::train;
  return DataLoader(
      std::make_shared<Pictures>(files, std::move(labels), std::move(indices),
                                 detail::ImageTransform(options_.transform, is_training)),
      is_training ? options_.loader : detail::for_evaluation(options_.loader));
}

DataInfo ImageFolderData::data_info() {
  // Pretrained weights can predict without the names of their classes.
  if (options_.train || !options_.predict) find_classes();
  const int64_t side = options_.transform.size;
  return {.input_shape = {3, side, side}, .classes = classes_};
}

std::string ImageFolderData::name_of_sample(int64_t index) const {
  return predicted_ ? predicted_->names.at(index) : DataModule::name_of_sample(index);
}

State ImageFolderData::state_dict() const {
  State state;
  if (classes_.empty() || !seed_) return state;
  state.set_text("classes", detail::text_of_names(classes_));
  state.set_integer("split_seed", static_cast<int64_t>(*seed_));
  return state;
}

void ImageFolderData::load_state_dict(const State& state) {
  // The state of another class of data is of no use.
  if (!state.contains("classes")) return;
  classes_ = detail::names_of_text(state.text("classes"));
  seed_ = options_.split_seed.value_or(state.integer("split_seed"));
}

}  // namespace fulmen
