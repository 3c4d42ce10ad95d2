#include <fulmen/core/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/tables/prompt_answer_data.h>
#include <fulmen/data/tables/token_rows.h>

namespace fulmen {
namespace {

constexpr std::string_view kPromptMark = "{prompt}";

}  // namespace

void PromptAnswerDataOptions::describe(Schema& schema) {
  schema.field("path", path, "The JSON Lines, CSV, TSV or Parquet file to train on");
  schema.field("prompt", prompt, "The column with the prompts");
  schema.field("answer", answer, "The column with the answers, which alone are learned");
  schema.field("prompt_template", prompt_template,
               "The text before the answer, in which {prompt} stands for the row's");
  schema.field("answer_end", answer_end,
               "The text after each answer; by default the tokenizer's eos_token");
  tokens.describe(schema);
  split.describe(schema);
  format.describe(schema);
  loader.describe(schema);
}

PromptAnswerData::PromptAnswerData(const Options& options)
    : TableModule([](const Options& valid) {
        return Setup{valid.path, valid.split, valid.format, valid.loader};
      }(checked(options, "data"))),
      options_(checked(options, "data")),
      tokenizer_(std::make_shared<detail::Tokenizer>(options_.tokens.tokenizer)) {
  if (options_.prompt_template.find(kPromptMark) == std::string::npos)
    throw OptionError("data.prompt_template", "has no {prompt}. Put it where the prompt goes.");
  const std::optional<int32_t> end_of_text = tokenizer_->roles().end_of_text;
  if (options_.answer_end) {
    end_ids_ = tokenizer_->encode(*options_.answer_end);
  } else if (end_of_text) {
    end_ids_ = {*end_of_text};
  } else {
    throw OptionError(
        "data.answer_end",
        "is required, since the tokenizer names no eos_token. Set it to the text that "
        "ends an answer, or to ''.");
  }
}

detail::TableRequest PromptAnswerData::request(detail::Split split) const {
  detail::TableRequest wanted{{{options_.prompt, detail::ColumnKind::text, "data.prompt"}}};
  if (split != detail::Split::predict)
    wanted.columns.push_back({options_.answer, detail::ColumnKind::text, "data.answer"});
  return wanted;
}

// The prompt is tokenized without its answer, as it will be in prediction.
std::vector<int32_t> PromptAnswerData::prompt_ids(std::string_view prompt) {
  std::string text = options_.prompt_template;
  for (size_t place = 0; (place = text.find(kPromptMark, place)) != std::string::npos;
       place += prompt.size())
    text.replace(place, kPromptMark.size(), prompt);
  std::vector<int32_t> ids;
  // Some models want a token at the start.
  for (const detail::Pipeline::Part& part : tokenizer_->template_for(/*is_pair=*/false)) {
    if (part.id < 0) break;
    ids.push_back(part.id);
  }
  // An empty prompt still needs a token, from which to predict the answer's first.
  tokenizer_->encode(text.empty() && ids.empty() ? "\n" : text, /*more_follows=*/false, ids);
  return ids;
}

std::shared_ptr<const Dataset> PromptAnswerData::dataset_of(detail::TableRows rows) {
  const detail::Table& table = *rows.table;
  const bool predicts = rows.split == detail::Split::predict;
  // A prompt that is to be continued is never padded.
  const auto samples =
      std::make_shared<detail::TokenRows>(detail::TokenRows::SecondPart::answer, rows,
                                          predicts ? TokenOptions() : options_.tokens, *tokenizer_);
  const size_t prompts = table.find(options_.prompt).value();
  const size_t answers = predicts ? 0 : table.find(options_.answer).value();
  const int64_t most = options_.tokens.length();
  detail::ProgressNote progress("Tokenizing " + table.path.string(), rows.indices.size());
  std::vector<int64_t> unanswered;
  std::vector<int64_t> cut_off;
  for (const int64_t row : rows.indices) {
    progress.advance(1);
    std::vector<int32_t> ids = prompt_ids(table.text(row, prompts));
    const int64_t prompt_length = std::ssize(ids);
    if (predicts) {
      samples->add(ids, prompt_length);
    } else if (detail::trimmed(table.text(row, answers)).empty()) {
      unanswered.push_back(row);
    } else {
      tokenizer_->encode(table.text(row, answers), /*more_follows=*/false, ids);
      ids.insert(ids.end(), end_ids_.begin(), end_ids_.end());
      samples->count_tokens(row, std::ssize(ids));
      prompt_length < most
          ? samples->add(std::span(ids).first(std::min(std::ssize(ids), most)), prompt_length)
          : cut_off.push_back(row);
    }
  }
  samples->report_long_rows(table);
  leave_out(table, unanswered, rows.indices.size(), "have no answer");
  leave_out(table, cut_off, rows.indices.size() - unanswered.size(),
            "have no answer within data.max_length");
  return samples;
}

// The checkpoint may have counted its samples after the rows without an answer were left out.
bool PromptAnswerData::was_trained_on(const std::shared_ptr<const detail::Table>& table,
                                      const std::vector<int64_t>& rows, const State& state) {
  return detail::had_samples(state, rows.size()) ||
         (detail::ReleasedOptions(state).had_source(table->path) &&
          detail::had_samples(state, dataset_of({detail::Split::train, table, rows})->size()));
}

std::vector<detail::FixedOption> PromptAnswerData::fixed_options() const {
  using detail::FixedOption;
  constexpr auto kForEvaluation = FixedOption::Kind::value_for_evaluation;
  return {detail::tokenizer_option(tokenizer_.get()),
          FixedOption::of("prompt_template", options_.prompt_template, kForEvaluation),
          FixedOption::of("answer_end", options_.answer_end, kForEvaluation)};
}

DataLoaderOptions PromptAnswerData::loader_options(detail::Split split) const {
  DataLoaderOptions options = options_.loader;
  // Padding would come between a prompt and what is sampled after it.
  if (split == detail::Split::predict) options.batch_size = 1;
  return options;
}

std::optional<std::string> PromptAnswerData::render(const Batch& prediction) const {
  if (!prediction.contains("tokens")) return std::nullopt;
  return tokenizer_->decode(prediction["tokens"]);
}

}  // namespace fulmen
