#include <fmt/format.h>
#include <fulmen/data/chat/lexer.h>
#include <fulmen/data/chat/parser.h>

#include <algorithm>
#include <charconv>

namespace fulmen::detail::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

Expression constant(Value value) { return {.value = std::move(value)}; }

class TokenStream {
 public:
  explicit TokenStream(std::string_view source) : tokens_(tokens_of(source)) {}

 protected:
  static constexpr int64_t kDeepest = 200;

  // Counts a level of recursion while it lives.
  struct Nested {
    explicit Nested(TokenStream& stream) : depth(++stream.depth_) {
      if (depth > kDeepest) stream.refuse("it is nested too deeply");
    }
    ~Nested() { --depth; }
    int64_t& depth;
  };

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(place_ + ahead, tokens_.size() - 1)];
  }
  const std::string& take() { return tokens_[std::min(place_++, tokens_.size() - 1)].text; }
  bool sees(Words words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
           std::ranges::count(words, token.text) > 0;
  }
  bool skips(std::string_view word) {
    const bool is_there = sees({word});
    if (is_there) take();
    return is_there;
  }
  void expect(std::string_view word) {
    if (!skips(word)) refuse_token(fmt::format("'{}'", word));
  }
  const std::string& name() {
    if (peek().kind != Token::Kind::name) refuse_token("a name");
    return take();
  }
  [[noreturn]] void refuse(std::string_view problem) const { refuse_at(peek().line, problem); }
  [[noreturn]] void refuse_token(std::string_view wanted) const {
    refuse(fmt::format("fulmen expects {} in place of '{:.40}'", wanted, peek().text));
  }

 private:
  std::vector<Token> tokens_;
  size_t place_ = 0;
  int64_t depth_ = 0;
};

// From the loosest binding to the tightest.
class ExpressionParser : public TokenStream {
 public:
  using TokenStream::TokenStream;

 protected:
  using Kind = Expression::Kind;
  using Level = Expression (ExpressionParser::*)();

  Expression tuple_of(Level item) {
    Expression first = (this->*item)();
    if (!sees({","})) return first;
    Expression tuple = node(Kind::tuple, "", std::move(first));
    while (skips(",") && !sees({")", "%}", "}}"})) adopt(tuple, (this->*item)());
    return tuple;
  }

  Expression with_arguments(Expression call) {
    each_until(")", [&] {
      const bool is_named = peek().kind == Token::Kind::name && sees({"="}, 1);
      const std::string keyword = is_named || sees({"**"}) ? take() : "";
      if (is_named) take();
      adopt(call, expression());
      call.operands.back().keyword = keyword;
    });
    return call;
  }

  void each_until(std::string_view closer, const auto& read) {
    while (!skips(closer)) {
      read();
      if (!sees({closer})) expect(",");
    }
  }

  Expression filtered(Expression subject) {
    while (sees({"|", "is"})) {
      if (take() == "is") {
        subject = tested(std::move(subject));
      } else {
        subject = node(Kind::filter, name(), std::move(subject));
        if (skips("(")) subject = with_arguments(std::move(subject));
      }
    }
    return subject;
  }

 public:
  Expression expression() {
    const Nested nested(*this);
    Expression value = disjunction();
    while (skips("if")) {
      value = node(Kind::choice, "", std::move(value), disjunction());
      adopt(value, skips("else") ? expression() : Expression());
    }
    return value;
  }
  Expression disjunction() { return chain({"or"}, &ExpressionParser::conjunction); }

  Expression target() {
    if (skips("(")) {
      const Nested nested(*this);
      Expression inner = tuple_of(&ExpressionParser::target);
      expect(")");
      return inner;
    }
    Expression variable = node(Kind::variable, name());
    return skips(".") ? node(Kind::attribute, name(), std::move(variable)) : variable;
  }

 private:
  void adopt(Expression& parent, Expression child) const {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kDeepest) refuse("an expression is too long");
    parent.operands.push_back(std::move(child));
  }
  Expression node(Kind kind, std::string label, auto... operands) const {
    Expression result{kind, std::move(label)};
    (adopt(result, std::move(operands)), ...);
    return result;
  }
  Expression chain(Words operators, Level operand) {
    Expression left = (this->*operand)();
    while (sees(operators)) {
      const std::string& symbol = take();
      left = node(Kind::binary, symbol, std::move(left), (this->*operand)());
    }
    return left;
  }

  Expression conjunction() { return chain({"and"}, &ExpressionParser::negation); }
  Expression negation() {
    if (!skips("not")) return comparison();
    const Nested nested(*this);
    return node(Kind::negation, "", negation());
  }
  Expression comparison() {
    Expression left = sum();
    std::optional<Expression> all;
    while (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1))) {
      const bool is_negated = skips("not");
      const std::string& symbol = take();
      Expression right = sum();
      Expression one = node(Kind::binary, symbol, std::move(left), right);
      if (is_negated) one = node(Kind::negation, "", std::move(one));
      all = all ? node(Kind::binary, "and", std::move(*all), std::move(one)) : std::move(one);
      left = std::move(right);
    }
    return std::move(all).value_or(std::move(left));
  }
  Expression sum() { return chain({"+", "-"}, &ExpressionParser::concatenation); }
  Expression concatenation() { return chain({"~"}, &ExpressionParser::product); }
  Expression product() { return chain({"*", "/", "//", "%"}, &ExpressionParser::power); }
  Expression power() { return chain({"**"}, &ExpressionParser::factor); }
  Expression factor() { return filtered(signed_value()); }
  Expression signed_value() {
    if (!sees({"-", "+"})) return with_postfixes(primary());
    const Nested nested(*this);
    const std::string& sign = take();
    return node(Kind::binary, sign, constant(int64_t{0}), signed_value());
  }

  Expression tested(Expression subject) {
    const bool is_negated = skips("not");
    Expression test = node(Kind::test, name(), std::move(subject));
    if (skips("(")) {
      test = with_arguments(std::move(test));
    } else if (peek().kind == Token::Kind::symbol ? sees({"[", "{"})
                                                  : !sees({"else", "or", "and"})) {
      adopt(test, with_postfixes(primary()));
    }
    return is_negated ? node(Kind::negation, "", std::move(test)) : test;
  }

  Expression with_postfixes(Expression subject) {
    while (sees({".", "[", "("})) {
      if (skips("[")) {
        subject = subscripted(std::move(subject));
      } else if (skips("(")) {
        if (subject.kind != Kind::variable && subject.kind != Kind::attribute)
          refuse("fulmen calls only macros, functions and methods, by their names");
        subject.kind = subject.kind == Kind::variable ? Kind::function : Kind::method;
        subject = with_arguments(std::move(subject));
      } else if (take(); peek().kind == Token::Kind::number) {
        subject = node(Kind::item, "", std::move(subject), number());
      } else {
        subject = node(Kind::attribute, name(), std::move(subject));
        subject.value = subject.name;
      }
    }
    return subject;
  }

  Expression subscripted(Expression subject) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(nullptr) : expression(); };
    Expression result = node(Kind::item, "", std::move(subject), bound());
    if (skips(":")) {
      result.kind = Kind::slice;
      adopt(result, bound());
      adopt(result, skips(":") ? bound() : constant(nullptr));
    }
    expect("]");
    return result;
  }

  Expression number() {
    const std::string& digits = take();
    const auto read = [&](auto value) {
      if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
        refuse("a number is too large");
      return constant(value);
    };
    return digits.find_first_of(".eE") == std::string::npos ? read(int64_t{0}) : read(0.0);
  }

  Expression primary() {
    if (peek().kind == Token::Kind::number) return number();
    if (peek().kind == Token::Kind::string) {
      std::string text;
      while (peek().kind == Token::Kind::string) text += take();
      return constant(text);
    }
    if (skips("true") || skips("True")) return constant(true);
    if (skips("false") || skips("False")) return constant(false);
    if (skips("none") || skips("None")) return constant(nullptr);
    return peek().kind == Token::Kind::name ? node(Kind::variable, take()) : bracketed();
  }

  Expression bracketed() {
    Expression result = node(Kind::tuple, "");
    if (skips("(")) {
      if (!sees({")"})) result = tuple_of(&ExpressionParser::expression);
      expect(")");
    } else if (skips("[")) {
      result.kind = Kind::list;
      each_until("]", [&] { adopt(result, expression()); });
    } else if (skips("{")) {
      result.kind = Kind::dict;
      each_until("}", [&] {
        adopt(result, expression());
        expect(":");
        adopt(result, expression());
      });
    } else {
      refuse_token("a value");
    }
    return result;
  }
};

class StatementParser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Program run() {
    program_.statements = statements_until({});
    return std::move(program_);
  }

 private:
  using enum Statement::Kind;

  // Stops before the name of one of these tags.
  std::vector<Statement> statements_until(Words closers) {
    const Nested nested(*this);
    std::vector<Statement> statements;
    while (peek().kind != Token::Kind::end) {
      Statement statement{print, peek().line};
      if (peek().kind == Token::Kind::data) {
        statement.value = constant(take());
      } else if (take() == "{{") {
        statement.value = tuple_of(&ExpressionParser::expression);
        expect("}}");
      } else if (sees(closers)) {
        return statements;
      } else {
        read_tag(statement);
        expect("%}");
      }
      statements.push_back(std::move(statement));
    }
    if (closers.size() > 0) refuse(fmt::format("'{}' is missing", *std::rbegin(closers)));
    return statements;
  }

  std::vector<Statement> block_until(Words closers) {
    skips(":");
    expect("%}");
    return statements_until(closers);
  }
  std::vector<Statement> last_block(std::string_view closer) {
    std::vector<Statement> block = block_until({closer});
    take();
    return block;
  }

  void read_tag(Statement& statement) {
    const std::string& tag = name();
    if (tag == "if") return read_branch(statement);
    if (tag == "for") return read_loop(statement);
    if (tag == "set") return read_assignment(statement);
    if (tag == "macro") return read_macro(statement);
    if (tag == "break" || tag == "continue") {
      statement.kind = tag == "break" ? exit_loop : next_item;
    } else if (tag == "generation") {
      program_.has_generation = true;
      statement.kind = generation;
      statement.body = last_block("endgeneration");
    } else {
      refuse(fmt::format(tag.starts_with("end") || tag.starts_with("el")
                             ? fmt::runtime("the tag '{}' is out of place")
                             : fmt::runtime("fulmen lacks the tag '{}'"),
                         tag));
    }
  }

  void read_branch(Statement& statement) {
    const Nested nested(*this);
    statement.kind = branch;
    statement.value = expression();
    statement.body = block_until({"elif", "else", "endif"});
    const std::string& closer = take();
    if (closer == "elif")
      read_branch(statement.otherwise.emplace_back(Statement{branch, peek().line}));
    if (closer == "else") statement.otherwise = last_block("endif");
  }

  void read_loop(Statement& statement) {
    statement.kind = loop;
    statement.target = tuple_of(&ExpressionParser::target);
    expect("in");
    statement.value = tuple_of(&ExpressionParser::disjunction);
    if (skips("if")) statement.condition = expression();
    statement.body = block_until({"else", "endfor"});
    if (take() == "else") statement.otherwise = last_block("endfor");
  }

  void read_assignment(Statement& statement) {
    statement.target = tuple_of(&ExpressionParser::target);
    statement.kind = skips("=") ? assign : capture;
    if (statement.kind == assign) {
      statement.value = tuple_of(&ExpressionParser::expression);
    } else {
      statement.value = filtered({Kind::variable, Statement::kCaptured});
      statement.body = last_block("endset");
    }
  }

  void read_macro(Statement& statement) {
    statement.kind = macro;
    statement.target = {Kind::function, name()};
    expect("(");
    each_until(")", [&] {
      const std::string& parameter = name();
      statement.target.operands.push_back(skips("=") ? expression()
                                                     : constant(Undefined{parameter}));
      statement.target.operands.back().keyword = parameter;
    });
    statement.body = last_block("endmacro");
  }

  Program program_;
};

}  // namespace

Program parse(std::string_view source) { return StatementParser(source).run(); }

}  // namespace fulmen::detail::jinja
