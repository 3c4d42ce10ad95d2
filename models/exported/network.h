#pragma once

#include <fulmen/models/exported/manifest.h>
#include <fulmen/models/exported/program.h>

namespace fulmen::detail {

/// The programs of an archive, whose weights belong to `owner`. Its errors name the file.
class Network {
 public:
  /// With `borrows`, the parameters stay in the file. See `bytes_in_file`.
  Network(std::filesystem::path path, torch::nn::Module& owner,
          const std::map<std::string, std::string>& renamed, bool borrows = false);

  const Manifest& manifest() const { return manifest_; }
  /// The stage must be among the manifest's steps.
  const Program& program(Stage stage) const { return *programs_.at(stage); }
  /// The type that most weights have now, but for frozen ones that are rounded ahead of autocast.
  at::ScalarType weight_type() const;
  /// See HasAutocastWeights.
  std::vector<at::Tensor> autocast_weights() const;

  /// Before each run. If its precision casts no weights, this makes float32 of the 16-bit ones that
  /// are to be trained.
  void prepare(bool keeps_types);

  struct Results {
    Batch tensors;
    /// For `LossTerms::weight`. Empty if the program has no such terms.
    std::vector<at::Tensor> loss_terms;
  };
  /// What the stage's program returns for the batch. A caller that needs only its numbers may be
  /// spared large tensors, such as the logits.
  Results run(Stage stage, const Batch& batch, bool needs_only_scalars = false);
  /// The same for a program that is no stage's own. The batch is on the CPU, or on the device.
  Results run(const std::string& program, const Batch& batch, bool needs_only_scalars = false);
  /// Whether that program's graph holds for the batch's shapes.
  bool takes(const std::string& program, const Batch& batch) const;
  /// The program's `graph_of_terms`, on the CPU.
  std::vector<at::Tensor> loss_terms_on_host(Stage stage, const Batch& batch) const;
  /// As `run`, for prediction, without the results that need a tensor which the batch lacks.
  Batch predict(const Batch& batch);
  /// Runs the program that turns a metric's sums into its value.
  at::Tensor compute_metric(const std::string& program, const at::Tensor& sums);
  /// A message if the archive's only graph was exported in the other mode, and that matters.
  std::optional<std::string> baked_mode_problem(bool is_training) const;
  /// Throws InputError if it would refuse the batch. `what` says which batch that is.
  void check(Stage stage, const Batch& batch, std::string_view what) const;

  std::string message(std::string_view text) const;

 private:
  void read(Archive& archive, torch::nn::Module& owner,
            const std::map<std::string, std::string>& renamed);
  std::vector<c10::IValue> inputs_for(const Program& program, const Batch& batch,
                                      c10::Device device) const;
  bool protects_buffers(const Program& program) const;
  Results run(const std::shared_ptr<Program>& program, const Batch& batch, c10::Device device,
              bool needs_only_scalars);

  std::filesystem::path path_;
  const torch::nn::Module& owner_;
  Manifest manifest_;
  std::map<Stage, std::shared_ptr<Program>> programs_;
  std::map<std::string, std::shared_ptr<Program>> metric_programs_;
  /// Those for packed rows and for generation.
  std::map<std::string, std::shared_ptr<Program>> variants_;
  std::vector<at::Tensor> multiplied_;
  at::Tensor largest_weight_;
  /// Set while the precision casts no weights.
  std::optional<at::ScalarType> kept_type_;
  at::ScalarType exported_type_ = at::kFloat;
  int64_t call_count_ = 0;
};

}  // namespace fulmen::detail
