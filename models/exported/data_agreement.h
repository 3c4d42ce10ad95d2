#pragma once

#include <fulmen/models/exported/network.h>

namespace fulmen::detail {

/// Makes a graph and a data module mean the same by each tensor, or else refuses them.
class DataAgreement {
 public:
  /// `classes` are the data's names for the model's outputs, if not those in the archive.
  /// Throws InputError.
  DataAgreement(const Network& network, const DataInfo& info,
                const std::vector<std::string>& classes);

  /// Throws InputError if the data's tokens mean other words than the pretrained model's.
  void check_tokenizer(const DataModule& data) const;
  /// The batch as the stage's graph wants it. Throws InputError if that would ignore a part of it.
  Batch for_graph(Stage stage, Batch batch) const;
  /// A result that has a score for each class, in the data's order of the classes.
  at::Tensor in_order_of_data(const at::Tensor& scores) const;
  bool has_next_tokens() const { return has_next_tokens_; }

 private:
  void refuse_ignored(const Program& program, const Batch& batch) const;

  const Network& network_;
  bool has_next_tokens_;
  /// The inputs that the Python model can take, and the graph was exported without.
  std::vector<std::string> omitted_;
  /// For each of the data's labels, the model's. Undefined if they are the same.
  at::Tensor model_labels_;
};

}  // namespace fulmen::detail
