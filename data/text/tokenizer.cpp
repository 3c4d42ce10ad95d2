#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/text/byte_pairs.h>
#include <fulmen/data/text/tokenizer.h>
#include <fulmen/data/text/word_pieces.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

uint64_t checksum_of_vocabulary(const Vocabulary& vocabulary) {
  // By id, since a file may list its tokens in any order, and a special one twice.
  std::map<int32_t, std::string_view> by_id;
  for (const auto* tokens : {&vocabulary.tokens, &vocabulary.added}) {
    for (const Vocabulary::Token& token : *tokens) by_id[token.id] = token.bytes;
  }
  const Pipeline& stages = vocabulary.pipeline;
  uint64_t hash = static_cast<uint64_t>(stages.digits);
  for (const auto& [id, bytes] : by_id) hash = fingerprint(bytes, mix(hash, id));
  for (const auto& [left, right] : vocabulary.merges)
    hash = fingerprint(right, fingerprint(left, hash));
  for (const auto* parts : {&stages.single, &stages.pair}) {
    for (const auto& [id, type_id] : *parts) hash = mix(mix(hash, id), type_id);
  }
  if (const auto& pieces = stages.word_piece) {
    hash = fingerprint(
        fmt::format("{} {} {} {} {} {} {}", pieces->cleans_text, pieces->splits_chinese,
                    pieces->lowercases, pieces->strips_accents.value_or(pieces->lowercases),
                    pieces->unknown, pieces->prefix, pieces->most_letters),
        hash);
  }
  return hash;
}

}  // namespace

FixedOption tokenizer_option(const Tokenizer* tokenizer) {
  return {"tokenizer",
          tokenizer != nullptr ? fmt::format("{:016x}", tokenizer->checksum()) : "bytes",
          FixedOption::Kind::content};
}

void AddedTokens::add(const Vocabulary::Token& token) {
  if (token.bytes.empty()) return;
  std::vector<Vocabulary::Token>& alike = tokens_[static_cast<uint8_t>(token.bytes.front())];
  const auto size_of = [](const Vocabulary::Token& other) { return other.bytes.size(); };
  alike.insert(std::ranges::upper_bound(alike, token.bytes.size(), std::greater(), size_of), token);
  longest_ = std::max(longest_, token.bytes.size());
}

std::pair<size_t, const Vocabulary::Token*> AddedTokens::find_in(std::string_view text) const {
  for (size_t place = 0; place < text.size() && longest_ > 0; ++place) {
    for (const Vocabulary::Token& token : tokens_[static_cast<uint8_t>(text[place])]) {
      if (text.substr(place).starts_with(token.bytes)) return {place, &token};
    }
  }
  return {text.size(), nullptr};
}

Tokenizer::Tokenizer(const std::filesystem::path& path) {
  const Vocabulary vocabulary = read_vocabulary(path);
  pipeline_ = vocabulary.pipeline;
  roles_ = vocabulary.roles;
  checksum_ = checksum_of_vocabulary(vocabulary);
  if (pipeline_.word_piece) {
    model_ = std::make_unique<WordPieces>(vocabulary);
  } else {
    model_ = std::make_unique<BytePairs>(vocabulary);
  }
  for (const Vocabulary::Token& token : vocabulary.tokens) bytes_of_id_[token.id] = token.bytes;
  for (const Vocabulary::Token& token : vocabulary.added) {
    bytes_of_id_[token.id] = token.bytes;
    if (token.is_special) special_.insert(token.id);
    if (!pipeline_.word_piece || !token.is_normalized) added_.add(token);
  }
}

size_t Tokenizer::encode(std::string_view text, bool more_follows, std::vector<int32_t>& ids) {
  // Where a word ends depends on the next two characters, and on whether an added token starts
  // there.
  const size_t decided =
      text.size() - std::min(text.size(), more_follows ? added_.longest() + 8 : 0);
  size_t done = 0;
  while (done < decided) {
    const auto [length, added] = added_.find_in(text.substr(done));
    const size_t end = done + length;
    done += model_->encode(text.substr(done, length), decided - done, ids);
    if (added == nullptr || end > decided) break;
    ids.push_back(added->id);
    done += added->bytes.size();
  }
  return done;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) {
  std::vector<int32_t> ids;
  encode(text, /*more_follows=*/false, ids);
  return ids;
}

std::string Tokenizer::decode(const at::Tensor& tokens) const {
  const at::Tensor ids = tokens.to(at::kCPU, at::kLong).contiguous();
  std::string text;
  for (const int64_t id : std::span(ids.const_data_ptr<int64_t>(), ids.numel())) {
    const auto found = bytes_of_id_.find(id);
    model_->append(found != bytes_of_id_.end() ? found->second : "\xEF\xBF\xBD", text);
  }
  return printable(text);
}

std::string Tokenizer::decode(const at::Tensor& tokens, bool skips_special) const {
  const at::Tensor ids = tokens.to(at::kCPU, at::kLong).contiguous();
  std::string text;
  for (const int64_t id : std::span(ids.const_data_ptr<int64_t>(), ids.numel())) {
    if (bytes_of_id_.contains(id) && !(skips_special && special_.contains(id)))
      model_->append(bytes_of_id_.at(id), text);
  }
  return text;
}

const Pipeline::Template& Tokenizer::template_for(bool is_pair) const {
  if (!pipeline_.post_processor_problem.empty()) throw InputError(pipeline_.post_processor_problem);
  return is_pair ? pipeline_.pair : pipeline_.single;
}

}  // namespace fulmen::detail
