#pragma once

#include <fulmen/data/chat/parser.h>

namespace fulmen::detail::jinja {

using Variables = std::vector<std::pair<std::string, Value>>;

/// Of two variables with one name, the later counts. Throws TemplateError, which names the line;
/// also for a template that runs too long, recurses too deeply or prints too much.
Text evaluate(const Program& program, Variables variables);

}  // namespace fulmen::detail::jinja
