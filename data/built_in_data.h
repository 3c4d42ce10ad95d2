#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/data/fixed_options.h>
#include <fulmen/data/samples.h>
#include <fulmen/data/split.h>

namespace fulmen::detail {

using TakeBatch = c10::function_ref<void(const Batch&)>;

/// A data module whose state records what was trained on.
class BuiltInData : public DataModule, public HasFixedOptions {
 public:
  std::optional<DataLoader> train_dataloader() override { return loader_of(Split::train); }
  std::optional<DataLoader> val_dataloader() override { return loader_of(Split::val); }
  std::optional<DataLoader> test_dataloader() override { return loader_of(Split::test); }
  std::optional<DataLoader> predict_dataloader() override { return loader_of(Split::predict); }

  /// Takes only that record from the state, for a run that starts from a part of the weights.
  virtual void load_split(const State& state) = 0;
  /// For a new fit from all of the weights, whose data may be quite another.
  virtual void load_for_fine_tuning(const State& state) { load_split(state); }

  // These give `take` the batches that `predict_dataloader` would make of such samples. They return
  // false if the data has samples of another kind.
  virtual bool encode_rows(std::span<const Row> /*rows*/, TakeBatch /*take*/) { return false; }
  virtual bool encode_texts(std::span<const std::string> /*texts*/, TakeBatch /*take*/) {
    return false;
  }
  virtual bool encode_pictures(std::span<const Picture> /*pictures*/, TakeBatch /*take*/) {
    return false;
  }
  /// As `Prediction::unseen`, for a sample of such a batch.
  virtual std::vector<std::string> unseen_in(const Batch& /*batch*/, int64_t /*sample*/) const {
    return {};
  }

 private:
  virtual std::optional<DataLoader> loader_of(Split split) = 0;
};

/// Gives `take` all samples in order, with no thread to load ahead.
void load_all(const Dataset& samples, int64_t batch_size, TakeBatch take);
/// The same for pictures, each of which `encode` turns into "x". Its errors get the picture's
/// number.
void load_all(std::span<const Picture> pictures, int64_t batch_size,
              c10::function_ref<at::Tensor(const Picture&)> encode, TakeBatch take);

/// Outside training, a loader gives every sample, in order.
DataLoaderOptions options_for(Split split, DataLoaderOptions options);

/// The last sentence of a message about training samples in a score.
constexpr std::string_view kOverlapAdvice =
    "To score training samples too, set data.allow_overlap to true.";
void describe_allow_overlap(Schema& schema, bool& allow_overlap);

/// Marks the state of a checkpoint that has no such record. Its part of this name has what the
/// checkpoint tells instead: the data's options, and the number of training `samples`.
constexpr const char* kReleasedKey = "released";

class ReleasedOptions {
 public:
  explicit ReleasedOptions(const State& state) : options_(state.part(kReleasedKey)) {}

  /// A program that builds its data in C++ has saved none.
  bool are_known() const { return options_.contains("batch_size"); }
  bool is_set(const std::string& name) const {
    return options_.contains(name) && options_.text(name) != "null";
  }
  std::optional<double> number(const std::string& name) const;
  /// Whether it was trained on a file or folder of this name, or else may have been.
  bool had_source(const std::filesystem::path& path) const;

 private:
  State options_;
};

}  // namespace fulmen::detail
