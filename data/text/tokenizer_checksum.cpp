#include <fmt/format.h>
#include <fulmen/core/random.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/tokenizer_checksum.h>

#include <bit>
#include <map>

namespace fulmen::detail {
namespace {

// Released checkpoints have hashes of GPT-2's and BERT's stages in a form of their own. Whatever a
// tokenizer has beyond those is hashed last, so that without it the hash is the released one.
struct HashedStages {
  bool is_byte_level = false;
  uint64_t digits = 0;
  std::string bert;
  std::string beyond;
};

bool has_every_byte(const Vocabulary& vocabulary) {
  for (int byte = 0; byte < 256; ++byte) {
    std::string spelling;
    append_spelling(std::string(1, static_cast<char>(byte)), spelling);
    if (vocabulary.ids.find(spelling) == nullptr) return false;
  }
  return true;
}

bool take_step(StageSteps& steps, const char* type, Json& taken) {
  if (steps.empty() || steps.front().at("type") != type) return false;
  taken = steps.front();
  steps.erase(steps.begin());
  return true;
}

HashedStages hashed_stages(const TokenizerSpec& spec) {
  HashedStages hashed;
  StageSteps normalizer = spec.normalizer;
  StageSteps cuts = spec.pre_tokenizer;
  Json model = spec.model;
  Json step;
  if (model.at("type") == "WordPiece" && take_step(cuts, "BertPreTokenizer", step)) {
    take_step(normalizer, "BertNormalizer", step);
    hashed.bert = fmt::format("{} {} {} {} {} {} {}", is_set(step, "clean_text"),
                              is_set(step, "handle_chinese_chars"), is_set(step, "lowercase"),
                              is_set(step, "strip_accents"), content_of(model.at("unk_token")),
                              content_of(model.at("continuing_subword_prefix")),
                              model.at("max_input_chars_per_word").dump());
    model.clear();
  } else if (model.at("type") == "BPE" && !cuts.empty() && cuts.back().at("type") == "ByteLevel") {
    hashed.is_byte_level = true;
    if (take_step(cuts, "Digits", step)) hashed.digits = is_set(step, "individual_digits") ? 2 : 1;
    if (is_set(cuts.back(), "use_regex") && !is_set(cuts.back(), "add_prefix_space"))
      cuts.pop_back();
    model.erase("type");
    if (has_every_byte(spec.vocabulary)) model["unk_token"] = model["byte_fallback"] = false;
    if (!is_set(model, "unk_token")) model.erase("fuse_unk");
  }
  for (const Json& each : normalizer) hashed.beyond += "normalizer" + each.dump();
  for (const Json& each : cuts) hashed.beyond += "pre_tokenizer" + each.dump();
  for (const auto& [key, value] : model.items()) {
    if (is_set(model, key.c_str())) hashed.beyond += key + value.dump();
  }
  return hashed;
}

// The flags of the added tokens that have any, by id.
std::string hashed_flags(const TokenizerSpec& spec, bool with_normalized) {
  std::map<int32_t, int> by_id;
  for (const AddedToken& token : spec.vocabulary.added()) {
    const bool is_split = spec.splits_special_tokens && token.is_special;
    for (const bool flag : {token.takes_space_before, token.takes_space_after, token.is_whole_word,
                            is_split, with_normalized && token.is_normalized})
      by_id[token.id] = 2 * by_id[token.id] + (flag ? 1 : 0);
  }
  std::string text;
  for (const auto& [id, flags] : by_id) {
    if (flags != 0) text += fmt::format("{}:{} ", id, flags);
  }
  return text;
}

}  // namespace

uint64_t checksum_of_tokenizer(const TokenizerSpec& spec) {
  const Vocabulary& vocabulary = spec.vocabulary;
  HashedStages stages = hashed_stages(spec);
  stages.beyond += hashed_flags(spec, !stages.beyond.empty());
  const auto bytes_of = [&](const std::string& token) {
    return stages.is_byte_level ? spelled_bytes(token) : token;
  };
  // By id, since a file may list its tokens in any order.
  std::map<int32_t, std::string> by_id;
  for (const auto& [token, id] : vocabulary.ids) by_id[id] = bytes_of(token);
  for (const AddedToken& token : vocabulary.added()) by_id[token.id] = token.text;
  uint64_t hash = stages.digits;
  for (const auto& [id, bytes] : by_id) hash = fingerprint(bytes, mix(hash, id));
  for (const auto& [left, right] : vocabulary.merges)
    hash = fingerprint(bytes_of(right), fingerprint(bytes_of(left), hash));
  // Rounded, since programs differ in the last digit that they write.
  for (const auto& [text, score] : vocabulary.scores)
    hash = mix(hash, std::bit_cast<uint32_t>(static_cast<float>(score)));
  // Released checkpoints of running text passed over a RobertaProcessing.
  const Pipeline pipeline =
      spec.has_roberta_processing && stages.beyond.empty() ? Pipeline() : spec.pipeline;
  for (const auto* parts : {&pipeline.single, &pipeline.pair}) {
    for (const auto& [id, type_id] : *parts) hash = mix(mix(hash, id), type_id);
  }
  for (const std::string* text : {&stages.bert, &stages.beyond}) {
    if (!text->empty()) hash = fingerprint(*text, hash);
  }
  return hash;
}

}  // namespace fulmen::detail
