#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/data/batch.h>
#include <fulmen/models/exported/size_expression.h>

namespace fulmen::detail {

/// The tensors that a program takes from a batch, and the shapes that its graph is right for.
class Signature {
 public:
  Signature() = default;
  /// `renamed` gives the batch's name for an argument, where that differs.
  /// `are_read` has a flag for each input of the graph; a batch need not have the others.
  Signature(const Json& program, const std::map<std::string, std::string>& renamed,
            const std::vector<bool>& are_read);

  std::vector<std::string> argument_names() const;
  /// What the batch calls each.
  std::vector<std::string> batch_names() const;
  bool takes(const std::string& batch_name) const;
  void refuse_size_one(size_t dim);
  /// Whether a batch may be refused for having too few samples.
  bool needs_many_samples() const;

  /// In the order of the graph's inputs, and in their types. Floating-point tensors stay as they
  /// are unless `converts_floats`. Throws InputError with the bare cause.
  std::vector<at::Tensor> arguments_from(const Batch& batch, bool converts_floats) const;
  /// Zeros that fit beside the batch's tensors, for an argument that it lacks.
  at::Tensor stand_in_for(const std::string& batch_name, const Batch& batch) const;

 private:
  struct Dimension {
    /// Empty for a size that is fixed.
    std::string formula;
    std::string symbol;
    int64_t traced_size = 0;
    bool is_above_one = false;
  };
  struct Argument {
    std::string name;
    std::string batch_name;
    /// How the guards spell it.
    std::string source;
    at::ScalarType type;
    std::vector<Dimension> dimensions;
  };
  struct Range {
    double lowest;
    double highest;
  };

  static Dimension dimension_in(const Json& size);
  void read_constraints(const Json& program);
  void check_shapes(const std::vector<at::Tensor>& tensors) const;
  void check_guards(const std::vector<at::Tensor>& tensors, const Sizes& symbols) const;
  /// Also solves for the dimension's symbol, if `symbols` lacks it. Empty if the size fits.
  std::string misfit(const Dimension& dimension, int64_t size, Sizes& symbols) const;

  std::vector<Argument> arguments_;
  /// Those that the graph does not read, though its guards may name them.
  std::vector<Argument> unread_;
  std::map<std::string, Range> ranges_;
  /// The conditions on sizes under which Python took the branches that were traced.
  std::vector<std::string> guards_;
  mutable std::vector<std::vector<int64_t>> checked_shapes_;
};

/// A name for each of the values that the Python model returned: "loss", "hidden_states.0", or
/// "output" for a lone one.
std::vector<std::string> output_names_in(const Json& program);

}  // namespace fulmen::detail
