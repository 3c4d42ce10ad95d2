#include <fulmen/core/console.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/tables/chat_columns.h>
#include <fulmen/data/tables/prompt_answer_data.h>
#include <fulmen/data/tables/token_rows.h>

namespace fulmen {
namespace {

constexpr const char* kFilledKey = "filled_columns";

}  // namespace

void PromptAnswerDataOptions::describe(Schema& schema) {
  schema.field("path", path, "The JSON Lines, CSV, TSV or Parquet file to train on");
  schema.field("prompt", prompt, "The column with the prompts");
  schema.field("answer", answer, "The column with the answers, which alone are learned");
  schema.field("prompt_template", prompt_template,
               "The text before the answer, in which {prompt} or {a column} is filled in");
  schema.field("not_filled", not_filled,
               "Columns that the template leaves out on purpose, or names in braces that are text");
  schema.field("answer_end", answer_end,
               "The text after each answer; by default the tokenizer's eos_token");
  tokens.describe(schema);
  split.describe(schema);
  format.describe(schema);
  loader.describe(schema);
}

PromptAnswerData::PromptAnswerData(const Options& options)
    : AnswerTable(checked(options, "data")),
      options_(checked(options, "data")),
      template_(options_.prompt_template, options_.prompt, options_.answer, options_.not_filled) {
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

void PromptAnswerData::serve_encoder_decoder() {
  serves_encoder_decoder_ = true;
  if (options_.answer_end && !end_ids_.empty()) return;
  end_ids_.clear();
  for (const detail::Pipeline::Part& part : tokenizer_->template_for(/*is_pair=*/false)) {
    end_ids_.push_back(part.id);
    if (part.id < 0) end_ids_.clear();
  }
}

detail::TableRequest PromptAnswerData::request(detail::Split split) const {
  detail::TableRequest wanted{template_.wanted()};
  if (split != detail::Split::predict) {
    wanted.columns.insert(wanted.columns.begin() + 1,
                          {options_.answer, detail::ColumnKind::text, "data.answer"});
  }
  for (const char* name : detail::ChatColumns::kOfChats)
    wanted.advice_by_column[name] = "For a file of chats, use the data class ChatData.";
  wanted.advice_if_nested = "Give it a text; or for chats, use the data class ChatData.";
  return wanted;
}

// The prompt is tokenized without its answer, as it will be in prediction.
std::vector<int32_t> PromptAnswerData::prompt_ids(const std::string& text) {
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

std::vector<int32_t> PromptAnswerData::ids_in_template(std::string_view text,
                                                       std::optional<int64_t> most) {
  const detail::Pipeline::Template& parts = tokenizer_->template_for(/*is_pair=*/false);
  std::vector<int32_t> own = tokenizer_->encode(text);
  const int64_t room = most ? *most - (std::ssize(parts) - 1) : INT64_MAX;
  if (room < 1) throw OptionError("data.max_length", "leaves no room for the text. Raise it.");
  if (tokenizer_->pipeline().truncates_left && std::ssize(own) > room)
    own.erase(own.begin(), own.end() - room);
  own.resize(std::min(std::ssize(own), room));
  std::vector<int32_t> ids;
  for (const detail::Pipeline::Part& part : parts) {
    const std::span<const int32_t> tokens = part.id < 0 ? own : std::span(&part.id, 1);
    ids.insert(ids.end(), tokens.begin(), tokens.end());
  }
  return ids;
}

std::shared_ptr<const Dataset> PromptAnswerData::dataset_for_encoder_decoder(
    const detail::TableRows& rows) {
  const detail::Table& table = *rows.table;
  const bool predicts = rows.split == detail::Split::predict;
  const auto samples =
      std::make_shared<detail::TokenRows>(detail::TokenRows::SecondPart::decoded_answer, rows,
                                          predicts ? TokenOptions() : options_.tokens, *tokenizer_);
  const auto ids_of = [&](std::string_view text, int64_t& longest) {
    std::vector<int32_t> ids = ids_in_template(text, std::nullopt);
    longest = std::max(longest, std::ssize(ids));
    const std::optional<int64_t>& most = options_.tokens.max_length;
    return most && std::ssize(ids) > *most ? ids_in_template(text, most) : ids;
  };
  detail::ProgressNote progress("Tokenizing " + table.path.string(), rows.indices.size());
  std::vector<int64_t> unanswered;
  for (const int64_t row : rows.indices) {
    progress.advance(1);
    int64_t longest = 0;
    if (predicts) {
      samples->add_labelled(ids_of(template_.filled(table, row), longest), {});
    } else if (const std::optional<Example> texts = texts_of(table, row)) {
      samples->add_labelled(ids_of(template_.filled(table, row), longest),
                            ids_of(texts->answer + options_.answer_end.value_or(""), longest));
      samples->count_tokens(row, longest);
    } else {
      unanswered.push_back(row);
    }
  }
  samples->report_long_rows(table);
  leave_out(table, unanswered, rows.indices.size(), "have no answer");
  return samples;
}

std::shared_ptr<const Dataset> PromptAnswerData::dataset_of(detail::TableRows rows) {
  const detail::Table& table = *rows.table;
  template_.bind(table);
  if (serves_encoder_decoder_) return dataset_for_encoder_decoder(rows);
  const bool predicts = rows.split == detail::Split::predict;
  // A prompt that is to be continued is never padded.
  const auto samples =
      std::make_shared<detail::TokenRows>(detail::TokenRows::SecondPart::answer, rows,
                                          predicts ? TokenOptions() : options_.tokens, *tokenizer_);
  const size_t answers = predicts ? 0 : table.find(options_.answer).value();
  const int64_t most = options_.tokens.length();
  detail::ProgressNote progress("Tokenizing " + table.path.string(), rows.indices.size());
  std::vector<int64_t> unanswered;
  std::vector<int64_t> cut_off;
  for (const int64_t row : rows.indices) {
    progress.advance(1);
    std::vector<int32_t> ids = prompt_ids(template_.filled(table, row));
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
            "have no answer within data.max_length", "Raise that");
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
          FixedOption::of("not_filled", options_.not_filled, kForEvaluation),
          FixedOption::of("answer_end", options_.answer_end, kForEvaluation)};
}

// A file to predict for must have the columns that were filled in for training.
State PromptAnswerData::state_dict() const {
  State state = TableModule::state_dict();
  if (!template_.required().empty()) state.set_text(kFilledKey, template_.required());
  return state;
}

void PromptAnswerData::load_state_dict(const State& state) {
  TableModule::load_state_dict(state);
  if (state.contains(kFilledKey)) template_.require(state.text(kFilledKey));
}

std::optional<detail::AnswerData::Example> PromptAnswerData::texts_of(const detail::Table& table,
                                                                      int64_t row) {
  const std::string_view answer = table.text(row, table.find(options_.answer).value());
  if (detail::trimmed(answer).empty()) return std::nullopt;
  return Example{.question = template_.cells(table, row), .answer = std::string(answer)};
}

void PromptAnswerData::save_tokenizer(const std::filesystem::path& folder) const {
  detail::copy_vocabulary(options_.tokens.tokenizer, folder);
}

}  // namespace fulmen
