#include <fmt/format.h>
#include <fulmen/cli/command_config.h>
#include <fulmen/cli/predictor.h>
#include <fulmen/cli/replica_pool.h>
#include <fulmen/data/built_in_data.h>

namespace fulmen {

struct Predictor::Impl {
  std::shared_ptr<detail::ReplicaPool> pool() {
    const std::scoped_lock lock(mutex);
    return current;
  }

  /// `kind` names the samples in a message.
  template <class Sample>
  std::vector<Prediction> predict(std::span<const Sample> samples, const char* kind,
                                  bool (detail::BuiltInData::*encode)(std::span<const Sample>,
                                                                      detail::TakeBatch)) {
    std::vector<Prediction> predictions;
    if (samples.empty()) return predictions;
    pool()->with_replica([&](detail::Replica& replica) {
      DataModule& any = replica.data();
      auto* data = dynamic_cast<detail::BuiltInData*>(&any);
      const auto take = [&](const Batch& batch) { replica.add_predictions(batch, predictions); };
      if (data != nullptr && (data->*encode)(samples, take)) return;
      throw InputError(
          fmt::format("this model's data is a {}, which takes no {}. Call predict_row for a table, "
                      "predict_text "
                      "for text, predict_picture for pictures, or predict for tensors.",
                      detail::class_name(typeid(any)), kind));
    });
    return predictions;
  }

  std::vector<Prediction> predict(std::span<const Row> rows) {
    return predict(rows, "rows", &detail::BuiltInData::encode_rows);
  }
  std::vector<Prediction> predict(std::span<const std::string> texts) {
    return predict(texts, "texts", &detail::BuiltInData::encode_texts);
  }
  std::vector<Prediction> predict(std::span<const Picture> pictures) {
    return predict(pictures, "pictures", &detail::BuiltInData::encode_pictures);
  }
  Prediction predict_one(const auto& sample) {
    return std::move(predict(std::span(&sample, 1)).at(0));
  }

  detail::SavedModel::Request request;
  std::mutex mutex;
  std::shared_ptr<detail::ReplicaPool> current;
};

Predictor::Predictor(const Source& source, const App& app, const Overrides& overrides)
    : Predictor(source, nullptr, app, overrides) {}

Predictor::Predictor(const Source& source, std::function<std::unique_ptr<Module>()> make,
                     const App& app, const Overrides& overrides)
    : impl_(
          new Impl{{app.catalog_, detail::arguments_for("predict", overrides), std::move(make)}}) {
  update(source);
}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

void Predictor::update(const Source& source) {
  static const App kBuiltIn;
  const std::shared_ptr<detail::ReplicaPool> earlier = impl_->pool();
  auto pool = std::make_shared<detail::ReplicaPool>(detail::SavedModel::open(
      source, impl_->request, kBuiltIn.catalog_, earlier ? &earlier->lineage() : nullptr));
  const std::scoped_lock lock(impl_->mutex);
  impl_->current.swap(pool);
}

Prediction Predictor::predict_row(const Row& row) const { return impl_->predict_one(row); }

std::vector<Prediction> Predictor::predict_rows(const std::vector<Row>& rows) const {
  return impl_->predict(rows);
}

Prediction Predictor::predict_text(const std::string& text) const {
  return impl_->predict_one(text);
}

std::vector<Prediction> Predictor::predict_texts(const std::vector<std::string>& texts) const {
  return impl_->predict(texts);
}

Prediction Predictor::predict_picture(const Picture& picture) const {
  return impl_->predict_one(picture);
}

std::vector<Prediction> Predictor::predict_pictures(const std::vector<Picture>& pictures) const {
  return impl_->predict(pictures);
}

Batch Predictor::predict(const Batch& batch) const {
  return impl_->pool()->with_replica(
      [&](detail::Replica& replica) { return replica.predict(batch); });
}

}  // namespace fulmen
