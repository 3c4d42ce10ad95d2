#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/data/built_in_data.h>
#include <fulmen/data/text/text_holdout.h>

#include <cmath>
#include <set>

namespace fulmen::detail {
namespace {

// In tokens. Unrelated texts rarely share so many in a row.
constexpr int64_t kPassage = 128;
constexpr int64_t kMostPassages = 256;
// Of a polynomial hash, which can be rolled along a text.
constexpr uint64_t kBase = 0x9E3779B97F4A7C15;

// Calls `take` with the hash of each passage that lies between `begin` and `end`.
void roll(const TokenSource& text, int64_t begin, int64_t end, const auto& take) {
  constexpr int64_t kPiece = 1 << 16;
  uint64_t leaving = 1;
  for (int64_t place = 0; place < kPassage; ++place) leaving *= kBase;
  std::vector<int64_t> tokens;
  for (; begin + kPassage <= end; begin += kPiece) {
    tokens.resize(std::min(kPiece + kPassage - 1, end - begin));
    text.read(begin, tokens);
    uint64_t hash = 0;
    for (int64_t place = 0; place < std::ssize(tokens); ++place) {
      hash = hash * kBase + tokens[place] -
             (place >= kPassage ? tokens[place - kPassage] * leaving : 0);
      if (place + 1 >= kPassage) take(static_cast<int64_t>(hash));
    }
  }
}

// From the first to the last of `train_size` tokens, as far as the text reaches.
std::vector<int64_t> passages_of(const TokenSource& text, int64_t train_size) {
  const int64_t count = std::min(train_size / kPassage, kMostPassages);
  std::vector<int64_t> hashes;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t begin = (train_size - kPassage) * index / std::max<int64_t>(count - 1, 1);
    roll(text, begin, std::min(begin + kPassage, text.size()),
         [&](int64_t hash) { hashes.push_back(hash); });
  }
  return hashes;
}

std::vector<int64_t> hashes_in(const State& state, const std::string& name) {
  if (!state.contains(name)) return {};
  const at::Tensor hashes = state.tensor(name).to(at::kLong).contiguous();
  return {hashes.const_data_ptr<int64_t>(), hashes.const_data_ptr<int64_t>() + hashes.numel()};
}

[[noreturn]] void refuse_text(const std::filesystem::path& path) {
  throw InputError(printable(fmt::format(
      "{}: is not the text that the checkpoint was trained on, and its end, which val_fraction "
      "holds out, has some of that. Put the text back as it was, or add new text at its end. {}",
      path.string(), kOverlapAdvice)));
}

}  // namespace

void TextHoldout::refuse_fraction(double trained_with) const {
  throw OptionError("data.val_fraction",
                    fmt::format("is {}, but the checkpoint was trained with {}, and so on some of "
                                "that text. Set it back, or train afresh. {}",
                                val_fraction_, trained_with, kOverlapAdvice));
}

void TextHoldout::check_released(const Text& text, int64_t train_size) const {
  const ReleasedOptions released(released_);
  const std::optional<double> block_size = released.number("block_size");
  if (!block_size || !released_.contains("released.samples") || !released.had_source(text.path) ||
      train_size >= released_.integer("released.samples") * std::llround(*block_size))
    return;
  const double fraction = released.number("val_fraction").value_or(val_fraction_);
  val_fraction_ > fraction ? refuse_fraction(fraction) : refuse_text(text.path);
}

int64_t TextHoldout::train_size(const Text& text) const {
  const int64_t size = text.tokens->size();
  const int64_t wanted = size - std::llround(static_cast<double>(size) * val_fraction_);
  if (wanted == size || allow_overlap_) return wanted;
  check_released(text, wanted);
  if (state_.empty()) return wanted;

  const int64_t trained = state_.integer("text.train_size");
  const std::vector<int64_t> saved = hashes_in(state_, "text.passages");
  const std::vector<int64_t> present = passages_of(*text.tokens, trained);
  size_t in_place = 0;
  for (size_t index = 0; index < std::min(present.size(), saved.size()); ++index)
    in_place += present[index] == saved[index];
  const bool has_same_size = text.bytes == state_.integer("text.bytes");
  if (present.empty() ? has_same_size : in_place == present.size()) {
    if (wanted >= trained) return wanted;
    const double fraction = state_.number("text.val_fraction");
    if (val_fraction_ > fraction) refuse_fraction(fraction);
    if (size <= trained) refuse_text(text.path);
    return trained;
  }
  // Sorting its lines leaves no passage whole.
  if (has_same_size && 2 * in_place < present.size()) refuse_text(text.path);
  std::set<int64_t> known(saved.begin(), saved.end());
  for (const int64_t hash : hashes_in(state_, "text.earlier_passages")) known.insert(hash);
  roll(*text.tokens, wanted, size, [&](int64_t hash) {
    if (known.contains(hash)) refuse_text(text.path);
  });
  return wanted;
}

void TextHoldout::begin_training(const Text& text, int64_t train_size) {
  const std::vector<int64_t> passages = passages_of(*text.tokens, train_size);
  std::vector<int64_t> earlier = hashes_in(state_, "text.earlier_passages");
  if (const std::vector<int64_t> saved = hashes_in(state_, "text.passages"); saved != passages)
    earlier.insert(earlier.end(), saved.begin(), saved.end());
  state_.set_tensor("text.passages", at::tensor(passages, at::kLong));
  state_.set_tensor("text.earlier_passages", at::tensor(earlier, at::kLong));
  state_.set_integer("text.train_size", train_size);
  state_.set_integer("text.bytes", text.bytes);
  state_.set_number("text.val_fraction", val_fraction_);
  released_ = {};
}

void TextHoldout::load_state_dict(const State& state) {
  state_ = {};
  state_.set_part("text", state.part("text"));
  released_ = state;
}

}  // namespace fulmen::detail
