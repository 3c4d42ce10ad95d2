#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/tables/chat_data.h>
#include <fulmen/data/tables/chat_encoder.h>
#include <fulmen/data/tables/token_rows.h>

#include <algorithm>

namespace fulmen {
namespace {

// Adds the file and the row to an error about a chat.
auto at_row(const detail::Table& table, int64_t row, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", table.place(row), error.what()));
  }
}

detail::TemplateSources templates_in(const std::filesystem::path& path) {
  detail::TemplateSources sources = detail::read_chat_templates(path);
  if (!sources.contains("default")) {
    throw OptionError(
        "data.chat_template",
        fmt::format("is needed, since {} has no {}chat template. Set it to a file of Jinja, or to "
                    "the folder of a model that has one, such as this one's instruct version.",
                    path.string(), sources.empty() ? "" : "default "));
  }
  return sources;
}

// Python's spellings are what a model's page shows.
detail::ChatJson argument_of(const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  const detail::ChatJson value = detail::parsed_chat_json(text);
  return value.is_discarded() ? detail::ChatJson(text) : value;
}

}  // namespace

void ChatDataOptions::describe(Schema& schema) {
  schema.field("path", path, "The JSON Lines, JSON, Parquet or CSV file to train on");
  schema.field("messages", columns.messages, "The column with the chats; by default detected");
  schema.field("prompt", columns.prompt, "Or the column with the user's turn; by default detected");
  schema.field("answer", columns.answer, "The column with the answer to that; by default detected");
  schema
      .field("chat_template", chat_template,
             "A file of Jinja, or a folder with one; by default the tokenizer's")
      .must_exist();
  schema.field("template_arguments", template_arguments,
               "More variables for the template, such as {enable_thinking: false}");
  tokens.describe(schema);
  split.describe(schema);
  format.describe(schema);
  loader.describe(schema);
}

ChatData::ChatData(const Options& options)
    : AnswerTable(checked(options, "data")), options_(checked(options, "data")) {
  if (options_.columns.messages && (options_.columns.prompt || options_.columns.answer))
    throw OptionError("data.messages", "is set beside data.prompt or data.answer. Keep one way.");
  const std::filesystem::path& given = options_.tokens.tokenizer;
  const auto folder = is_directory(given) ? given : absolute(given).parent_path();
  detail::ChatJson variables = detail::read_special_tokens(folder);
  if (const auto end = tokenizer_->roles().end_of_text; end && !variables.contains("eos_token"))
    variables["eos_token"] = tokenizer_->decode(at::tensor(*end));
  for (const auto& [name, text] : options_.template_arguments) variables[name] = argument_of(text);
  encoder_ = std::make_shared<detail::ChatEncoder>(
      *tokenizer_, templates_in(options_.chat_template.value_or(folder)), variables);
}

detail::TableRequest ChatData::request(detail::Split split) const {
  // A file of questions may do without the columns that the options name.
  return detail::ChatColumns::request(options_.columns, split != detail::Split::predict);
}

// As a whole chat, or a text that looks like one would be taken for it.
std::optional<Row> ChatData::row_of_text(const std::string& text) const {
  const detail::ChatJson turn = {{"role", "user"}, {"content", text}};
  if (detail::utf8_length(text) < text.size()) throw InputError("a text is not UTF-8. Convert it.");
  return Row{{options_.columns.messages.value_or("messages"), "[" + turn.dump() + "]"}};
}

// By the user's first turn, as PromptAnswerData knows a row by its prompt.
detail::Samples ChatData::samples_in(const detail::Table& table,
                                     const std::vector<double>& /*targets*/) {
  const detail::ChatColumns columns(table, options_.columns, /*needs_answers=*/true);
  detail::Samples samples{table.path, {}, std::vector<int32_t>(table.size())};
  for (int64_t row = 0; row < table.size(); ++row) {
    const std::string opening = at_row(table, row, [&] { return columns.chat_in(row).opening(); });
    samples.fingerprints.push_back(
        detail::mix(detail::mix(0, detail::fingerprint(detail::trimmed(opening))), 0));
  }
  return samples;
}

std::shared_ptr<const Dataset> ChatData::dataset_of(detail::TableRows rows) {
  const detail::Table& table = *rows.table;
  const bool predicts = rows.split == detail::Split::predict;
  const detail::ChatColumns columns(table, options_.columns, /*needs_answers=*/!predicts);
  // A prompt that is to be continued is never padded.
  const auto samples =
      std::make_shared<detail::TokenRows>(detail::TokenRows::SecondPart::answer, rows,
                                          predicts ? TokenOptions() : options_.tokens, *tokenizer_);
  std::vector<int64_t> unanswered;
  std::vector<int64_t> cut_off;
  const auto add = [&](int64_t row) {
    const detail::Chat chat = columns.chat_in(row);
    if (predicts) {
      const std::vector<int32_t> ids = encoder_->encode_prompt(chat);
      return samples->add(ids, std::ssize(ids));
    }
    if (!chat.has_answer()) return unanswered.push_back(row);
    auto [ids, labels] = encoder_->encode(chat);
    samples->count_tokens(row, std::ssize(ids));
    ids.resize(std::min(std::ssize(ids), options_.tokens.length()));
    labels.resize(ids.size());
    if (std::ranges::none_of(labels, [](int32_t label) { return label >= 0; }))
      return cut_off.push_back(row);
    samples->add_labelled(ids, labels);
  };
  detail::ProgressNote progress("Tokenizing " + table.path.string(), rows.indices.size());
  for (const int64_t row : rows.indices) {
    at_row(table, row, [&] { add(row); });
    progress.advance(1);
  }
  samples->report_long_rows(table);
  leave_out(table, unanswered, rows.indices.size(), "have no answer from the assistant");
  leave_out(table, cut_off, rows.indices.size() - unanswered.size(),
            "have no answer within data.max_length", "Raise that");
  return samples;
}

std::optional<detail::AnswerData::Example> ChatData::texts_of(const detail::Table& table,
                                                              int64_t row) {
  const detail::Chat chat =
      detail::ChatColumns(table, options_.columns, /*needs_answers=*/true).chat_in(row);
  const size_t asked = chat.prompt_size();
  if (!chat.has_answer() || asked == 0) return std::nullopt;
  return Example{.question = chat.text_of(asked - 1),
                 .answer = asked < chat.turns.size() ? chat.text_of(asked) : ""};
}

std::vector<detail::FixedOption> ChatData::fixed_options() const {
  using detail::FixedOption;
  return {
      detail::tokenizer_option(tokenizer_.get()),
      {"chat_template", fmt::format("{:016x}", encoder_->checksum()), FixedOption::Kind::content},
      {"template_arguments", detail::ChatJson(options_.template_arguments).dump(),
       FixedOption::Kind::value_for_evaluation}};
}

void ChatData::serve_encoder_decoder() {
  throw InputError(
      "ChatData is for models that continue a text, but this one has an encoder and a decoder. Use "
      "PromptAnswerData, with a column of prompts and one of answers.");
}

std::vector<int64_t> ChatData::answer_end() const {
  const std::vector<int32_t> ids = encoder_->answer_end();
  return {ids.begin(), ids.end()};
}

void ChatData::save_tokenizer(const std::filesystem::path& folder) const {
  detail::copy_vocabulary(options_.tokens.tokenizer, folder);
  // The arguments become the template's defaults, so that a pipeline asks as the training did.
  std::string defaults;
  for (const auto& [name, text] : options_.template_arguments) {
    const detail::ChatJson value = argument_of(text);
    defaults += fmt::format("{{% if {0} is not defined %}}{{% set {0} = {1} %}}{{% endif %}}\n",
                            name, value.is_null() ? "none" : value.dump());
  }
  detail::TemplateSources sources = encoder_->sources();
  for (auto& [name, source] : sources) source.text.insert(0, defaults);
  if (options_.chat_template || !defaults.empty() || detail::read_chat_templates(folder).empty())
    detail::write_chat_templates(sources, folder);
}

}  // namespace fulmen
