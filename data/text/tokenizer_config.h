#pragma once

#include <fulmen/core/formats/json_file.h>

namespace fulmen::detail {

/// The class of transformers that follows `tokenizer.json` as it stands.
inline constexpr const char* kPlainTokenizerClass = "PreTrainedTokenizerFast";

/// A folder's `tokenizer_config.json`, whose "tokenizer_class" is set to the class that
/// `AutoTokenizer` would choose. Throws InputError.
Json read_tokenizer_config(const std::filesystem::path& folder);

/// An empty object if the file is not there. Throws InputError.
Json read_optional_object(const std::filesystem::path& file);

/// "Bert" for "BertTokenizer" and "BertTokenizerFast".
std::string short_class_name(std::string name);

}  // namespace fulmen::detail
