#include <fulmen/data/chat/evaluator.h>
#include <gmock/gmock.h>

namespace fulmen::test {
namespace {

void expect_template_refused(const std::string& source, const std::string& words) {
  EXPECT_THAT([&] { detail::jinja::evaluate(detail::jinja::parse(source), {}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr(words)))
      << source;
}

TEST(ChatTemplates, NameWhatFulmenLacks) {
  expect_template_refused("\n{% include 'a' %}", "line 2: fulmen lacks the tag 'include'");
  expect_template_refused("\n\n{{ 1 | wordwrap }}", "line 3: fulmen lacks the filter 'wordwrap'");
  expect_template_refused("{{ 1 is escaped }}", "lacks the test 'escaped'");
  expect_template_refused("{{ 'a'.zfill(3) }}", "lacks the method 'zfill'");
  expect_template_refused("{{ lipsum() }}", "lacks the function 'lipsum'");
}

TEST(ChatTemplates, SayWhatIsWrong) {
  expect_template_refused("{% if true %}", "'endif' is missing");
  expect_template_refused("{{ 'a }}", "a string is not closed");
  expect_template_refused("{{ turn.role }}", "'turn' is undefined");
  expect_template_refused("{{ raise_exception('Roles must alternate') }}", "Roles must alternate");
}

TEST(ChatTemplates, CannotUseUpTimeMemoryOrTheStack) {
  const std::string loop = "{% set n = namespace(a='a') %}{% for i in range(99999) %}";
  expect_template_refused(loop + "{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps");
  expect_template_refused(loop + "{% set n.a = n.a + n.a %}{% endfor %}", "64 MB");
  expect_template_refused(loop + "{% set n.a = [n.a] %}{% endfor %}", "too deep");
  expect_template_refused(loop + "{% set n.a = n %}{% endfor %}", "is given another");
  expect_template_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply");
  expect_template_refused("{{ " + std::string(100'000, '('), "too deeply");
}

}  // namespace
}  // namespace fulmen::test
