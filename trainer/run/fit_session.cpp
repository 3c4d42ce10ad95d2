#include <c10/core/InferenceMode.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/trainer/fit_session.h>
#include <fulmen/trainer/readers/host_reader.h>
#include <fulmen/trainer/run/fit.h>
#include <fulmen/trainer/trainer.h>

namespace fulmen {
namespace {

std::optional<int64_t> batches_in_an_epoch(const TrainerOptions& options) {
  const BatchCount& limit = options.limit_train_batches;
  if (options.overfit_batches.value() > 0)
    throw OptionError("trainer.overfit_batches", "cannot repeat a session's batches. Remove it.");
  if (!limit.is_fraction() || limit.value() == 0) return limit.of(0);
  if (limit.value() == 1) return std::nullopt;
  throw OptionError(
      "trainer.limit_train_batches",
      "is a fraction, but a session's epochs have no size. Give a number of batches.");
}

// The CPU's is left out: a run has a generator of its own for that.
State gpu_random_state(c10::Device device) {
  State state = device.is_cuda() ? detail::random_state(device) : State();
  state.erase("cpu");
  return state;
}

}  // namespace

class FitSession::Impl {
 public:
  Impl(std::shared_ptr<detail::TrainerParts> parts, Module& module, DataModule* data,
       const RunOptions& options)
      : parts_(std::move(parts)),
        run(*parts_, module, data != nullptr ? *data : no_data_, Stage::fit, options),
        gpu_random_(gpu_random_state(run.device)),
        modes_(module) {
    run.as_training = [this](const std::function<void()>& code) { as_training(code); };
    // Or the host would draw the very numbers that dropout is going to.
    if (!options.generator || run.device.is_cuda())
      detail::branch_random_state(kHostsBranch, run.device);
    slice([this] {
      run.set_up();
      auto own = std::make_unique<detail::HostReader>(run.group, batches_in_an_epoch(run.options));
      reader_ = own.get();
      fit_.emplace(run, std::move(own)).start();
      is_running = !fit_->advance();
    });
  }

  void train(const Batch& batch, bool ends_epoch) {
    slice([&] {
      // The host may refill its tensors, while a closure, a metric or a GPU still needs them.
      const auto copy = [](const std::string& /*name*/, const at::Tensor& own) {
        return own.clone();
      };
      reader_->give(detail::transformed(batch, copy), ends_epoch);
      is_running = !fit_->advance();
    });
  }

  void finish() {
    slice([this] {
      fit_->finish();
      fit_.reset();
      run.tear_down();
    });
  }

 private:
  static constexpr uint64_t kHostsBranch = ~uint64_t{1};

  void slice(const std::function<void()>& code) {
    as_training([&] {
      run.within([&] {
        // As in `fit`, the optimizers are gone by the time that `on_exception` is called.
        auto end_fit = c10::make_scope_exit([this] { fit_.reset(); });
        code();
        end_fit.release();
      });
    });
  }

  // The training and the host each find the generator, and the module's modes, as they left them.
  void as_training(const std::function<void()>& code) {
    if (is_training_) {
      code();
      return;
    }
    const detail::Assignment inside(is_training_, true);
    const c10::InferenceMode with_autograd(false);
    const ForwardScope scope = run.enter();
    const State hosts_random = gpu_random_state(run.device);
    detail::restore_random_state(gpu_random_, run.device);
    const detail::ModuleModes hosts_modes(run.module);
    const bool host_has_own_modes = modes_.restore(run.module);
    const auto back_to_host = c10::make_scope_exit([&] {
      gpu_random_ = gpu_random_state(run.device);
      detail::restore_random_state(hosts_random, run.device);
      modes_ = detail::ModuleModes(run.module);
      if (host_has_own_modes) hosts_modes.restore(run.module);
    });
    code();
  }

  std::shared_ptr<detail::TrainerParts> parts_;
  DataModule no_data_;

 public:
  detail::Run run;
  bool is_running = false;

 private:
  State gpu_random_;
  detail::ModuleModes modes_;
  bool is_training_ = false;
  std::optional<detail::Fit> fit_;
  detail::HostReader* reader_ = nullptr;
};

FitSession Trainer::start_fit(Module& module, const RunOptions& run) {
  return FitSession(std::make_unique<FitSession::Impl>(parts_, module, nullptr, run));
}

FitSession Trainer::start_fit(Module& module, DataModule& data, const RunOptions& run) {
  return FitSession(std::make_unique<FitSession::Impl>(parts_, module, &data, run));
}

FitSession::FitSession(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
FitSession::FitSession(FitSession&&) noexcept = default;

FitSession& FitSession::operator=(FitSession&& other) noexcept {
  FitSession earlier(std::move(other));
  std::swap(owner_, earlier.owner_);
  std::swap(impl_, earlier.impl_);
  return *this;
}

FitSession::~FitSession() {
  try {
    if (impl_) finish();
  } catch (const std::exception& error) {
    warn("the fit could not be finished: " + detail::message_of(error));
  }
}

FitSession::Impl& FitSession::open_session() const {
  if (!impl_) throw Error("this FitSession has finished or failed. Start another with start_fit.");
  return *impl_;
}

bool FitSession::is_running() const { return impl_ && impl_->is_running; }
Context& FitSession::context() const { return open_session().run.context; }

bool FitSession::train(const Batch& batch, bool ends_epoch) {
  if (!open_session().is_running)
    throw Error("the fit has ended, and takes no more batches. Check what train returns.");
  if (batch.empty()) throw Error("FitSession::train was given a batch without tensors.");
  // A failure winds the run down, which leaves nothing to finish. And a hook cannot come in here.
  std::unique_ptr<Impl> impl = std::move(impl_);
  impl->train(batch, ends_epoch);
  impl_ = std::move(impl);
  return is_running();
}

Metrics FitSession::finish() {
  open_session();
  const std::unique_ptr<Impl> impl = std::move(impl_);
  impl->finish();
  return impl->run.context.metrics();
}

}  // namespace fulmen
