#pragma once

#include <fulmen/data/text/tokenizer_spec.h>

// They set a spec's templates, and throw TokenizerProblem.
namespace fulmen::detail {

/// From the "post_processor" of a `tokenizer.json`.
void read_post_processor(TokenizerSpec& spec, const Json& stage);

/// From words such as "cls A sep | B sep", in which "cls" is the settings' "cls_token", and the
/// parts after "|" have the type 1. One text has the parts up to the first after "A".
void set_templates(TokenizerSpec& spec, std::string_view pair, const Json& settings);

/// As "add_bos_token" and "add_eos_token" say.
void set_start_and_end(TokenizerSpec& spec, const Json& settings);

}  // namespace fulmen::detail
