#include <fulmen/distributed/ddp_strategy.h>
#include <fulmen/distributed/reduction.h>

#include <algorithm>
#include <numeric>

namespace fulmen {
namespace {

// Hands out parameters in even shares of their values. One that fits nowhere whole is split, so
// there are fewer splits than ranks.
class Partition {
 public:
  Partition(int64_t ranks, int64_t values) : loads_(ranks), share_((values + ranks - 1) / ranks) {}

  std::vector<Shard> place(const at::Tensor& parameter, bool may_split) {
    const int64_t rows = parameter.dim() > 0 ? parameter.size(0) : 1;
    const int64_t row_size = parameter.numel() / rows;
    std::vector<Shard> shards;
    for (int64_t begin = 0; begin < rows; begin = shards.back().end) {
      const auto load = std::ranges::min_element(loads_);
      const int64_t fitting = std::max<int64_t>((share_ - *load + row_size - 1) / row_size, 1);
      const int64_t end = may_split ? std::min(rows, begin + fitting) : rows;
      shards.push_back({load - loads_.begin(), begin, end});
      *load += (end - begin) * row_size;
    }
    return shards;
  }

 private:
  std::vector<int64_t> loads_;
  int64_t share_;
};

}  // namespace

DDPStrategy::DDPStrategy(Options options) : options_(std::move(options)) {}
DDPStrategy::~DDPStrategy() = default;

void DDPStrategy::pre_backward(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                               GradientWeight& weight) {
  reduction_ = std::make_unique<detail::Reduction>(group, options_, parameters, weight);
  reduction_->follow_backward();
}

void DDPStrategy::post_backward() { reduction_->send_rest(); }

void DDPStrategy::reduce_gradients(ProcessGroup& group, const std::vector<at::Tensor>& parameters,
                                   GradientWeight& weight) {
  if (!reduction_)
    reduction_ = std::make_unique<detail::Reduction>(group, options_, parameters, weight);
  reduction_->finish();
  reduction_.reset();
}

void DDPStrategy::teardown() { reduction_.reset(); }

std::vector<std::vector<Shard>> ZeroStrategy::shard(const ProcessGroup& group,
                                                    const std::vector<at::Tensor>& parameters,
                                                    const std::vector<bool>& may_split) {
  // The largest first, so that the small ones can even out the shares.
  std::vector<size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return parameters[i].numel(); });

  std::vector<std::vector<Shard>> shards(parameters.size());
  // Frozen parameters have no state until they are unfrozen, so they are shared out by themselves.
  for (const bool is_trained : {true, false}) {
    int64_t values = 0;
    for (const at::Tensor& parameter : parameters)
      values += parameter.requires_grad() == is_trained ? parameter.numel() : 0;
    Partition partition(group.size(), values);
    for (const size_t index : order) {
      if (parameters[index].requires_grad() == is_trained)
        shards[index] = partition.place(parameters[index], may_split[index]);
    }
  }
  return shards;
}

}  // namespace fulmen
