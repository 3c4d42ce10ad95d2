#include <fulmen/cli/replica_pool.h>
#include <fulmen/core/console.h>

#include <thread>

namespace fulmen::detail {

ReplicaPool::ReplicaPool(SavedModel saved)
    : saved_(std::move(saved)), most_(std::max(2U, std::thread::hardware_concurrency())) {
  const Replica& first = *idle_.emplace_back(std::make_unique<Replica>(saved_, 0));
  for (const at::Tensor& parameter : first.parameters())
    parameters_.push_back(parameter.defined() ? parameter.variable_data() : parameter);
  // What is kept for later replicas must neither double the weights nor be borrowed from a file,
  // which may be written again.
  State loaded;
  loaded.set_part("model", first.parameter_values());
  State& kept = saved_.checkpoint.state;
  for (const auto& [name, tensor] : kept.tensors()) {
    const bool is_shared =
        loaded.tensors().contains(name) && loaded.tensor(name).sizes() == tensor.sizes();
    kept.set_tensor(name, is_shared ? loaded.tensor(name).detach() : tensor.clone());
  }
}

std::unique_ptr<Replica> ReplicaPool::another(size_t number) const {
  try {
    auto replica = std::make_unique<Replica>(saved_, number);
    replica->share(parameters_);
    return replica;
  } catch (const std::exception& error) {
    warn("threads will wait for the Predictor, which cannot build another module: " +
         message_of(error));
    return nullptr;
  }
}

std::unique_ptr<Replica> ReplicaPool::take() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !idle_.empty() || (count_ < most_ && !is_building_); });
    if (!idle_.empty()) break;
    is_building_ = true;
    const size_t number = count_++;
    lock.unlock();
    std::unique_ptr<Replica> built = another(number);
    lock.lock();
    is_building_ = false;
    changed_.notify_all();
    if (built) return built;
    most_ = 0;
  }
  std::unique_ptr<Replica> replica = std::move(idle_.back());
  idle_.pop_back();
  return replica;
}

void ReplicaPool::give_back(std::unique_ptr<Replica> replica) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(replica));
  changed_.notify_one();
}

}  // namespace fulmen::detail
