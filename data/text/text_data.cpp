#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/data/text/tokenized_corpus.h>

#include <cmath>

namespace fulmen {
namespace {

// A stretch of the corpus, cut into blocks.
class Blocks : public Dataset {
 public:
  enum class Cut : uint8_t {
    /// Whole blocks only.
    fixed,
    /// Whole blocks, each moved along by a random amount, so that every context can come up.
    shifted,
    /// Every token; the last block is padded.
    complete,
  };

  Blocks(std::shared_ptr<const detail::TokenSource> corpus, std::string source, int64_t begin,
         int64_t end, int64_t block_size, Cut cut)
      : corpus_(std::move(corpus)),
        source_(std::move(source)),
        begin_(begin),
        targets_(end - begin - 1),
        block_size_(block_size),
        cut_(cut) {}

  int64_t size() const override {
    return (targets_ + (cut_ == Cut::complete ? block_size_ - 1 : 0)) / block_size_;
  }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    const at::Tensor x = at::full({std::ssize(rows), block_size_}, 0, at::kLong);
    const at::Tensor y = at::full(x.sizes(), TextData::kIgnoredTarget, at::kLong);
    std::vector<int64_t> tokens;
    int64_t filled = 0;
    for (const int64_t row : rows) {
      const int64_t start = start_of(row, seed);
      tokens.resize(std::min(block_size_, targets_ - start) + 1);
      corpus_->read(begin_ + start, tokens);
      std::copy(tokens.begin(), tokens.end() - 1, x.data_ptr<int64_t>() + filled);
      std::copy(tokens.begin() + 1, tokens.end(), y.data_ptr<int64_t>() + filled);
      filled += block_size_;
    }
    return {{"x", x}, {"y", y}};
  }

  bool mixes_seed_with_row() const override { return true; }
  std::string source() const override { return source_; }

 private:
  int64_t start_of(int64_t row, uint64_t seed) const {
    const int64_t start = row * block_size_;
    if (cut_ != Cut::shifted) return start;
    const int64_t room = std::min(block_size_, targets_ - block_size_ - start + 1);
    return start + static_cast<int64_t>(detail::mix(seed, row) % room);
  }

  std::shared_ptr<const detail::TokenSource> corpus_;
  std::string source_;
  int64_t begin_;
  int64_t targets_;
  int64_t block_size_;
  Cut cut_;
};

class Prompts : public Dataset {
 public:
  explicit Prompts(std::vector<at::Tensor> prompts) : prompts_(std::move(prompts)) {}

  int64_t size() const override { return std::ssize(prompts_); }

  Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
    return {{"x", prompts_[rows.front()]}};
  }

 private:
  std::vector<at::Tensor> prompts_;
};

}  // namespace

void TextDataOptions::describe(Schema& schema) {
  schema.field("path", path, "A text file, or a folder of them; all but predict need it");
  schema.field("exclude", exclude, "Names or patterns to leave out of a folder, such as *.log");
  schema.field("tokenizer", tokenizer,
               "A Hugging Face folder with a tokenizer; without one, tokens are bytes");
  schema.field("block_size", block_size, "Tokens in a sample").min(1);
  schema.field("val_fraction", val_fraction, "The share, at the text's end, kept for validation")
      .min(0)
      .below(1);
  schema.field("prompts", prompts, "The texts that prediction continues");
  detail::describe_allow_overlap(schema, allow_overlap);
  loader.describe(schema);
}

TextData::TextData(const Options& options)
    : options_(checked(options, "data")), holdout_(options_.val_fraction, options_.allow_overlap) {
  if (options_.tokenizer) tokenizer_ = std::make_shared<detail::Tokenizer>(*options_.tokenizer);
}

void TextData::setup(Stage stage) {
  if (stage != Stage::predict) read_text();
}

detail::TextHoldout::Text TextData::read_text() {
  if (!options_.path)
    throw OptionError("data.path", "is required. Set it to a text file, or a folder of them.");
  const std::filesystem::path& path = *options_.path;
  if (corpus_) return {path, corpus_.get(), bytes_};
  detail::require_existing(path, "data.path");
  const auto text = std::make_shared<const detail::TextCorpus>(path, options_.exclude);
  std::shared_ptr<const detail::TokenSource> corpus = text;
  if (tokenizer_) corpus = std::make_shared<detail::TokenizedCorpus>(*text, *tokenizer_);
  const int64_t size = corpus->size();
  if (size == 0) {
    throw OptionError(
        "data.path",
        fmt::format("names '{}', which is empty of text. Name a text file, or a folder of them.",
                    path.string()));
  }
  const int64_t to_train = size - std::llround(static_cast<double>(size) * options_.val_fraction);
  if (to_train <= options_.block_size) {
    throw OptionError(
        "data.path",
        fmt::format("names '{}', whose {} {} of text leave {} to train on, and a block needs "
                    "{}. Use more text, or a smaller block_size.",
                    path.string(), size, tokenizer_ ? "tokens" : "bytes", to_train,
                    options_.block_size + 1));
  }
  detail::warn_if_unused(options_.val_fraction > 0 && to_train == size, "data.val_fraction",
                         "on so little text: it leaves none to validate on");
  corpus_ = std::move(corpus);
  bytes_ = text->size();
  return {path, corpus_.get(), bytes_};
}

std::vector<detail::FixedOption> TextData::fixed_options() const {
  return {detail::tokenizer_option(tokenizer_.get())};
}

at::Tensor TextData::tokens_of(const std::string& prompt) {
  // A model needs one token to start from.
  const std::string text = prompt.empty() ? "\n" : prompt;
  std::vector<int32_t> ids;
  if (tokenizer_) {
    ids = tokenizer_->encode(text);
  } else {
    for (const char byte : text) ids.push_back(static_cast<uint8_t>(byte));
  }
  return at::tensor(ids, at::kInt).to(at::kLong).unsqueeze(0);
}

std::optional<DataLoader> TextData::loader_of(detail::Split split) {
  if (split == detail::Split::predict) {
    std::vector<at::Tensor> prompts;
    prompts.reserve(options_.prompts.size());
    for (const std::string& prompt : options_.prompts) prompts.push_back(tokens_of(prompt));
    return DataLoader(std::make_shared<Prompts>(std::move(prompts)),
                      {.batch_size = 1, .prefetch = 0});
  }
  const detail::TextHoldout::Text text = read_text();
  const int64_t train_size = holdout_.train_size(text);
  const auto blocks = [&](int64_t begin, int64_t end, Blocks::Cut cut) {
    return DataLoader(
        std::make_shared<Blocks>(corpus_, text.path, begin, end, options_.block_size, cut),
        detail::options_for(split, options_.loader));
  };
  if (split == detail::Split::train) {
    holdout_.begin_training(text, train_size);
    return blocks(0, train_size,
                  options_.loader.shuffle ? Blocks::Cut::shifted : Blocks::Cut::fixed);
  }
  if (train_size == corpus_->size()) return std::nullopt;
  // The last training token is the context of the first validation target.
  return blocks(train_size - 1, corpus_->size(), Blocks::Cut::complete);
}

bool TextData::encode_texts(std::span<const std::string> texts, detail::TakeBatch take) {
  for (const std::string& text : texts) take({{"x", tokens_of(text)}});
  return true;
}

std::optional<std::string> TextData::render(const Batch& prediction) const {
  if (!prediction.contains("tokens")) return std::nullopt;
  const at::Tensor& tokens = prediction["tokens"];
  if (tokenizer_) return tokenizer_->decode(tokens);
  // A model with a larger vocabulary may sample a token that is no byte; 0 renders as U+FFFD.
  const at::Tensor bytes = tokens.masked_fill(tokens.gt(255), 0).to(at::kByte).cpu().contiguous();
  return detail::printable({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

std::optional<std::string> TextData::text_of_token(int64_t id) const {
  return tokenizer_ ? std::optional(tokenizer_->decode(at::tensor(id))) : std::nullopt;
}

void TextData::save_tokenizer(const std::filesystem::path& folder) const {
  if (options_.tokenizer) {
    detail::copy_vocabulary(*options_.tokenizer, folder);
  } else {
    detail::write_byte_vocabulary(folder);
  }
}

}  // namespace fulmen
