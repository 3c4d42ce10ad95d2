#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/data/text/pipeline.h>

namespace fulmen::detail {

/// Throws InputError, with the name of any stage that fulmen lacks.
Pipeline read_pipeline(const Json& tokenizer, const std::filesystem::path& path);
/// transformers lets `tokenizer_config.json` overrule some of that.
void apply_tokenizer_config(Pipeline& pipeline, const Json& settings);

[[noreturn]] void refuse_tokenizer(const std::filesystem::path& path, std::string_view difference);
/// Whether the key is there with a value other than null, false, 0 or "".
bool is_set(const Json& object, const char* key);

}  // namespace fulmen::detail
