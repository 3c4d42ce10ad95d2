#include <ATen/ops/tensor.h>
#include <fulmen/data/tables/chat_data.h>
#include <fulmen/data/tables/prompt_answer_data.h>
#include <gmock/gmock.h>

#include <set>

#include "support/tokenizers.h"

namespace fulmen::test {
namespace {

class Answers : public testing::Test {
 protected:
  static constexpr int64_t kEnd = 256;

  Answers() {
    write_tokenizer(folder, {});
    folder.write("tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
    folder.write("chat_template.jinja",
                 "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
                 "{{ 'a:' if add_generation_prompt }}");
  }

  ChatDataOptions chats(const std::string& lines) const {
    return {.path = folder.write("rows.jsonl", lines), .tokens = {folder.path()}};
  }
  PromptAnswerDataOptions pairs(const std::string& line, const std::string& wording) const {
    return {.path = folder.write("rows.jsonl", line),
            .prompt = "instruction",
            .answer = "output",
            .prompt_template = wording,
            .tokens = {folder.path()}};
  }
  template <class Data = ChatData>
  static void expect_refusal(const Data::Options& options, const std::string& words) {
    EXPECT_THAT([&] { Data(options).train_dataloader(); },
                testing::ThrowsMessage<InputError>(testing::HasSubstr(words)));
  }
  static std::string chat_with(const std::string& last_turn) {
    return R"({"messages": [{"role": "user", "content": "Hi"}, )" + last_turn + "]}\n";
  }

  TempDir folder;
  std::string alpaca = R"({"instruction": "Add", "input": "1 2", "output": "3"})";
  std::string greeting = chat_with(R"({"role": "assistant", "content": "Ho"})");
};

TEST_F(Answers, ExamplesHaveThePromptAndTheTexts) {
  ChatData data(chats(greeting));
  const auto examples = data.examples(5);
  ASSERT_EQ(examples.size(), 1);
  EXPECT_EQ(examples[0].question, "Hi");
  EXPECT_EQ(examples[0].answer, "Ho");
  EXPECT_EQ(data.render({{"tokens", examples[0].prompt["input_ids"]}}), "u:Hi<|endoftext|>a:");
  EXPECT_THAT(data.answer_end(), testing::ElementsAre(kEnd));
  const at::Tensor answer = at::tensor({int64_t{'O'}, kEnd}).unsqueeze(0);
  EXPECT_EQ(data.render({{"answer", answer}}), "O");
  EXPECT_EQ(data.render({{"answer", answer.narrow(1, 0, 0)}}), "");

  PromptAnswerData filled(pairs(alpaca, "{prompt}: {input}="));
  const auto example = filled.examples(1).at(0);
  EXPECT_EQ(example.question, "Add\n1 2");
  EXPECT_EQ(filled.render({{"tokens", example.prompt["input_ids"]}}), "Add: 1 2=");
}

TEST_F(Answers, ChatsWithOneOpeningStayOnOneSide) {
  std::string lines;
  for (int row = 0; row < 200; ++row)
    lines += nlohmann::json{{"prompt", row % 50}, {"completion", row}}.dump() + "\n";
  ChatDataOptions options = chats(lines);
  options.split.split_seed = 1;
  std::multiset<std::string> held_out;
  for (const auto& example : ChatData(options).examples(200)) held_out.insert(example.question);
  EXPECT_EQ(held_out.size(), 20);
  for (const std::string& question : held_out) EXPECT_EQ(held_out.count(question), 4);
}

TEST_F(Answers, TheTemplateInUseIsSavedAndFixed) {
  ChatDataOptions options = chats(greeting);
  const std::string own = ChatData(options).fixed_options().at(1).value;
  options.chat_template =
      folder.write("other", "{% for m in messages %}{{ m.content }}{% endfor %}");
  const ChatData data(options);
  EXPECT_NE(data.fixed_options().at(1).value, own);
  const TempDir saved;
  data.save_tokenizer(saved.path());
  EXPECT_EQ(ChatData({.tokens = {saved.path()}}).fixed_options().at(1).value,
            data.fixed_options().at(1).value);
}

TEST_F(Answers, UnclearChatsAreRefused) {
  expect_refusal(chats(greeting + chat_with(R"({"role": "agent", "content": "Ho"}, )"
                                            R"({"role": "assistant", "content": "Ho"})")),
                 "row 2: turn 2 has the role 'agent'");
  expect_refusal(chats(chat_with(R"({"role": "assistant", "content": "", "tool_calls": ["f"]})")),
                 "leaves out the tool calls of turn 2");
  expect_refusal(chats(chat_with(R"({"role": "user", "content": [{"type": "image"}]})")),
                 "not text");
  expect_refusal(chats(R"({"messages": [], "prompt": "a", "answer": "b"})"), "data.messages");
  expect_refusal(chats(R"({"prompt": "a", "output": "b", "answer": "c"})"), "data.answer");
  expect_refusal(chats(R"({"text": "a"})"), "finds no chats");
  fs::remove(folder / "chat_template.jinja");
  expect_refusal(chats(greeting), "data.chat_template");
}

TEST_F(Answers, UnclearPromptTemplatesAreRefused) {
  expect_refusal<PromptAnswerData>(pairs(alpaca, "{prompt} {inptu}"), "Did you mean 'input'?");
  expect_refusal<PromptAnswerData>(pairs(alpaca, "{prompt} {output}"), "give the answer away");
  expect_refusal<PromptAnswerData>(pairs(greeting, "{prompt}"), "ChatData");
  PromptAnswerDataOptions options = pairs(alpaca, "{prompt}");
  expect_refusal<PromptAnswerData>(options, "leaves out the column 'input'");
  options.not_filled = {"input"};
  EXPECT_TRUE(PromptAnswerData(options).train_dataloader());
}

TEST_F(Answers, AFileToPredictForNeedsTheColumnsOfTraining) {
  auto options = pairs(R"({"instruction": "a", "topic": "b", "output": "c"})", "{topic}{prompt}");
  options.split.predict = folder.write("new.jsonl", R"({"instruction": "a"})");
  PromptAnswerData trained(options);
  trained.train_dataloader();
  PromptAnswerData restored(options);
  restored.load_state_dict(trained.state_dict());
  EXPECT_THAT([&] { restored.predict_dataloader(); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("needs the column 'topic'")));
}

}  // namespace
}  // namespace fulmen::test
