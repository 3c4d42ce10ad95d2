#pragma once

#include <fulmen/exported/manifest.h>
#include <fulmen/exported/program.h>

namespace fulmen::detail {

/// The programs of an archive, whose weights belong to `owner`. Its errors name the file.
class Network {
 public:
  Network(std::filesystem::path path, torch::nn::Module& owner,
          const std::map<std::string, std::string>& renamed);

  const Manifest& manifest() const { return manifest_; }
  /// The stage must be among the manifest's steps.
  const Program& program(Stage stage) const { return *programs_.at(stage); }
  /// The type that most weights have now.
  at::ScalarType weight_type() const;

  /// The tensors that the stage's program returns for the batch. A caller that needs only
  /// its numbers may be spared large ones, such as the logits.
  Batch run(Stage stage, const Batch& batch, bool needs_only_scalars = false);
  /// Throws InputError if it would refuse the batch. `what` says which batch that is.
  void check(Stage stage, const Batch& batch, std::string_view what) const;

  std::string message(std::string_view text) const;

 private:
  std::vector<c10::IValue> inputs_for(const Program& program, const Batch& batch,
                                      c10::Device device) const;
  bool protects_buffers(const Program& program) const;
  void warn_of_baked_mode(const Program& program);

  std::filesystem::path path_;
  const torch::nn::Module& owner_;
  Manifest manifest_;
  std::map<Stage, std::shared_ptr<Program>> programs_;
  at::Tensor largest_weight_;
  at::ScalarType exported_type_ = at::kFloat;
  int64_t call_count_ = 0;
  bool has_warned_ = false;
};

}  // namespace fulmen::detail
