#include <ATen/core/Tensor.h>
#include <fulmen/callbacks/tensorboard_logger.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>

#include <cmath>

namespace fulmen {
namespace {

using detail::Proto;

// The numbers of the fields in TensorBoard's messages.
namespace field {
constexpr int kValue = 1;                                                 // Summary
constexpr int kTag = 1, kSimpleValue = 2, kHistogram = 5, kMetadata = 9;  // Summary.Value
constexpr int kPluginData = 1;                                            // SummaryMetadata
constexpr int kPluginName = 1, kContent = 2;                              // PluginData
constexpr int kMin = 1, kMax = 2, kCount = 3, kSum = 4, kSquares = 5, kLimit = 6,
              kBucket = 7;             // HistogramProto
constexpr int kSessionStart = 3;       // HParamsPluginData
constexpr int kHparams = 1;            // SessionStartInfo
constexpr int kKey = 1, kEntry = 2;    // A map's entry
constexpr int kNumber = 2, kText = 3;  // google.protobuf.Value
}  // namespace field

constexpr int64_t kBuckets = 64;

// `values` are finite float64s, and there is at least one.
Proto histogram_of(const at::Tensor& values) {
  const auto lowest = values.min().item<double>();
  const auto highest = values.max().item<double>();
  Proto histogram;
  histogram.float64(field::kMin, lowest).float64(field::kMax, highest);
  histogram.float64(field::kCount, static_cast<double>(values.numel()));
  histogram.float64(field::kSum, values.sum().item<double>());
  histogram.float64(field::kSquares, values.dot(values).item<double>());
  // Work with halves, since `highest - lowest` may overflow.
  const double half_range = highest / 2 - lowest / 2;
  const int64_t buckets = half_range > 0 ? kBuckets : 1;
  const at::Tensor places = values.div(2).sub_(lowest / 2).div_(half_range > 0 ? half_range : 1);
  const at::Tensor counts =
      places.mul_(buckets).to(at::kLong).clamp_max_(buckets - 1).bincount({}, buckets).cpu();
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    histogram.float64(
        field::kLimit,
        std::lerp(lowest, highest, static_cast<double>(bucket + 1) / static_cast<double>(buckets)));
    histogram.float64(field::kBucket,
                      static_cast<double>(counts.const_data_ptr<int64_t>()[bucket]));
  }
  return histogram;
}

}  // namespace

void TensorBoardLoggerOptions::describe(Schema& schema) {
  schema.field("save_dir", save_dir, "Write to save_dir/name/version_N, not to the run folder");
  schema.field("name", name, "The folder under save_dir");
  schema.field("version", version, "A number or a folder name; by default the next free number");
  schema.field("prefix", prefix, "Goes before each name, with a hyphen");
  schema.field("sub_dir", sub_dir, "A folder to write to inside that one");
  schema.unsupported("log_graph", {"false"}, "A C++ module cannot be traced.");
  for (const char* option :
       {"default_hp_metric", "comment", "max_queue", "flush_secs", "filename_suffix"})
    schema.without_effect(option);
  schema.unsupported("purge_step", {}, "A resumed run gets a folder of its own.");
}

TensorBoardLogger::TensorBoardLogger(const Options& options)
    : options_(checked(options, "TensorBoardLogger")) {}

void TensorBoardLogger::open(const std::filesystem::path& run_dir) {
  std::filesystem::path folder = detail::logger_folder("TensorBoardLogger", options_.save_dir,
                                                       options_.name, options_.version, run_dir);
  if (options_.sub_dir) folder /= *options_.sub_dir;
  file_.emplace(folder);
}

detail::EventFile& TensorBoardLogger::file() {
  if (!file_)
    throw Error(
        "a TensorBoardLogger was written to before `open`. Give it to a Trainer, or call that.");
  return *file_;
}

// TensorBoard drops a whole event over a text that is not UTF-8.
std::string TensorBoardLogger::tag_of(const std::string& name) const {
  return detail::printable(options_.prefix.empty() ? name : options_.prefix + "-" + name);
}

void TensorBoardLogger::log_metrics(const Metrics& metrics, int64_t step) {
  Proto summary;
  for (const auto& [name, value] : metrics) {
    summary.message(field::kValue, Proto()
                                       .bytes(field::kTag, tag_of(name))
                                       .float32(field::kSimpleValue, static_cast<float>(value)));
  }
  file().add(summary, step);
}

void TensorBoardLogger::log_hyperparams(const std::map<std::string, std::string>& options) {
  Proto session;
  for (const auto& [name, text] : options) {
    const std::optional<double> number = detail::Node::scalar(text).as_number();
    Proto value;
    if (number && std::isfinite(*number)) {
      value.float64(field::kNumber, *number);
    } else {
      value.bytes(field::kText, detail::printable(text));
    }
    session.message(
        field::kHparams,
        Proto().bytes(field::kKey, detail::printable(name)).message(field::kEntry, value));
  }
  // With no description of the experiment, TensorBoard offers every scalar as a metric.
  Proto plugin;
  plugin.bytes(field::kPluginName, "hparams")
      .message(field::kContent, Proto().message(field::kSessionStart, session));
  Proto value;
  value.bytes(field::kTag, "_hparams_/session_start_info")
      .message(field::kMetadata, Proto().message(field::kPluginData, plugin));
  file().add(Proto().message(field::kValue, value), 0);
}

void TensorBoardLogger::log_histogram(const std::string& name, const at::Tensor& values,
                                      int64_t step) {
  const at::Tensor dense = values.detach().to_dense();
  const at::Tensor all = (dense.is_complex() ? dense.abs() : dense).to(at::kDouble);
  const at::Tensor finite = all.masked_select(all.isfinite());
  if (finite.numel() == 0) return;
  file().add(Proto().message(field::kValue, Proto()
                                                .bytes(field::kTag, tag_of(name))
                                                .message(field::kHistogram, histogram_of(finite))),
             step);
}

}  // namespace fulmen
