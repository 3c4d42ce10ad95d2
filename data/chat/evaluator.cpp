#include <fmt/format.h>
#include <fulmen/data/chat/builtins.h>
#include <fulmen/data/chat/evaluator.h>
#include <fulmen/data/chat/lexer.h>
#include <fulmen/data/chat/operators.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

namespace fulmen::detail::jinja {
namespace {

class Evaluator {
 public:
  explicit Evaluator(Variables variables) : scopes_(1, {std::move(variables), 0}) {}

  Text printed_by(const std::vector<Statement>& body) {
    Text outer = std::exchange(out_, {});
    run(body);
    return std::exchange(out_, std::move(outer));
  }
  int64_t line() const { return line_; }

 private:
  static constexpr size_t kMostSteps = 10'000'000;
  static constexpr int64_t kDeepest = 500;

  enum class Flow : uint8_t { onward, next_item, exit_loop };
  struct Scope {
    Variables variables;
    size_t parent;
  };
  // Counts a step, and a level of recursion while it lives.
  struct Step {
    explicit Step(Evaluator& evaluator) : depth(++evaluator.depth_) {
      if (++evaluator.steps_ > kMostSteps) throw TemplateError("it takes too many steps");
      if (depth > kDeepest) throw TemplateError("it recurses too deeply");
    }
    ~Step() { --depth; }
    int64_t& depth;
  };
  struct InnerScope {
    InnerScope(std::vector<Scope>& all, size_t parent) : scopes(all) {
      all.push_back({{}, parent});
    }
    explicit InnerScope(std::vector<Scope>& all) : InnerScope(all, all.size() - 1) {}
    ~InnerScope() { scopes.pop_back(); }
    std::vector<Scope>& scopes;
  };

  Flow run(const std::vector<Statement>& body) {
    const Step step(*this);
    for (const Statement& statement : body) {
      line_ = statement.line;
      if (const Flow flow = run(statement); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement) {
    using enum Statement::Kind;
    switch (statement.kind) {
      case print:
        out_ += printed(value_of(statement.value));
        break;
      case branch:
        return run(value_of(statement.value).is_true() ? statement.body : statement.otherwise);
      case loop:
        return run_loop(statement);
      case assign:
        assign_to(statement.target, value_of(statement.value));
        break;
      case capture:
        assign_to(statement.target, captured(statement));
        break;
      case macro:
        define(statement.target.name, Macro{&statement, scopes_.size() - 1});
        break;
      case generation: {
        const InnerScope scope(scopes_);
        Text text = printed_by(statement.body);
        text.mark(Text::kGenerated);
        out_ += text;
        break;
      }
      case exit_loop:
        return Flow::exit_loop;
      case next_item:
        return Flow::next_item;
    }
    return Flow::onward;
  }

  Value captured(const Statement& statement) {
    const InnerScope scope(scopes_);
    define(Statement::kCaptured, printed_by(statement.body));
    return value_of(statement.value);
  }

  Flow run_loop(const Statement& loop) {
    std::shared_ptr<const List> list = value_of(loop.value).iterated();
    if (loop.condition) {
      Values kept;
      for (const Value& item : list->items) {
        const InnerScope scope(scopes_);
        assign_to(loop.target, item);
        if (value_of(*loop.condition).is_true()) kept.push_back(item);
      }
      list = Value::list_of(std::move(kept)).iterated();
    }
    for (int64_t index = 0; index < std::ssize(list->items); ++index) {
      const InnerScope scope(scopes_);
      assign_to(loop.target, list->items[index]);
      define("loop", Loop{list, index});
      if (run(loop.body) == Flow::exit_loop) break;
    }
    const InnerScope scope(scopes_);
    return list->items.empty() ? run(loop.otherwise) : Flow::onward;
  }

  void define(const std::string& name, Value value) {
    scopes_.back().variables.emplace_back(name, std::move(value));
  }

  void assign_to(const Expression& target, const Value& value) {
    if (target.kind == Expression::Kind::variable) return define(target.name, value);
    if (target.kind == Expression::Kind::attribute)
      return value_of(target.operands[0]).assign(target.name, value);
    const Values items = value.items();
    if (items.size() != target.operands.size())
      throw TemplateError(
          fmt::format("{} values go to {} names", items.size(), target.operands.size()));
    for (size_t place = 0; place < items.size(); ++place)
      assign_to(target.operands[place], items[place]);
  }

  Value look_up(const std::string& name) const {
    for (size_t place = scopes_.size() - 1;; place = scopes_[place].parent) {
      for (const auto& [known, value] : std::views::reverse(scopes_[place].variables)) {
        if (known == name) return value;
      }
      if (place == 0) return is_function(name) ? Value(Macro()) : Undefined{name};
    }
  }

  Value value_of(const Expression& expression) {
    const Step step(*this);
    Value value = computed(expression);
    // What has just been made cost more, the larger it is.
    if (value.is<Text>()) steps_ += value.text().size() / 256;
    if (value.is<List>() && expression.kind > Expression::Kind::item)
      steps_ += value.as<List>()->items.size();
    return value;
  }

  Value computed(const Expression& expression) {
    using enum Expression::Kind;
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case constant:
        return expression.value;
      case variable:
        return look_up(expression.name);
      case attribute:
        return attribute_of(value_of(operands[0]), expression.value);
      case binary:
        return combined(expression.name, value_of(operands[0]), operands[1]);
      case negation:
        return !value_of(operands[0]).is_true();
      case choice:
        return value_of(operands[value_of(operands[1]).is_true() ? 0 : 2]);
      case function:
        return called(expression.name, arguments_in(operands));
      case method:
      case filter:
      case test:
        return applied(expression);
      default:
        return built(expression.kind, arguments_in(operands).positional);
    }
  }

  Value combined(std::string_view symbol, const Value& left, const Expression& right) {
    if (symbol != "and" && symbol != "or") return apply_operator(symbol, left, value_of(right));
    return left.is_true() == (symbol == "or") ? left : value_of(right);
  }

  static Value built(Expression::Kind kind, Values parts) {
    using enum Expression::Kind;
    if (kind == item) return item_of(parts[0], parts[1]);
    if (kind == slice) return slice_of(parts[0], parts[1], parts[2], parts[3]);
    if (kind == list) return Value::list_of(std::move(parts));
    if (kind == tuple) return Value::list_of(std::move(parts), Value::Sequence::tuple);
    Entries entries;
    for (size_t place = 0; place < parts.size(); place += 2)
      entries.emplace_back(parts[place], parts[place + 1]);
    return Value::dict_of(std::move(entries));
  }

  Arguments arguments_in(std::span<const Expression> operands) {
    Arguments arguments;
    for (const Expression& operand : operands) {
      if (operand.keyword.empty()) {
        arguments.positional.push_back(value_of(operand));
      } else if (operand.keyword == "**") {
        const Value more = value_of(operand);
        std::ranges::copy(more.entries(), std::back_inserter(arguments.named));
      } else {
        arguments.named.emplace_back(operand.keyword, value_of(operand));
      }
    }
    return arguments;
  }

  Value applied(const Expression& call) {
    const Value subject = value_of(call.operands[0]);
    const Arguments arguments = arguments_in(std::span(call.operands).subspan(1));
    if (call.kind == Expression::Kind::test) return passes_test(call.name, subject, arguments);
    if (call.kind == Expression::Kind::filter) return call_filter(call.name, subject, arguments);
    return call_method(call.name, subject, arguments);
  }

  Value called(const std::string& name, const Arguments& arguments) {
    const Value callee = look_up(name);
    const auto* macro = callee.as<Macro>();
    if (macro == nullptr || macro->definition == nullptr) return call_function(name, arguments);
    const std::vector<Expression>& parameters = macro->definition->target.operands;
    if (arguments.positional.size() + arguments.named.size() > parameters.size())
      throw TemplateError(fmt::format("the macro '{}' is given too many arguments", name));
    const InnerScope scope(scopes_, std::min(macro->scope, scopes_.size() - 1));
    for (size_t place = 0; const Expression& parameter : parameters) {
      define(parameter.keyword,
             arguments.get(place++, parameter.keyword.c_str(), value_of(parameter)));
    }
    const int64_t line = line_;
    Text text = printed_by(macro->definition->body);
    line_ = line;
    return text;
  }

  std::vector<Scope> scopes_;
  Text out_;
  int64_t line_ = 1;
  int64_t depth_ = 0;
  size_t steps_ = 0;
};

}  // namespace

Text evaluate(const Program& program, Variables variables) {
  Evaluator evaluator(std::move(variables));
  try {
    return evaluator.printed_by(program.statements);
  } catch (const TemplateError& error) {
    refuse_at(evaluator.line(), error.what());
  }
}

}  // namespace fulmen::detail::jinja
