// tests/python/test_tokens.py compares the ids of every kind with those of transformers.
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <fulmen/core/random.h>
#include <fulmen/data/text/tokenizer.h>

#include "support/errors.h"
#include "support/tokenizers.h"

namespace fulmen::test {
namespace {

class Tokenizing : public testing::Test {
 protected:
  static std::vector<int64_t> ids_in(const at::Tensor& tokens) {
    return {tokens.const_data_ptr<int64_t>(), tokens.const_data_ptr<int64_t>() + tokens.numel()};
  }
  TextData data_on(const std::string& text) const {
    return TextData({.path = folder.write("text.txt", text),
                     .tokenizer = tokenizer,
                     .block_size = 1,
                     .val_fraction = 0,
                     .prompts = {text},
                     .loader = {.batch_size = 1 << 22}});
  }
  std::vector<int64_t> ids_of(const std::string& text) const {
    return ids_in(data_on(text).predict_dataloader()->next().value()["x"]);
  }
  std::string error_with(const std::string& name, const std::string& content) const {
    folder.write(name, content);
    return error_of<InputError>([&] { ids_of("a"); });
  }
  /// As a Windows editor saves it.
  static fs::path write_bert(const TempDir& to) {
    to.write(
        "vocab.txt",
        "\uFEFF[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\nit\r\n##s\r\n'\r\ns\r\nno\r\n.\r\n");
    return to.path();
  }

  static constexpr int64_t kEnd = 263;
  TempDir folder;
  fs::path tokenizer =
      write_tokenizer(folder, {"b c", "a b", "a a", "\u0120 a", "' s", "a 1", "\u0120 \u0120"});
};

TEST_F(Tokenizing, MergesByRankAndThenFromTheLeft) {
  EXPECT_THAT(ids_of("abc"), ElementsAre('a', 256));
  EXPECT_THAT(ids_of("abb"), ElementsAre(257, 'b'));
  EXPECT_THAT(ids_of("aaaaa"), ElementsAre(258, 258, 'a'));
}

TEST_F(Tokenizing, KeepsWordsNumbersAndAddedTokensApart) {
  EXPECT_THAT(ids_of("a1"), ElementsAre('a', '1'));
  EXPECT_THAT(ids_of("a's   a  "), ElementsAre('a', 260, 262, 259, 262));
  EXPECT_THAT(ids_of("a  <|endoftext|>a<|"), ElementsAre('a', 262, kEnd, 'a', '<', '|'));
  EXPECT_THAT(ids_of("aa\xFF"
                     "aa\xC3"),
              ElementsAre(258, 255, 258, 0xC3));
}

TEST_F(Tokenizing, GivesALongTextTheTokensThatItHasInOnePiece) {
  const std::vector<std::string> parts = {
      "a", "b", "c", " ", "  ", "\n", "'s", "'l", "1", "é", "語", "<|endoftext|>", "<|"};
  std::string text;
  while (text.size() < 2'000'000) text += parts[detail::mix(3, text.size()) % parts.size()];
  text += std::string(600'001, 'a') + "!";
  const Batch all = data_on(text).train_dataloader()->next().value();
  const at::Tensor read = at::cat({all["x"].flatten(), all["y"][-1]});
  EXPECT_TRUE(ids_in(read) == ids_of(text));
  EXPECT_TRUE(data_on(text).render({{"tokens", read}}) == text);
}

TEST_F(Tokenizing, HoldsLittleOfARunningTextBack) {
  std::string text;
  while (text.size() < 10'000) text += "abc a1, ";
  for (const char* settings : {"{}", R"({"add_prefix_space": true})"}) {
    folder.write("tokenizer_config.json", settings);
    std::vector<int32_t> ids;
    EXPECT_GT(detail::Tokenizer(tokenizer).encode(text, /*more_follows=*/true, ids), 9'500U);
  }
}

TEST_F(Tokenizing, RefusesDamagedFiles) {
  EXPECT_THAT(error_with("merges.txt", ""), HasSubstr("merges.txt: has 0 merges"));
  EXPECT_THAT(error_with("merges.txt", "x y\n"), HasSubstr("lacks 'xy'"));
  EXPECT_THAT(error_with("merges.txt", "a b\nabc\n"),
              HasSubstr("merges.txt: merge 2 is not of two"));
  EXPECT_THAT(error_with("vocab.json", R"({"a": -1})"), HasSubstr("vocab.json: has a token id"));
  EXPECT_THAT(error_with("vocab.json", "{\n\"a\": "),
              AllOf(HasSubstr("vocab.json"), HasSubstr("line 2")));
  EXPECT_THAT(error_with("tokenizer.json", R"({"model": {"type": "WordPiece"}})"),
              AllOf(HasSubstr("tokenizer.json"), HasSubstr("'vocab' not found")));
  EXPECT_THAT(error_with("tokenizer.json", std::string(100'000, '[')), HasSubstr("levels deep"));
}

TEST_F(Tokenizing, RefusesMergesThatAreCutShort) {
  std::vector<std::string> merges;
  for (char first = 'a'; first <= 'z'; ++first) {
    for (char second = 'a'; second <= 'z'; ++second) merges.push_back({first, ' ', second});
  }
  write_tokenizer(folder, merges);
  EXPECT_THAT(error_with("merges.txt", "a a\na b\n"), HasSubstr("lacks those of 674 tokens"));
}

TEST_F(Tokenizing, RefusesByNameTheSettingsThatItDoesNotFollow) {
  EXPECT_THAT(error_with("config.json", R"({"model_type": "albert"})"), HasSubstr("albert"));
  fs::remove(folder / "config.json");
  const auto error_of_settings = [&](const std::string& settings) {
    return error_with("tokenizer_config.json", settings);
  };
  EXPECT_THAT(error_of_settings(R"({"tokenizer_class": "CLIPTokenizer"})"),
              HasSubstr("CLIPTokenizer, which fulmen lacks"));
  EXPECT_THAT(error_of_settings(R"({"fix_mistral_regex": true})"), HasSubstr("fix_mistral_regex"));
  EXPECT_THAT(error_of_settings(R"({"padding_side": "both"})"), HasSubstr("padding_side"));
  EXPECT_THAT(error_of_settings(R"({"add_prefix_space": "no"})"), HasSubstr("add_prefix_space"));
  folder.write("spiece.model", "");
  EXPECT_THAT(error_of_settings(R"({"tokenizer_class": "T5Tokenizer"})"),
              HasSubstr("save_pretrained"));
}

TEST_F(Tokenizing, RefusesByNameTheStagesThatItLacks) {
  const std::map<std::string, std::string> stages = {
      {"normalizer Nmt", R"({"normalizer": {"type": "Nmt"}})"},
      {"pre_tokenizer UnicodeScripts", R"({"pre_tokenizer": {"type": "UnicodeScripts"}})"},
      {"decoder CTC", R"({"decoder": {"type": "CTC"}})"},
      {"dropout", R"({"model": {"dropout": 0.1}})"},
      {"whose &&", R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a&&b]"}}})"},
      {"precompiled_charsmap",
       R"({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "////AAAA"}})"}};
  for (const auto& [name, stage] : stages) {
    auto file = nlohmann::json::parse(R"({"model": {"vocab": {"a": 0}, "merges": []}})");
    file.merge_patch(nlohmann::json::parse(stage));
    EXPECT_THAT(error_with("tokenizer.json", file.dump()), HasSubstr(name));
  }
}

TEST_F(Tokenizing, KeepsTheChecksumsThatReleasedCheckpointsHave) {
  EXPECT_EQ(detail::Tokenizer(tokenizer).checksum(), 0x9e870ba0cf623beaU);
  folder.write("tokenizer_config.json", R"({"add_prefix_space": true})");
  EXPECT_NE(detail::Tokenizer(tokenizer).checksum(), 0x9e870ba0cf623beaU);
  const TempDir other;
  EXPECT_EQ(detail::Tokenizer(write_bert(other)).checksum(), 0x4a6d75ceb2662d69U);
}

TEST_F(Tokenizing, DecodesWordPiecesAsTransformersDoes) {
  const TempDir other;
  const detail::Tokenizer bert(write_bert(other));
  const at::Tensor ids = at::tensor({2, 5, 6, 7, 8, 9, 99, 10, 3});
  EXPECT_EQ(bert.decode(ids, /*skips_special=*/false), "[CLS] its ' s no. [SEP]");
  other.write("tokenizer_config.json", R"({"clean_up_tokenization_spaces": true})");
  EXPECT_EQ(detail::Tokenizer(other.path()).decode(ids, /*skips_special=*/true), "its's no.");
}

TEST_F(Tokenizing, DecodesBytesAsTransformersDoes) {
  const detail::Tokenizer gpt(tokenizer);
  const at::Tensor ids = at::tensor({0xC3, 0xA9, 0x1B, 0xE2, 0x82, 259, 263});
  EXPECT_EQ(gpt.decode(ids, /*skips_special=*/true), "é\x1B\uFFFD a");
  EXPECT_EQ(gpt.decode(ids), "é\uFFFD\uFFFD a<|endoftext|>");

  const TempDir other;
  other.write("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizer"})");
  other.write("tokenizer.json", R"({"model": {"type": "BPE", "merges": [], "vocab": {
      "<unk>": 0, "<s>": 1, "</s>": 2, "▁a": 3, "<0xC3>": 4, "<0xA9>": 5}}, "added_tokens": []})");
  const detail::Tokenizer llama(other.path());
  EXPECT_EQ(llama.decode(at::tensor({1, 3, 4, 5, 3, 4}), /*skips_special=*/true), "aé a\uFFFD");
}

TEST_F(Tokenizing, CopiesItsClassAndLeavesNoFileOfAnotherTokenizer) {
  folder.write("config.json", R"({"model_type": "roberta"})");
  folder.write("tokenizer_config.json", "{}");
  folder.write("chat_template.jinja", "{{ messages }}");
  const TempDir copy;
  copy.write("tokenizer.json", "{}");
  detail::copy_vocabulary(tokenizer, copy.path());
  EXPECT_EQ(detail::Tokenizer(copy.path()).checksum(), detail::Tokenizer(tokenizer).checksum());
  EXPECT_EQ(read_text(copy / "chat_template.jinja"), "{{ messages }}");
  EXPECT_FALSE(fs::exists(copy / "config.json"));
}

TEST_F(Tokenizing, GivesOneIdToATokenThatOnlyItsRoleMakesSpecial) {
  folder.write("tokenizer_config.json", R"({"bos_token": "<s>", "pad_token": {"content": "a1"}})");
  EXPECT_THAT(ids_of("<s>a1"), ElementsAre(kEnd + 1, 261));
  folder.write("special_tokens_map.json",
               R"({"eos_token": "</s>", "additional_special_tokens": ["<x>"]})");
  EXPECT_THAT(ids_of("<x></s><s>"), ElementsAre(kEnd + 3, kEnd + 2, kEnd + 1));
}

}  // namespace
}  // namespace fulmen::test
