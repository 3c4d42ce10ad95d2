#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/formats/tensor_encoding.h>
#include <fulmen/tables/table_module.h>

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

}  // namespace

TableModule::TableModule(Setup setup) : setup_(std::move(setup)), seed_(setup_.split.split_seed) {
  TableSplitOptions& split = setup_.split;
  warn_if_unused(split.val && split.val_fraction > 0, "data.val_fraction", "beside data.val");
  warn_if_unused(split.test && split.test_fraction > 0, "data.test_fraction", "beside data.test");
  split.val_fraction = split.val ? 0 : split.val_fraction.value_or(0.1);
  if (split.test) split.test_fraction = 0;
  if (*split.val_fraction + split.test_fraction >= 1)
    throw OptionError("data.test_fraction",
                      "and val_fraction leave nothing to train on. Lower one.");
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

std::array<std::vector<int64_t>, 3> TableModule::split_table(const Table& table,
                                                             const std::vector<double>& targets,
                                                             double val_fraction,
                                                             double test_fraction) {
  std::vector<int32_t> strata(table.size());
  if (const std::optional<Target>& target = setup_.target) {
    std::ranges::transform(targets, strata.begin(), [&](double value) {
      if (std::isnan(value)) return -1;
      return target->is_class() ? static_cast<int32_t>(value) : 0;
    });
    const int64_t missing = std::ranges::count(strata, -1);
    const std::string problem = fmt::format("{} has no value in {} of the {} rows",
                                            quoted_cell(target->name()), missing, table.size());
    if (missing == table.size())
      throw InputError(fmt::format("{}: {}. Fill it in.", table.path.string(), problem));
    if (missing > 0) {
      warn(fmt::format("{}: the target {}, from this one on. They are left out.",
                       table.place(std::ranges::find(strata, -1) - strata.begin()), problem));
    }
  }
  if (!seed_) seed_ = global_seed();
  return split_rows(strata, val_fraction, test_fraction, *seed_);
}

void TableModule::read_main_file() {
  if (main_table_) return;
  if (!setup_.path) throw OptionError("data.path", "is required. Set it to the file to train on.");
  const std::shared_ptr<const Table> table = read(*setup_.path, "data.path", Split::train);
  if (setup_.target) setup_.target->find_classes(*table);
  main_targets_ = targets_in(*table, Split::train);
  main_rows_ = split_table(*table, main_targets_, setup_.split.val_fraction.value(),
                           setup_.split.test_fraction);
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
  state_.set_integer("split_seed", static_cast<int64_t>(seed_.value()));
  for (const auto& [name, value] : setup_.fixed_options) state_.set_text("options." + name, value);
  is_prepared_ = true;
}

std::optional<TableModule::Rows> TableModule::rows_of(Split split) {
  const TableSplitOptions& files = setup_.split;
  Rows rows{split};
  std::vector<double> own_targets;
  if (split == Split::predict) {
    const auto& path = files.predict ? files.predict : files.test ? files.test : setup_.path;
    if (!path) return std::nullopt;
    rows.table = predicted_table_ = read(*path,
                                         files.predict ? "data.predict"
                                         : files.test  ? "data.test"
                                                       : "data.path",
                                         split);
    own_targets = targets_in(*rows.table, split);
    rows.indices.resize(rows.table->size());
    std::iota(rows.indices.begin(), rows.indices.end(), 0);
  } else if (const auto& own = split == Split::val ? files.val : files.test;
             own && split != Split::train) {
    rows.table = read(*own, split == Split::val ? "data.val" : "data.test", split);
    own_targets = targets_in(*rows.table, split);
    rows.indices = std::move(split_table(*rows.table, own_targets, 0, 0).front());
  } else {
    read_main_file();
    rows.table = main_table_;
    rows.indices = main_rows_.at(static_cast<size_t>(split));
  }
  if (rows.indices.empty()) return std::nullopt;
  if (const std::optional<Target>& target = setup_.target) {
    rows.target = target->tensor_of(
        values_at(rows.table == main_table_ ? main_targets_ : own_targets, rows.indices));
    rows.weights = target->weights_of(rows.target, split == Split::train);
  }
  return rows;
}

DataLoaderOptions TableModule::loader_options(Split split, const DataLoaderOptions& given) const {
  return split == Split::train ? given : for_evaluation(given);
}

std::optional<DataLoader> TableModule::loader_of(Split split) {
  // Without a target, there is nothing that prediction needs of the training file.
  if (setup_.target || split != Split::predict) prepare();
  std::shared_ptr<const Dataset>& dataset = datasets_.at(static_cast<size_t>(split));
  if (!dataset) {
    std::optional<Rows> rows = rows_of(split);
    if (!rows) return std::nullopt;
    dataset = dataset_of(std::move(*rows));
  }
  return DataLoader(dataset, loader_options(split, setup_.loader));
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

State TableModule::state_dict() const { return state_; }

void TableModule::load_state_dict(const State& state) {
  // The state of another class of data is of no use.
  if (!state.contains("split_seed") || are_equal(state, state_)) return;
  for (const auto& [name, value] : setup_.fixed_options) {
    const std::string& saved = state.text("options." + name);
    if (saved == value) continue;
    throw OptionError("data." + name,
                      printable(fmt::format("is {}, but the checkpoint was trained with {}. Set it "
                                            "back, or take only the weights with weights_path.",
                                            value, saved)));
  }
  if (setup_.target) setup_.target->load_state_dict(state.part("target"));
  if (Stateful* own = learned()) own->load_state_dict(state.part("features"));
  seed_ = setup_.split.split_seed.value_or(state.integer("split_seed"));
  state_ = state;
  main_table_.reset();
  datasets_ = {};
  is_prepared_ = true;
}

}  // namespace detail
}  // namespace fulmen
