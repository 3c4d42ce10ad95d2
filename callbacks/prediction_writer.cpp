#include <fmt/format.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/prediction_columns.h>
#include <fulmen/distributed/message.h>

namespace fulmen {

void PredictionWriterOptions::describe(Schema& schema) {
  schema.field("output", output,
               "A new .csv or .parquet file; by default predictions.csv in the run folder");
}

PredictionWriter::PredictionWriter(const Options& options)
    : options_(checked(options, "PredictionWriter")) {
  const std::string ending =
      detail::lowercase(options_.output.value_or("_.csv").extension().string());
  if (ending != ".csv" && ending != ".parquet")
    throw OptionError("output", "must name a file that ends in .csv or .parquet.");
}

void PredictionWriter::setup(Context& context, Stage stage) {
  if (stage != Stage::predict) return;
  columns_ = std::make_shared<detail::PredictionColumns>(context.data().data_info());
  if (!options_.output || !context.is_global_zero()) return;
  const std::filesystem::path& path = *options_.output;
  if (std::filesystem::exists(path)) {
    throw OptionError("output", fmt::format("names '{}', which is there already. Remove it, or "
                                            "choose another name.",
                                            path.string()));
  }
  prepare_folder(std::filesystem::absolute(path).parent_path());
  writer_ = detail::TableWriter::for_path(path);
}

void PredictionWriter::write(Context& context, const Batch& prediction, int64_t samples) {
  const std::vector<detail::OutputColumn> columns =
      columns_->next(context.data(), prediction, samples);
  // If the write fails, the writer goes, and its file with it.
  std::shared_ptr<detail::TableWriter> writer = std::exchange(writer_, nullptr);
  if (!writer) writer = detail::TableWriter::for_path(context.run_dir() / "predictions.csv");
  writer->write(columns);
  writer_ = std::move(writer);
}

bool PredictionWriter::write_round(Context& context, const std::string& message) {
  const at::Tensor own = at::empty({std::ssize(message)}, at::kByte);
  std::ranges::copy(message, own.data_ptr<uint8_t>());
  const at::Tensor all = context.all_gather(own);
  detail::MessageReader reader({static_cast<const char*>(all.const_data_ptr()), all.nbytes()});
  while (context.is_global_zero() && !reader.at_end()) {
    const auto samples = reader.number<int64_t>();
    write(context, detail::batch_of_state(reader.state()), samples);
  }
  return all.numel() > 0;
}

void PredictionWriter::on_predict_batch_end(Context& context, const Batch& prediction,
                                            const Batch& batch, int64_t /*index*/) {
  const Batch own = detail::on_cpu(prediction);
  if (context.world_size() == 1) return write(context, own, batch.size());
  write_round(
      context,
      detail::MessageWriter().number(batch.size()).state(detail::state_of_batch(own)).bytes());
}

void PredictionWriter::on_predict_epoch_end(Context& context) {
  // The ranks take the batches in turn, so some may have one more than this one.
  while (context.world_size() > 1 && write_round(context, "")) {
  }
}

// After a failure too, so that the rows so far can be read.
void PredictionWriter::teardown(Context& /*context*/, Stage /*stage*/) {
  const std::shared_ptr<detail::TableWriter> writer = std::exchange(writer_, nullptr);
  if (!writer || columns_->rows() == 0) return;
  note(detail::printable(fmt::format("Predictions for {} samples are in {}", columns_->rows(),
                                     writer->close().string())));
}

}  // namespace fulmen
