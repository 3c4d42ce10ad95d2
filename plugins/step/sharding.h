#pragma once

#include <fulmen/distributed/strategy.h>
#include <fulmen/optim/optimizer_state.h>
#include <fulmen/precision/rows.h>

#include <unordered_map>

namespace fulmen::detail {

/// Which rank steps which rows of the parameters, as a Strategy has decided. A parameter that is
/// not listed here is stepped whole by every rank.
class Sharding final : public StateShards {
 public:
  explicit Sharding(ProcessGroup& group) : group_(group) {}

  void add(const at::Tensor& parameter, std::vector<Shard> shards);
  void clear() { shards_.clear(); }
  bool empty() const { return shards_.empty(); }
  bool contains(const at::Tensor& parameter) const { return shards_of(parameter) != nullptr; }
  Rows own_rows(const at::Tensor& parameter) const;

  /// Each value has the shape of its parameter. Gives it the other ranks' rows.
  void all_gather(const std::vector<at::Tensor>& parameters,
                  const std::vector<at::Tensor>& values) const;

  State gather(const at::Tensor& parameter, const State& own) const override;
  State scatter(const at::Tensor& parameter, const State& whole) const override;

 private:
  const std::vector<Shard>* shards_of(const at::Tensor& parameter) const;

  ProcessGroup& group_;
  std::unordered_map<const void*, std::vector<Shard>> shards_;
};

/// While it lives, an optimizer sees only this rank's part: a split parameter and its gradient are
/// narrowed to its rows, and another rank's parameter has no gradient.
class OwnShards {
 public:
  OwnShards(const Sharding& sharding, const std::vector<NamedParameter>& parameters);
  OwnShards(const OwnShards&) = delete;
  OwnShards& operator=(const OwnShards&) = delete;
  ~OwnShards();

  /// Those of the parameters that this rank has any rows of.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }

 private:
  struct Whole {
    at::Tensor parameter;
    at::Tensor data;
    at::Tensor gradient;
  };

  std::vector<at::Tensor> parameters_;
  std::vector<Whole> wholes_;
};

}  // namespace fulmen::detail
