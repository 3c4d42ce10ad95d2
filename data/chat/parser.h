#pragma once

#include <fulmen/data/chat/value.h>

namespace fulmen::detail::jinja {

struct Expression {
  enum class Kind : uint8_t {
    constant,
    variable,
    list,
    tuple,
    /// Keys and values in turn.
    dict,
    /// `value` is its name.
    attribute,
    item,
    /// The subject, start, stop and step.
    slice,
    /// `name` is the operator, or "and" or "or".
    binary,
    negation,
    /// The value, the condition and the other value.
    choice,
    // In these four, the arguments follow the subject. A function has no subject.
    function,
    method,
    filter,
    test,
  };

  Kind kind = Kind::constant;
  std::string name;
  std::vector<Expression> operands;
  Value value;
  /// An argument's name, if it is passed by that. "**" stands for a dict of more.
  std::string keyword;
  int64_t height = 1;
};

struct Statement {
  enum class Kind : uint8_t {
    print,
    branch,
    loop,
    assign,
    /// Assigns `value`, in which the variable `kCaptured` is what the body prints.
    capture,
    macro,
    generation,
    exit_loop,
    next_item,
  };
  static constexpr const char* kCaptured = " body";

  Kind kind;
  int64_t line;
  /// What is assigned to. For a macro, a call whose keywords are the parameters.
  Expression target;
  Expression value;
  /// Chooses a loop's items.
  std::optional<Expression> condition;
  std::vector<Statement> body;
  std::vector<Statement> otherwise;
};

struct Program {
  std::vector<Statement> statements;
  bool has_generation = false;
};

/// Throws TemplateError, which names the line.
Program parse(std::string_view source);

}  // namespace fulmen::detail::jinja
