#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace fulmen::detail {

/// The model of transformers that an archive was exported from. Empty if there was none.
struct PretrainedBase {
  /// Its place in what was exported.
  std::string submodule;
  /// What `from_pretrained` was given.
  std::string name_or_path;
  std::string class_name;
  /// The Python module that has the class.
  std::string library;
  /// The weights that are tied to others, and so are not in its folder.
  std::vector<std::string> tied;
  /// A weight in which it differs from what its class builds from its config, if there is one.
  std::string foreign_weight;
  /// A few words of its tokenizer, by their ids, if that lay beside it.
  std::map<int64_t, std::string> words;

  bool has_task_head() const {
    return class_name.ends_with("Classification") || class_name.ends_with("QuestionAnswering");
  }
};

}  // namespace fulmen::detail
