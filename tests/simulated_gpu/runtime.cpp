#include "simulated_gpu/runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>

#include <array>
#include <cstring>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::simulated {
namespace {

thread_local c10::DeviceIndex thread_gpu = 0;
thread_local std::array<c10::StreamId, kMostGpus> thread_streams;

c10::DeviceIndex or_current(c10::DeviceIndex gpu) { return gpu < 0 ? thread_gpu : gpu; }

c10::Stream stream_on(c10::Device gpu, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, or_current(gpu.index())}, id);
}

// All streams share one queue, so a missing wait between two of them goes unnoticed.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return visible_gpus(); }
  c10::Device getDevice() const override { return {c10::kCUDA, thread_gpu}; }
  void uncheckedSetDevice(c10::Device gpu) const noexcept override {
    thread_gpu = or_current(gpu.index());
  }
  void setDevice(c10::Device gpu) const override {
    TORCH_CHECK(or_current(gpu.index()) < visible_gpus(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(gpu);
  }
  c10::Device exchangeDevice(c10::Device gpu) const override {
    const c10::Device before = getDevice();
    setDevice(gpu);
    return before;
  }

  c10::Stream getStream(c10::Device gpu) const override {
    return stream_on(gpu, thread_streams.at(or_current(gpu.index())));
  }
  c10::Stream getDefaultStream(c10::Device gpu) const override { return stream_on(gpu, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device gpu, bool /*is_urgent*/) const override {
    static std::atomic<c10::StreamId> count;
    return stream_on(gpu, ++count);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(thread_streams.at(stream.device_index()), stream.id()));
  }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {
    Timeline::instance().wait_for_all("synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex /*gpu*/) const override {
    Timeline::instance().wait_for_all("synchronize");
  }

  // An event is its place in the queue.
  static int64_t& place_of(void* event) { return *static_cast<int64_t*>(event); }
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*gpu*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new int64_t;
    place_of(*event) = Timeline::instance().record_event();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*gpu*/) const noexcept override {
    delete static_cast<int64_t*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    if (event != nullptr) Timeline::instance().complete(place_of(event));
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) Timeline::instance().wait_for_event(place_of(event));
  }
};

// As on a card, the state is a seed and an offset.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex gpu)
      : GeneratorImpl({c10::kCUDA, gpu}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor bytes = at::empty({sizeof state_}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  at::Generator draw() {
    const std::scoped_lock lock(mutex_);
    return at::detail::createCPUGenerator(detail::mix(state_.seed, state_.offset += 4));
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

struct DefaultGenerators {
  std::array<at::Generator, kMostGpus> all = {at::make_generator<Generator>(0),
                                              at::make_generator<Generator>(1)};
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return visible_gpus() > 0; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(c10::DeviceIndex /*gpu*/) const override { return true; }
  int getNumGPUs() const override { return visible_gpus(); }
  c10::DeviceIndex deviceCount() const override { return visible_gpus(); }
  c10::DeviceIndex current_device() const override { return thread_gpu; }
  c10::DeviceIndex getCurrentDevice() const override { return thread_gpu; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex gpu) const override {
    return forever<DefaultGenerators>().all.at(or_current(gpu));
  }
  at::Generator getNewGenerator(c10::DeviceIndex gpu) const override {
    return at::make_generator<Generator>(or_current(gpu));
  }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator(); }
  void deviceSynchronize(c10::DeviceIndex /*gpu*/) const override {
    Timeline::instance().wait_for_all("synchronize");
  }
};

// LibTorch looks these up once, perhaps before `main`, and takes hooks under this key alone.
[[gnu::constructor(101)]] void install_runtime() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs /*none*/) { return std::make_unique<Hooks>(); });
  c10::SetAllocator(c10::kCUDA, &device_allocator());
  c10::impl::registerDeviceGuard(c10::kCUDA, &forever<DeviceGuard>());
}

}  // namespace

c10::DeviceIndex visible_gpus() {
  static const auto kCount = [] {
    const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::vector<std::string> names = detail::split(listed != nullptr ? listed : "0,1", ',');
    const auto unknown =
        std::ranges::find_if(names, [](const auto& name) { return name != "0" && name != "1"; });
    return static_cast<c10::DeviceIndex>(std::min<int64_t>(unknown - names.begin(), kMostGpus));
  }();
  return kCount;
}

c10::DeviceIndex current_gpu() { return thread_gpu; }

at::Generator draw_from(const at::Generator& of_gpu) {
  const at::Generator& source =
      of_gpu.defined() ? of_gpu : forever<DefaultGenerators>().all.at(thread_gpu);
  TORCH_CHECK(source.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  return source.get<Generator>()->draw();
}

}  // namespace fulmen::simulated
