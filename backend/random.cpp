// LibTorch has one default generator for all threads. A thread gets its own in two parts: kernels
// pass that to the operators that draw, and the default one passes seeds and states on to it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/core/random.h>
#include <fulmen/core/tensor_encoding.h>

#include <mutex>

namespace fulmen::detail {
namespace {

// Null or undefined where the thread has none.
thread_local at::Generator* thread_generator = nullptr;
thread_local std::function<void()> draw_action;

at::Generator* own_generator() {
  return thread_generator != nullptr && thread_generator->defined() ? thread_generator : nullptr;
}

// That of the latest `seed_everything`, until the default generator is seeded.
class LatestSeeded {
 public:
  static LatestSeeded& instance() {
    static auto* const kInstance = new LatestSeeded;
    return *kInstance;
  }
  at::Generator get() {
    const std::scoped_lock lock(mutex_);
    return generator_;
  }
  void set(const at::Generator& generator) {
    const std::scoped_lock lock(mutex_);
    generator_ = generator;
  }

 private:
  std::mutex mutex_;
  at::Generator generator_;
};

// With it, `torch::manual_seed` in a hook or a data set seeds the run, and nobody else.
class DefaultGenerator final : public at::CPUGeneratorImpl {
 public:
  void set_current_seed(uint64_t seed) override {
    if (const Own own; own.generator != nullptr) return own.generator->set_current_seed(seed);
    LatestSeeded::instance().set({});
    CPUGeneratorImpl::set_current_seed(seed);
  }
  uint64_t current_seed() const override {
    const Own own;
    return own.generator != nullptr ? own.generator->current_seed()
                                    : CPUGeneratorImpl::current_seed();
  }
  void set_state(const c10::TensorImpl& state) override {
    const Own own;
    own.generator != nullptr ? own.generator->set_state(state) : CPUGeneratorImpl::set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const Own own;
    return own.generator != nullptr ? own.generator->get_state() : CPUGeneratorImpl::get_state();
  }

 private:
  struct Own {
    c10::GeneratorImpl* generator =
        own_generator() != nullptr ? own_generator()->unsafeGetGeneratorImpl() : nullptr;
    std::unique_lock<std::mutex> lock =
        generator != nullptr ? std::unique_lock(generator->mutex_) : std::unique_lock<std::mutex>();
  };

  CPUGeneratorImpl* clone_impl() const override {
    auto* copy = new CPUGeneratorImpl;
    copy->set_state(*get_state());
    return copy;
  }
};

// When the library is loaded, since a copy of the handle would go on with the old generator. If
// there is one even then, as in Python, the default generator is left alone.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const bool kSeedsFollowThreads = [] {
  auto& shared = const_cast<at::Generator&>(at::detail::getDefaultCPUGenerator());
  if (shared.getIntrusivePtr().use_count() > 1) return false;
  // Another thread may be drawing from it just now.
  static const at::Generator kReplaced = shared;
  at::Generator replacement = at::make_generator<DefaultGenerator>();
  replacement.set_state(kReplaced.get_state());
  shared = replacement;
  return true;
}();

void draw_from_own(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& given = torch::jit::peek(*stack, schema.argumentIndexWithName("generator").value(),
                                        schema.arguments().size());
  if (given.isNone() || given.toGenerator() == at::detail::getDefaultCPUGenerator()) {
    if (draw_action) draw_action();
    if (own_generator() != nullptr && keys.highestBackendKey() == c10::BackendComponent::CPUBit)
      given = *own_generator();
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
}

// Every other operator that draws on a CPU calls one of these.
std::vector<std::string> operators_that_draw() {
  std::vector<std::string> names;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->schema().argumentIndexWithName("generator") &&
        op->hasKernelForDispatchKey(c10::DispatchKey::CPU))
      names.push_back(c10::toString(name));
  }
  return names;
}

void install_draws() {
  static const Registration kDraws(c10::DispatchKey::BackendSelect, operators_that_draw(),
                                   draw_from_own);
}

at::Generator cpu_generator() {
  return own_generator() != nullptr ? *own_generator() : at::detail::getDefaultCPUGenerator();
}

// A program may seed and build on one thread, and train on another.
at::Generator seeded_generator() {
  const at::Generator latest = LatestSeeded::instance().get();
  return own_generator() == nullptr && latest.defined() ? latest : cpu_generator();
}

void for_each_generator(c10::Device device, const auto& visit) {
  const auto visit_one = [&](const std::string& name, at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    visit(name, generator);
  };
  visit_one("cpu", cpu_generator());
  if (device.is_cuda()) visit_one("cuda", at::globalContext().defaultGenerator(device));
}

void set_seed(at::Generator generator, uint64_t seed) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

// Unless it is inside a run. The other threads must not repeat its numbers.
void give_thread_a_generator(uint64_t seed) {
  thread_local struct Lasting {
    ~Lasting() { thread_generator = nullptr; }
    at::Generator generator = at::detail::createCPUGenerator();
  } lasting;
  if (thread_generator != nullptr && thread_generator != &lasting.generator) return;
  install_draws();
  thread_generator = nullptr;
  set_seed(at::detail::getDefaultCPUGenerator(), mix(seed, ~uint64_t{2}));
  thread_generator = &lasting.generator;
  LatestSeeded::instance().set(lasting.generator);
}

}  // namespace

OwnGenerator::OwnGenerator(at::Generator generator)
    : generator_(std::move(generator)), in_use_(thread_generator, &generator_) {
  if (generator_.defined()) install_draws();
}

at::Generator OwnGenerator::current() {
  return own_generator() != nullptr ? *own_generator() : at::Generator();
}

ForkedGenerator::ForkedGenerator()
    : source_(seeded_generator()), own_(at::detail::createCPUGenerator()) {
  const std::scoped_lock lock(source_.mutex());
  own_.set_state(start_ = source_.get_state());
}

ForkedGenerator::~ForkedGenerator() {
  // The source may be the default generator, and a session may end on another thread.
  const OwnGenerator as_it_is({});
  const std::scoped_lock lock(source_.mutex());
  const at::Tensor now = source_.get_state();
  if (bytes_of(now) == bytes_of(start_)) source_.set_state(own_.get_state());
}

void before_each_draw(std::function<void()> action) {
  install_draws();
  draw_action = std::move(action);
}

uint64_t global_seed() {
  at::Generator generator = seeded_generator();
  const std::scoped_lock lock(generator.mutex());
  return generator.current_seed();
}

State random_state(c10::Device device) {
  State state;
  for_each_generator(device, [&](const std::string& name, const at::Generator& generator) {
    state.set_tensor(name, generator.get_state());
  });
  return state;
}

void restore_random_state(const State& state, c10::Device device) {
  for_each_generator(device, [&](const std::string& name, at::Generator& generator) {
    if (state.contains(name)) generator.set_state(state.tensor(name));
  });
}

void branch_random_state(uint64_t branch, c10::Device device) {
  uint64_t seed = branch;
  for_each_generator(device, [&](const std::string& name, at::Generator& generator) {
    if (name == "cpu") seed = mix(generator.get<at::CPUGeneratorImpl>()->random64(), branch);
    generator.set_current_seed(seed);
  });
}

}  // namespace fulmen::detail

void fulmen::seed_everything(uint64_t seed) {
  if (detail::kSeedsFollowThreads) detail::give_thread_a_generator(seed);
  at::manual_seed(seed);
  // If the default generator was left alone, it has not passed that on.
  detail::set_seed(detail::cpu_generator(), seed);
}
