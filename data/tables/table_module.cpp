#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/table_module.h>
#include <fulmen/data/tables/table_samples.h>

#include <cmath>
#include <numeric>

namespace fulmen {

void TableSplitOptions::describe(Schema& schema) {
  schema.field("val", val, "A file to validate on, in place of a share of path");
  schema.field("test", test, "A file to test on");
  schema.field("predict", predict, "A file to predict for; by default test, or else all of path");
  schema
      .field("val_fraction", val_fraction,
             "The share of the rows, and of each class, to validate on; 0.1 unless val is set")
      .min(0)
      .below(1);
  schema.field("test_fraction", test_fraction, "The same, to test on").min(0).below(1);
  schema.field("split_seed", split_seed, "Chooses those rows; by default seed_everything").min(0);
  schema.field("skip_unlabelled", skip_unlabelled,
               "Leave out rows without a target or an answer, however many they are");
  detail::describe_allow_overlap(schema, allow_overlap);
}

namespace detail {
namespace {

std::vector<double> values_at(const std::vector<double>& values, const std::vector<int64_t>& rows) {
  std::vector<double> chosen(rows.size());
  std::ranges::transform(rows, chosen.begin(), [&](int64_t row) { return values[row]; });
  return chosen;
}

bool are_equal(const State& first, const State& second) {
  return first.texts() == second.texts() &&
         std::ranges::equal(first.tensors(), second.tensors(), [](const auto& a, const auto& b) {
           return a.first == b.first && same_bits(a.second, b.second);
         });
}

HoldoutOptions holdout_options(const TableSplitOptions& split) {
  warn_if_unused(split.val && split.val_fraction > 0, "data.val_fraction", "beside data.val");
  warn_if_unused(split.test && split.test_fraction > 0, "data.test_fraction", "beside data.test");
  const Fractions fractions = {0, split.val ? 0 : split.val_fraction.value_or(0.1),
                               split.test ? 0 : split.test_fraction};
  if (fractions[1] + fractions[2] >= 1)
    throw OptionError("data.test_fraction",
                      "and val_fraction leave nothing to train on. Lower one.");
  return {.fractions = fractions, .seed = split.split_seed, .allow_overlap = split.allow_overlap};
}

}  // namespace

TableModule::TableModule(Setup setup)
    : setup_(std::move(setup)), holdout_(holdout_options(setup_.split)) {
  if (setup_.target) setup_.fixed_options.merge(setup_.target->fixed_options());
  if (setup_.format.decimal && setup_.format.decimal == setup_.format.thousands)
    throw OptionError("data.thousands", "is the same mark as decimal. Change one of them.");
}

std::shared_ptr<const Table> TableModule::read(const std::filesystem::path& path,
                                               const std::string& option, Split split) const {
  require_existing(path, option);
  TableRequest wanted = request(split);
  const bool predicts = split == Split::predict;
  if (setup_.id_column) {
    wanted.columns.insert(wanted.columns.begin(),
                          {*setup_.id_column, predicts ? ColumnKind::text : ColumnKind::skip,
                           predicts || !is_prepared_ ? "data.id_column" : ""});
  }
  if (setup_.target)
    wanted.columns.insert(wanted.columns.begin(), setup_.target->wanted(!predicts));
  return std::make_shared<Table>(read_table(path, setup_.format, std::move(wanted)));
}

std::vector<double> TableModule::targets_in(const Table& table, Split split) const {
  if (!setup_.target) return {};
  return setup_.target->values_in(table, /*is_lenient=*/split == Split::predict);
}

void TableModule::leave_out(const Table& table, const std::vector<int64_t>& rows, size_t all,
                            std::string_view why, std::string_view cure) const {
  if (rows.empty()) return;
  const std::string finding = fmt::format("{}: {} of {} rows, from this one on, {}",
                                          table.place(rows.front()), rows.size(), all, why);
  if (rows.size() == all) throw InputError(fmt::format("{}, so none is left. {}.", finding, cure));
  if (rows.size() > 1 && 10 * rows.size() > all && !setup_.split.skip_unlabelled && !is_restored_) {
    throw InputError(fmt::format("{}. {}, or set data.skip_unlabelled to true to leave them out.",
                                 finding, cure));
  }
  note(fmt::format("note: {}, and are left out.", finding));
}

Samples TableModule::samples_in(const Table& table, const std::vector<double>& targets) {
  std::vector<int64_t> labelled;
  std::vector<int64_t> unlabelled;
  labelled.reserve(table.size());
  for (int64_t row = 0; row < table.size(); ++row)
    (!targets.empty() && std::isnan(targets[row]) ? unlabelled : labelled).push_back(row);
  const std::optional<Target>& target = setup_.target;
  if (target)
    leave_out(table, unlabelled, table.size(),
              "have no value for the target " + quoted_cell(target->name()));
  const std::vector<std::string> inputs = input_columns(table, std::exchange(labelled, {}));
  return samples_of_table(table, inputs, targets, target && target->is_class());
}

void TableModule::read_main_file() {
  if (main_table_) return;
  if (!setup_.path) throw OptionError("data.path", "is required. Set it to the file to train on.");
  const std::shared_ptr<const Table> table = read(*setup_.path, "data.path", Split::train);
  if (setup_.target) setup_.target->find_classes(*table);
  main_targets_ = targets_in(*table, Split::train);
  main_rows_ = holdout_.split(samples_in(*table, main_targets_),
                              [&](const std::vector<int64_t>& rows, const State& state) {
                                return was_trained_on(table, rows, state);
                              });
  main_table_ = table;
}

void TableModule::prepare() {
  if (is_prepared_) return;
  read_main_file();
  learn(*main_table_, main_rows_.front());
  if (std::optional<Target>& target = setup_.target) {
    target->fit(values_at(main_targets_, main_rows_.front()));
    state_.set_part("target", target->state_dict());
  }
  if (const Stateful* own = learned()) state_.set_part("features", own->state_dict());
  for (const auto& [name, value] : setup_.fixed_options) state_.set_text("options." + name, value);
  is_prepared_ = true;
}

TableRows TableModule::rows_of(Split split) {
  const TableSplitOptions& files = setup_.split;
  TableRows rows{split};
  std::vector<double> own_targets;
  if (split == Split::predict) {
    const auto& path = files.predict ? files.predict : files.test ? files.test : setup_.path;
    const char* option = files.predict ? "data.predict" : files.test ? "data.test" : "data.path";
    if (!path) return rows;
    rows.table = predicted_table_ = read(*path, option, split);
    own_targets = targets_in(*rows.table, split);
    rows.indices.resize(rows.table->size());
    std::iota(rows.indices.begin(), rows.indices.end(), 0);
  } else if (const auto& own = split == Split::val ? files.val : files.test;
             own && split != Split::train) {
    const char* option = split == Split::val ? "data.val" : "data.test";
    rows.table = read(*own, option, split);
    own_targets = targets_in(*rows.table, split);
    rows.indices = holdout_.rows_to_score(samples_in(*rows.table, own_targets), option);
  } else {
    read_main_file();
    rows.table = main_table_;
    rows.indices = main_rows_.at(static_cast<size_t>(split));
  }
  const std::vector<double>& targets = rows.table == main_table_ ? main_targets_ : own_targets;
  if (setup_.target)
    rows.targets = setup_.target->batch_of(values_at(targets, rows.indices), split == Split::train);
  return rows;
}

std::optional<DataLoader> TableModule::loader_of(Split split) {
  // Without a target, there is nothing that prediction needs of the training file.
  if (setup_.target || split != Split::predict) prepare();
  std::shared_ptr<const Dataset>& dataset = datasets_.at(static_cast<size_t>(split));
  if (!dataset) {
    TableRows rows = rows_of(split);
    if (rows.indices.empty()) return std::nullopt;
    dataset = dataset_of(std::move(rows));
  }
  if (split == Split::train) holdout_.begin_training();
  return DataLoader(dataset, options_for(split, loader_options(split)));
}

Batch TableModule::missing_targets(size_t rows) const {
  if (!setup_.target) return {};
  return setup_.target->batch_of(std::vector<double>(rows, NAN), /*is_training=*/false);
}

bool TableModule::encode_rows(std::span<const Row> rows, TakeBatch take) {
  if (setup_.target) prepare();
  TableRows all{
      Split::predict,
      std::make_shared<Table>(table_of_rows(rows, setup_.format, request(Split::predict))),
      std::vector<int64_t>(rows.size()), missing_targets(rows.size())};
  std::iota(all.indices.begin(), all.indices.end(), 0);
  load_all(*dataset_of(std::move(all)), loader_options(Split::predict).batch_size, take);
  return true;
}

bool TableModule::encode_texts(std::span<const std::string> texts, TakeBatch take) {
  std::vector<Row> rows;
  for (const std::string& text : texts) {
    std::optional<Row> row = row_of_text(text);
    if (!row) return false;
    rows.push_back(std::move(*row));
  }
  return encode_rows(rows, take);
}

DataInfo TableModule::data_info() {
  if (!setup_.target) return {};
  prepare();
  return setup_.target->info();
}

std::string TableModule::sample_name_column() const {
  return setup_.target ? setup_.id_column.value_or("row") : "";
}

std::string TableModule::name_of_sample(int64_t index) const {
  const std::optional<size_t> column = setup_.id_column && predicted_table_
                                           ? predicted_table_->find(*setup_.id_column)
                                           : std::nullopt;
  return column ? std::string(predicted_table_->text(index, *column)) : std::to_string(index);
}

State TableModule::state_dict() const {
  State state = state_;
  if (is_prepared_) state.merge(holdout_.state_dict());
  return state;
}

void TableModule::load_split(const State& state) {
  if (is_prepared_ && are_equal(state, state_dict())) return;
  holdout_.load_state_dict(state);
  main_table_.reset();
  datasets_ = {};
}

void TableModule::load_for_fine_tuning(const State& state) {
  const bool fits =
      learned() != nullptr && std::ranges::all_of(setup_.fixed_options, [&](const auto& option) {
        const std::string key = "options." + option.first;
        return state.contains(key) && state.text(key) == option.second;
      });
  if (fits) {
    load_state_dict(state);
  } else {
    load_split(state);
  }
  is_restored_ = false;
}

void TableModule::load_state_dict(const State& state) {
  load_split(state);
  // The rest of another class's state is of no use.
  if (!state.contains("split_seed") || (setup_.target && state.part("target").empty())) return;
  for (const auto& [name, value] : setup_.fixed_options) {
    const std::string key = "options." + name;
    if (!state.contains(key) || state.text(key) == value) continue;
    throw OptionError("data." + name,
                      printable(fmt::format("is {}, but the checkpoint was trained with {}. Set it "
                                            "back, or {}.",
                                            value, state.text(key), kOnlyWeightsAdvice)));
  }
  if (setup_.target) setup_.target->load_state_dict(state.part("target"));
  if (Stateful* own = learned()) own->load_state_dict(state.part("features"));
  state_ = {};
  for (const char* part : {"features", "options", "target"})
    state_.set_part(part, state.part(part));
  is_prepared_ = is_restored_ = true;
}

}  // namespace detail
}  // namespace fulmen
