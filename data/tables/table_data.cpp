#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/tables/row_encoder.h>
#include <fulmen/data/tables/table_data.h>

#include <algorithm>
#include <set>

namespace fulmen {
namespace {

using detail::ColumnKind;

// Rows are encoded batch by batch, since one-hot columns would take far more memory.
class EncodedRows : public Dataset {
 public:
  EncodedRows(detail::TableRows rows, detail::FeatureEncoder encoder)
      : rows_(std::move(rows)), encoder_(std::move(encoder)), targets_(rows_.targets) {}

  int64_t size() const override { return std::ssize(rows_.indices); }
  std::string source() const override { return rows_.table->path; }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    const at::Tensor x = at::zeros({std::ssize(rows), encoder_.width()}, at::kFloat);
    auto* next = x.data_ptr<float>();
    for (const int64_t row : rows) {
      encoder_.encode(rows_.table->row(rows_.indices.at(row)), next);
      next += encoder_.width();
    }
    Batch batch{{"x", x}};
    for (const auto& [name, tensor] : targets_.load(rows, seed)) batch.set(name, tensor);
    return batch;
  }

 private:
  detail::TableRows rows_;
  detail::FeatureEncoder encoder_;
  TensorDataset targets_;
};

}  // namespace

void TableDataOptions::describe(Schema& schema) {
  schema.field("path", path, "The CSV, TSV, Parquet or JSON Lines file to train on");
  schema.field("target", target, "The column to predict").required();
  schema.field("features", features, "The columns to learn from; by default all others");
  schema.field("drop", drop, "Columns to leave out");
  schema.field("categorical", categorical, "Columns to encode one-hot, whatever they look like");
  schema.field("numeric", numeric, "Columns to use as numbers, whatever they look like");
  schema.field("id_column", id_column, "A column that is no feature, and names the predictions");
  schema.field("standardize", standardize, "Give each number mean 0 and deviation 1");
  schema.field(
      "allow_unseen", allow_unseen,
      "Accept a file in which a column is empty, or has none of the categories of training");
  labels.describe(schema);
  split.describe(schema);
  format.describe(schema);
  loader.describe(schema);
}

TableData::TableData(const Options& options)
    : TableModule([](const Options& valid) {
        using detail::text_of_names;
        return Setup{valid.path,
                     valid.split,
                     valid.format,
                     valid.loader,
                     detail::Target(valid.target, valid.labels, /*may_be_pretrained=*/false),
                     valid.id_column,
                     {{"features", text_of_names(valid.features)},
                      {"drop", text_of_names(valid.drop)},
                      {"categorical", text_of_names(valid.categorical)},
                      {"standardize", fmt::format("{}", valid.standardize)}}};
      }(checked(options, "data"))),
      options_(options) {
  const auto refuse_overlap = [](const std::vector<std::string>& names, const char* option,
                                 const std::vector<std::string>& others, const char* role) {
    const std::set listed(others.begin(), others.end());
    const auto both =
        std::ranges::find_if(names, [&](const std::string& name) { return listed.contains(name); });
    if (both != names.end())
      throw OptionError(option, fmt::format("has '{}', which is {}.", *both, role));
  };
  refuse_overlap(options.features, "data.features", {options.target}, "the target. Remove it");
  refuse_overlap(options.drop, "data.drop", {options.target}, "the target. Remove it");
  refuse_overlap(options.categorical, "data.categorical", {options.target},
                 "the target. Set data.task to classification instead");
  refuse_overlap(options.categorical, "data.categorical", options.drop, "dropped too. Choose one");
  refuse_overlap(options.numeric, "data.numeric", {options.target},
                 "the target. Set data.task to regression instead");
  refuse_overlap(options.numeric, "data.numeric", options.drop, "dropped too. Choose one");
  refuse_overlap(options.numeric, "data.numeric", options.categorical,
                 "categorical too. Choose one");
}

detail::TableRequest TableData::request(detail::Split split) const {
  detail::TableRequest wanted{.keeps_empty_rows = split == detail::Split::predict};
  if (is_prepared()) {
    for (const detail::Features::Feature& feature : features_.all()) {
      wanted.columns.push_back(
          {feature.name, feature.categories.empty() ? ColumnKind::number : ColumnKind::category,
           "data"});
    }
    return wanted;
  }
  for (const auto& [names, kind, option] :
       {std::tuple(&options_.drop, ColumnKind::skip, "data.drop"),
        std::tuple(&options_.categorical, ColumnKind::category, "data.categorical"),
        std::tuple(&options_.numeric, ColumnKind::number, "data.numeric"),
        std::tuple(&options_.features, ColumnKind::infer, "data.features")}) {
    for (const std::string& name : *names) wanted.columns.push_back({name, kind, option});
  }
  if (options_.features.empty()) wanted.others = ColumnKind::infer;
  return wanted;
}

// The columns are chosen from all rows, since the split depends on them.
std::vector<std::string> TableData::input_columns(const detail::Table& table,
                                                  const std::vector<int64_t>& rows) {
  if (is_prepared()) return features_.names();
  detail::Features::Choice choice{.left_out = {options_.target}};
  choice.insisted_on.insert(options_.categorical.begin(), options_.categorical.end());
  choice.insisted_on.insert(options_.numeric.begin(), options_.numeric.end());
  for (const std::string& name : options_.features) {
    const std::optional<size_t> column = table.find(name);
    const bool is_number = column && table.columns[*column].kind == ColumnKind::number;
    (is_number ? choice.insisted_on : choice.asked_for).insert(name);
  }
  features_.fit(table, rows, choice);
  return features_.names();
}

// A file that was sorted since has as many rows, but a split by position then gives other means.
bool TableData::was_trained_on(const std::shared_ptr<const detail::Table>& table,
                               const std::vector<int64_t>& rows, const State& state) {
  if (!detail::had_samples(state, rows.size()) || !state.contains("features.columns")) return false;
  detail::Features saved;
  saved.load_state_dict(state.part("features"));
  return std::ranges::all_of(saved.all(), [&](const detail::Features::Feature& feature) {
    const std::optional<size_t> column = table->find(feature.name);
    if (!column || !feature.categories.empty()) return true;
    double sum = 0;
    for (const int64_t row : rows) {
      if (const double cell = table->row(row)[*column]; !std::isnan(cell))
        sum += cell - feature.mean;
    }
    return std::abs(sum) <= 1e-6 * feature.deviation * static_cast<double>(rows.size());
  });
}

void TableData::learn(const detail::Table& table, const std::vector<int64_t>& training_rows) {
  features_.refit(table, training_rows);
  note(detail::printable(fmt::format("{}: {} of {} rows to train on, with {}.",
                                     table.path.filename().string(), training_rows.size(),
                                     table.size(), features_.summary())));
}

DataInfo TableData::data_info() {
  DataInfo info = TableModule::data_info();
  info.input_shape = {features_.width()};
  info.input_ranks = features_.ranks();
  return info;
}

bool TableData::encode_rows(std::span<const Row> rows, detail::TakeBatch take) {
  if (rows.size() > 1) return TableModule::encode_rows(rows, take);
  if (!row_encoder_) {
    prepare();
    row_encoder_ =
        std::make_shared<detail::RowEncoder>(features_, options_.format, options_.standardize);
    missing_target_ = missing_targets(1);
  }
  const at::Tensor x = at::zeros({1, features_.width()}, at::kFloat);
  if (!row_encoder_->encode(rows.front(), x.data_ptr<float>()))
    return TableModule::encode_rows(rows, take);
  Batch batch{{"x", x}};
  for (const auto& [name, tensor] : missing_target_) batch.set(name, tensor);
  take(batch);
  return true;
}

std::shared_ptr<const Dataset> TableData::dataset_of(detail::TableRows rows) {
  detail::FeatureEncoder encoder(features_, *rows.table, rows.indices, options_.standardize,
                                 options_.allow_unseen);
  return std::make_shared<EncodedRows>(std::move(rows), std::move(encoder));
}

}  // namespace fulmen
