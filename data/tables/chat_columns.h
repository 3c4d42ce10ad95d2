#pragma once

#include <fulmen/data/tables/table.h>

#include <array>

namespace fulmen::detail {

struct Chat;

/// Finds the columns in which a table has its chats, and reads a row's.
class ChatColumns {
 public:
  /// What the user has set.
  struct Named {
    std::optional<std::string> messages;
    std::optional<std::string> prompt;
    std::optional<std::string> answer;
  };

  static constexpr std::array kOfChats = {"messages", "conversations", "conversation"};
  /// What an instruction is about.
  static constexpr std::array kOfInputs = {"input", "context"};

  static TableRequest request(const Named& named, bool needs_answers);
  /// Throws OptionError if the table has no chats, or has them in more than one way.
  ChatColumns(const Table& table, const Named& named, bool needs_answers);

  /// Throws InputError, which leaves out the row.
  Chat chat_in(int64_t row) const;

 private:
  using Names = std::span<const char* const>;

  std::optional<size_t> choose(const std::optional<std::string>& named, Names usual,
                               const char* option) const;
  std::string_view cell(int64_t row, const std::string& name) const;
  void add_exchange(Chat& chat, int64_t row) const;
  void add_system_turn(Chat& chat, int64_t row) const;

  const Table& table_;
  bool needs_answers_;
  std::optional<size_t> messages_;
  std::optional<size_t> prompt_;
  std::optional<size_t> answer_;
};

}  // namespace fulmen::detail
