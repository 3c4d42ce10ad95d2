#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/message.h>
#include <fulmen/distributed/store.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <arpa/inet.h>
#include <cerrno>
#include <cstring>
#include <random>
#include <sys/socket.h>
#include <thread>
#include <unistd.h>

namespace fulmen::detail {
namespace {

constexpr const char* kFailureKey = "failure";

// Left to itself, a TCPStore listens on every interface.
int listen_on_loopback(Job& job) {
  sockaddr_in place{.sin_family = AF_INET, .sin_port = htons(job.port)};
  inet_pton(AF_INET, job.address.c_str(), &place.sin_addr);
  auto* const address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  const int yes = 1;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (place.sin_addr.s_addr == INADDR_ANY ||
      setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(listener, address, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, address, &size) != 0) {
    const std::string cause = std::strerror(errno);
    close(listener);
    throw Error(cause);
  }
  job.port = ntohs(place.sin_port);
  return listener;
}

StorePointer open_store(const Job& job, const c10d::TCPStoreOptions& options) {
  return c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("fulmen/{}", job.attempt),
      c10::make_intrusive<c10d::TCPStore>(job.address, options));
}

Failure read_failure(std::string_view bytes) {
  MessageReader reader(bytes);
  return {reader.number<int64_t>(), reader.text(), reader.number<bool>()};
}

}  // namespace

StorePointer host_store(Job& job) {
  try {
    c10d::TCPStoreOptions options;
    if (job.is_on_one_machine()) options.masterListenFd = listen_on_loopback(job);
    options.port = job.port;
    options.isServer = true;
    options.waitWorkers = false;
    // Not every build of LibTorch has libuv.
    options.useLibUV = false;
    return open_store(job, options);
  } catch (const std::exception& error) {
    throw Error(
        fmt::format("cannot listen at {}:{} for the job's ranks: {}. Set MASTER_PORT to a "
                    "free port.",
                    job.address, job.port, message_of(error)));
  }
}

StorePointer connect_to_store(const Job& job, Duration timeout) {
  c10d::TCPStoreOptions options;
  options.port = job.port;
  options.waitWorkers = false;
  options.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
  try {
    return open_store(job, options);
  } catch (const std::exception& error) {
    throw Error(
        fmt::format("rank {} cannot reach its job at {}:{}: {} Check that rank 0 has "
                    "started, with the same MASTER_ADDR and MASTER_PORT.",
                    job.rank, job.address, job.port, message_of(error)));
  }
}

// Each rank posts a name that is new. Rank 0 answers any name that it finds with its own, and only
// an answer to its new name can reach a rank.
void agree_on_attempt(Job& job, Duration timeout) {
  constexpr Duration kPause(0.01);
  const StorePointer store = connect_to_store(job, timeout);
  std::random_device random;
  const std::string own = fmt::format("{:08x}{:08x}", random(), random());
  Duration waited(0);
  const auto await = [&](int64_t rank, const auto& has_come) {
    for (; !has_come(); waited += kPause) {
      if (waited >= timeout)
        throw Error(
            fmt::format("rank {} did not join the job within {:g} s.", rank, timeout.count()));
      std::this_thread::sleep_for(kPause);
    }
  };
  if (job.rank != 0) {
    store->set(fmt::format("hello/{}", job.rank), own);
    await(0, [&] { return store->check({"answer/" + own}); });
    job.attempt = store->get_to_str("answer/" + own);
    store->set(fmt::format("heard/{}/{}", job.attempt, job.rank), own);
    return;
  }
  for (int64_t rank = 1; rank < job.size; ++rank) {
    await(rank, [&] {
      if (const auto name = look_up(*store, fmt::format("hello/{}", rank)))
        store->set("answer/" + *name, own);
      return store->check({fmt::format("heard/{}/{}", own, rank)});
    });
  }
  job.attempt = own;
}

std::optional<std::string> look_up(c10d::Store& store, const std::string& key) {
  return store.check({key}) ? std::optional(store.get_to_str(key)) : std::nullopt;
}

std::string pulse_key(int64_t rank) { return fmt::format("pulse/{}", rank); }

Failure record_failure(c10d::Store& store, const Failure& failure) {
  MessageWriter writer;
  writer.number(failure.rank).text(failure.text).number(failure.is_confessed);
  return read_failure(store.compareSet(kFailureKey, "", writer.bytes()));
}

std::optional<Failure> recorded_failure(c10d::Store& store) {
  const std::optional<std::string> bytes = look_up(store, kFailureKey);
  return bytes ? std::optional(read_failure(*bytes)) : std::nullopt;
}

}  // namespace fulmen::detail
