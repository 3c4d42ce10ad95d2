#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>
#include <fulmen/data/text/tokenizer.h>
#include <fulmen/data/text/tokenizer_checksum.h>
#include <fulmen/data/text/tokenizer_reader.h>

#include <span>

namespace fulmen::detail {
namespace {

// The last few places before `limit` where a word ends, from the back. Those before a space come
// first, since only there can a tokenizer that prepends a space start again.
std::vector<size_t> ends_of_words(std::string_view text, size_t limit) {
  constexpr size_t kMostOfAKind = 6;
  std::vector<size_t> spaced;
  std::vector<size_t> others;
  std::string_view before = text.substr(0, limit);
  bool is_guarded = false;
  for (int32_t after = 'a'; !before.empty() && spaced.size() < kMostOfAKind;) {
    const size_t place = before.size();
    const int32_t code = take_last_character(before);
    if (is_word_character(code) && !is_word_character(after)) {
      std::vector<size_t>& ends = after == ' ' ? spaced : others;
      // The last word is passed over, so that one more stands between a cut and later text.
      if (std::exchange(is_guarded, true) && ends.size() < kMostOfAKind) ends.push_back(place);
    }
    after = code;
  }
  spaced.insert(spaced.end(), others.begin(), others.end());
  return spaced;
}

// Without its last character, which may be cut off.
std::string_view whole_characters(std::string_view text) {
  while (!text.empty() && !starts_character(text.back())) text.remove_suffix(1);
  return text.substr(0, std::max<size_t>(text.size(), 1) - 1);
}

}  // namespace

struct Tokenizer::Stages {
  explicit Stages(const std::filesystem::path& source)
      : path(source), spec(read_tokenizer(source)), checksum(checksum_of_tokenizer(spec)) {
    with_tokenizer_path(path, [&] {
      encoder = with_added_tokens(spec, with_pre_tokenizer(spec.pre_tokenizer, make_model(spec)));
      decoder = make_decoder(spec);
    });
    for (const auto& [text, id] : spec.vocabulary.ids) tokens[id] = text;
    for (int64_t id = 0; const ScoredToken& token : spec.vocabulary.scores)
      tokens[id++] = token.text;
    for (const AddedToken& token : spec.vocabulary.added()) {
      tokens[token.id] = token.text;
      longest_added = std::max(longest_added, token.text.size());
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const {
    if (!text.empty()) with_tokenizer_path(path, [&] { encoder({text, /*is_first=*/true}, ids); });
  }

  std::string decode(const at::Tensor& tensor, bool skips_special, bool marks_unknown) const {
    const at::Tensor ids = tensor.to(at::kCPU, at::kLong).contiguous();
    std::vector<std::string> texts;
    for (const int64_t id : std::span(ids.const_data_ptr<int64_t>(), ids.numel())) {
      const auto found = tokens.find(id);
      if (found == tokens.end()) {
        if (marks_unknown) texts.emplace_back(kReplacementCharacter);
        continue;
      }
      const AddedToken* added = skips_special ? spec.vocabulary.find_added(found->second) : nullptr;
      if (added == nullptr || !added->is_special) texts.emplace_back(found->second);
    }
    return decoder(std::move(texts));
  }

  std::filesystem::path path;
  TokenizerSpec spec;
  uint64_t checksum;
  PieceEncoder encoder;
  TokenDecoder decoder;
  std::unordered_map<int64_t, std::string_view> tokens;
  size_t longest_added = 0;
};

FixedOption tokenizer_option(const Tokenizer* tokenizer) {
  return {"tokenizer",
          tokenizer != nullptr ? fmt::format("{:016x}", tokenizer->checksum()) : "bytes",
          FixedOption::Kind::content};
}

Tokenizer::Tokenizer(const std::filesystem::path& path) : stages_(std::make_shared<Stages>(path)) {}

// No rule says where any set of stages may be cut. So a cut is tried: it holds if the rest, as a
// text of its own, has the tokens that end the whole.
size_t Tokenizer::encode(std::string_view text, bool more_follows, std::vector<int32_t>& ids) {
  if (!more_follows) {
    stages_->encode(text, ids);
    return text.size();
  }
  text = whole_characters(text);
  const size_t undecided = std::min(text.size(), stages_->longest_added + 256);
  const std::vector<size_t> cuts =
      ends_of_words(text, whole_characters(text.substr(0, text.size() - undecided)).size());
  if (cuts.empty()) return 0;
  const std::vector<int32_t> all = encode(text);
  for (const size_t cut : cuts) {
    // Some stages put a space before every text, so the rest must start after its own.
    for (const size_t start : {cut, cut + (text[cut] == ' ' ? 1 : 0)}) {
      const std::vector<int32_t> rest = encode(text.substr(start));
      if (rest.size() > all.size() || !std::equal(rest.rbegin(), rest.rend(), all.rbegin()))
        continue;
      ids.insert(ids.end(), all.begin(), all.end() - std::ssize(rest));
      return start;
    }
  }
  return 0;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) {
  std::vector<int32_t> ids;
  stages_->encode(text, ids);
  return ids;
}

std::string Tokenizer::decode(const at::Tensor& tokens) const {
  return printable(stages_->decode(tokens, /*skips_special=*/false, /*marks_unknown=*/true));
}

std::string Tokenizer::decode(const at::Tensor& tokens, bool skips_special) const {
  return stages_->decode(tokens, skips_special, /*marks_unknown=*/false);
}

const Pipeline::Template& Tokenizer::template_for(bool is_pair) const {
  return is_pair ? pipeline().pair : pipeline().single;
}

const Pipeline& Tokenizer::pipeline() const { return stages_->spec.pipeline; }

const Vocabulary::Roles& Tokenizer::roles() const { return stages_->spec.roles; }

uint64_t Tokenizer::checksum() const { return stages_->checksum; }

}  // namespace fulmen::detail
