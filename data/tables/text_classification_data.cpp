#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/tables/text_classification_data.h>
#include <fulmen/data/tables/token_rows.h>

namespace fulmen {
namespace {

using TemplatePart = detail::Pipeline::Part;

// transformers' "longest_first": the longer text loses tokens until both are equally long.
void truncate_pair(std::vector<int32_t>& first, std::vector<int32_t>& second, size_t room,
                   bool from_left) {
  if (first.size() + second.size() <= room) return;
  const auto cut = [&](std::vector<int32_t>& ids, size_t size) {
    if (from_left) ids.erase(ids.begin(), ids.end() - static_cast<int64_t>(size));
    ids.resize(size);
  };
  const bool is_first_longer = first.size() > second.size();
  std::vector<int32_t>& shorter = is_first_longer ? second : first;
  cut(shorter, std::min(shorter.size(), room / 2));
  cut(is_first_longer ? first : second, room - shorter.size());
}

// Moves the padding of each row from its end to its start.
class PaddedOnTheLeft : public Dataset {
 public:
  explicit PaddedOnTheLeft(std::shared_ptr<const Dataset> samples) : samples_(std::move(samples)) {}

  int64_t size() const override { return samples_->size(); }
  std::string source() const override { return samples_->source(); }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    Batch batch = samples_->load(rows, seed);
    const at::Tensor order = batch["attention_mask"].argsort(/*stable=*/true, /*dim=*/1);
    for (const char* name : {"input_ids", "attention_mask", "token_type_ids"})
      batch.set(name, batch[name].gather(1, order));
    return batch;
  }

 private:
  std::shared_ptr<const Dataset> samples_;
};

void add_in_template(detail::TokenRows& samples, const detail::Pipeline::Template& parts,
                     const std::vector<int32_t>& first, const std::vector<int32_t>& second) {
  std::vector<int32_t> ids;
  int64_t second_start = 0;
  for (const auto& [id, type_id] : parts) {
    const std::span<const int32_t> tokens = id == TemplatePart::kFirstText    ? first
                                            : id == TemplatePart::kSecondText ? second
                                                                              : std::span(&id, 1);
    ids.insert(ids.end(), tokens.begin(), tokens.end());
    if (type_id == 0) second_start = std::ssize(ids);
  }
  samples.add(ids, second_start);
}

}  // namespace

void TextClassificationDataOptions::describe(Schema& schema) {
  schema.field("path", path, "The JSON Lines, CSV, TSV or Parquet file to train on");
  schema.field("text", text, "The column with the text");
  schema.field("text_pair", text_pair, "A column with a second text, such as a hypothesis");
  schema.field("target", target, "The column to predict");
  schema.field("id_column", id_column, "A column that names the predictions");
  tokens.describe(schema);
  labels.describe(schema);
  split.describe(schema);
  format.describe(schema);
  loader.describe(schema);
}

TextClassificationData::TextClassificationData(const Options& options)
    : TableModule([](const Options& valid) {
        return Setup{valid.path,
                     valid.split,
                     valid.format,
                     valid.loader,
                     detail::Target(valid.target, valid.labels),
                     valid.id_column};
      }(checked(options, "data"))),
      options_(checked(options, "data")),
      tokenizer_(std::make_shared<detail::Tokenizer>(options_.tokens.tokenizer)) {
  if (options_.text == options_.target || options_.text_pair == options_.target)
    throw OptionError("data.target", "names the column of the text. Name that of the labels.");
  const auto& parts = tokenizer_->template_for(options_.text_pair.has_value());
  if (!std::ranges::is_sorted(parts, {}, &TemplatePart::type_id) ||
      std::ranges::any_of(parts, [](const TemplatePart& part) { return part.type_id > 1; })) {
    throw OptionError("data.tokenizer",
                      "has a post_processor whose type ids are not 0 and then 1. Tokenize in "
                      "Python, and save the ids for TensorData.");
  }
}

std::optional<std::string> TextClassificationData::text_of_token(int64_t id) const {
  return tokenizer_->decode(at::tensor(id));
}

void TextClassificationData::save_tokenizer(const std::filesystem::path& folder) const {
  detail::copy_vocabulary(options_.tokens.tokenizer, folder);
}

detail::TableRequest TextClassificationData::request(detail::Split split) const {
  detail::TableRequest wanted{{{options_.text, detail::ColumnKind::text, "data.text"}}};
  wanted.keeps_empty_rows = split == detail::Split::predict;
  if (options_.text_pair)
    wanted.columns.push_back({*options_.text_pair, detail::ColumnKind::text, "data.text_pair"});
  return wanted;
}

std::vector<std::string> TextClassificationData::input_columns(
    const detail::Table& /*table*/, const std::vector<int64_t>& /*rows*/) {
  if (options_.text_pair) return {options_.text, *options_.text_pair};
  return {options_.text};
}

std::vector<detail::FixedOption> TextClassificationData::fixed_options() const {
  return {detail::tokenizer_option(tokenizer_.get()),
          detail::FixedOption::of("text_pair", options_.text_pair)};
}

std::shared_ptr<const Dataset> TextClassificationData::dataset_of(detail::TableRows rows) {
  const detail::Table& table = *rows.table;
  const detail::Pipeline::Template& parts =
      tokenizer_->template_for(options_.text_pair.has_value());
  const int64_t special =
      std::ranges::count_if(parts, [](const auto& part) { return part.id >= 0; });
  const int64_t room = options_.tokens.length() - special;
  if (room < 1) throw OptionError("data.max_length", "leaves no room for the text. Raise it.");
  const auto samples = std::make_shared<detail::TokenRows>(
      detail::TokenRows::SecondPart::second_text, rows, options_.tokens, *tokenizer_);
  const size_t first_column = table.find(options_.text).value();
  const auto second_column = options_.text_pair ? table.find(*options_.text_pair) : std::nullopt;
  detail::ProgressNote progress("Tokenizing " + table.path.string(), rows.indices.size());
  std::vector<int64_t> empty;
  for (const int64_t row : rows.indices) {
    std::vector<int32_t> first = tokenizer_->encode(table.text(row, first_column));
    std::vector<int32_t> second =
        tokenizer_->encode(second_column ? table.text(row, *second_column) : "");
    if (first.empty()) empty.push_back(row);
    samples->count_tokens(row, std::ssize(first) + std::ssize(second) + special);
    truncate_pair(first, second, room, tokenizer_->pipeline().truncates_left);
    add_in_template(*samples, parts, first, second);
    progress.advance(1);
  }
  if (!empty.empty()) {
    warn(fmt::format("{}: the text is empty in {} row(s), from this one on.",
                     table.place(empty.front()), empty.size()));
  }
  samples->report_long_rows(table);
  if (tokenizer_->pipeline().pads_left) return std::make_shared<PaddedOnTheLeft>(samples);
  return samples;
}

}  // namespace fulmen
