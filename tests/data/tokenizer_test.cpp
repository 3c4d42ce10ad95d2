// tests/against_transformers.py compares GPT-2's own tokenizer with that of transformers.
#include <fulmen/core/random.h>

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

TEST_F(Tokenizing, RefusesFilesThatWouldGiveOtherTokens) {
  const auto error_with = [&](const std::string& name, const std::string& content) {
    folder.write(name, content);
    return error_of<InputError>([&] { ids_of("a"); });
  };
  EXPECT_THAT(error_with("tokenizer_config.json", R"({"add_prefix_space": true})"),
              HasSubstr("sets add_prefix_space"));
  folder.write("tokenizer_config.json", "{}");
  EXPECT_THAT(error_with("merges.txt", "x y\n"), HasSubstr("lacks 'xy'"));
  EXPECT_THAT(error_with("merges.txt", "a b\nabc\n"),
              HasSubstr("merges.txt: merge 2 is not of two"));
  EXPECT_THAT(error_with("vocab.json", R"({"a": -1})"), HasSubstr("vocab.json: has a token id"));
  EXPECT_THAT(error_with("vocab.json", "{\n\"a\": "),
              AllOf(HasSubstr("vocab.json"), HasSubstr("line 2")));
  EXPECT_THAT(
      error_with("tokenizer.json", R"({"model": {"type": "WordPiece"}, "pre_tokenizer": null})"),
      HasSubstr("has the model WordPiece without the pre_tokenizer BertPreTokenizer"));
  EXPECT_THAT(error_with("tokenizer.json", std::string(100'000, '[')), HasSubstr("levels deep"));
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
