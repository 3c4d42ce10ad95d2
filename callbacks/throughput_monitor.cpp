#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/needs_logger.h>
#include <fulmen/callbacks/throughput_monitor.h>

namespace fulmen {
namespace {

int64_t tokens_in(const Batch& batch) {
  if (!batch.contains("x")) return 0;
  const at::Tensor& x = batch["x"];
  return x.dim() == 2 && c10::isIntegralType(x.scalar_type(), /*includeBool=*/false) ? x.numel()
                                                                                     : 0;
}

}  // namespace

void ThroughputMonitorOptions::describe(Schema& schema) {
  schema.field("window_size", window_size, "The latest batches that a rate is taken over").min(2);
  schema.field("separator", separator, "Between the parts of a name");
  schema
      .field("flops_per_batch", flops_per_batch,
             "Operations in a training batch on one device, for flops_per_sec")
      .above(0);
  schema.field("available_flops", available_flops, "One device's peak per second, for mfu")
      .above(0);
  // Python's functions cannot be called, and the defaults do what they usually would.
  schema.without_effect("batch_size_fn");
  schema.without_effect("length_fn");
}

ThroughputMonitor::ThroughputMonitor(const Options& options)
    : options_(checked(options, "ThroughputMonitor")) {
  detail::warn_if_unused(options_.available_flops && !options_.flops_per_batch,
                         "ThroughputMonitor's available_flops", "without flops_per_batch");
  if (!options_.batch_size_fn) options_.batch_size_fn = &Batch::size;
  if (!options_.length_fn) options_.length_fn = tokens_in;
}

void ThroughputMonitor::on_fit_start(Context& context) {
  detail::warn_without_logger(context, "ThroughputMonitor");
}

void ThroughputMonitor::count(Meter& meter, const Batch& batch) const {
  const Totals last = meter.window.back();
  meter.window.push_back({meter.watch.elapsed().count(), last.batches + 1,
                          last.samples + static_cast<double>(options_.batch_size_fn(batch)),
                          last.lengths + static_cast<double>(options_.length_fn(batch))});
  if (std::ssize(meter.window) > options_.window_size) meter.window.pop_front();
}

void ThroughputMonitor::log(Context& context, const Meter& meter, const std::string& stage,
                            bool with_flops) const {
  const Totals& first = meter.window.front();
  const Totals& last = meter.window.back();
  if (last.time <= first.time) return;
  const std::string all = stage + options_.separator;
  const std::string device = all + "device" + options_.separator;
  Metrics row = {
      {all + "time", last.time}, {all + "batches", last.batches}, {all + "samples", last.samples}};
  const auto add_rate = [&](const std::string& name, double amount) {
    const double rate = row[device + name] = amount / (last.time - first.time);
    if (context.world_size() > 1)
      row[all + name] = rate * static_cast<double>(context.world_size());
    return rate;
  };
  add_rate("batches_per_sec", last.batches - first.batches);
  add_rate("samples_per_sec", last.samples - first.samples);
  if (last.lengths > 0) {
    row[all + "lengths"] = last.lengths;
    add_rate("items_per_sec", last.lengths - first.lengths);
  }
  if (with_flops && options_.flops_per_batch) {
    const double flops =
        add_rate("flops_per_sec", *options_.flops_per_batch * (last.batches - first.batches));
    if (options_.available_flops) row[device + "mfu"] = flops / *options_.available_flops;
  }
  context.log_row(std::move(row), detail::last_step(context));
}

void ThroughputMonitor::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                             int64_t /*index*/) {
  step_ = context.global_step();
}

void ThroughputMonitor::on_train_batch_end(Context& context, const Loss& /*loss*/,
                                           const Batch& batch, int64_t /*index*/) {
  count(training_, batch);
  if (context.global_step() > step_ && detail::is_logged(context, step_))
    log(context, training_, "train", /*with_flops=*/true);
}

void ThroughputMonitor::begin_evaluation() {
  training_.watch.stop();
  evaluation_ = {};
  evaluation_.watch.start();
}

void ThroughputMonitor::end_evaluation(Context& context, const std::string& stage) {
  log(context, evaluation_, stage, /*with_flops=*/false);
  if (context.stage() == Stage::fit && !context.sanity_checking()) training_.watch.start();
}

void ThroughputMonitor::on_validation_batch_end(Context& /*context*/, const Batch& batch,
                                                int64_t /*index*/) {
  count(evaluation_, batch);
}

void ThroughputMonitor::on_test_batch_end(Context& /*context*/, const Batch& batch,
                                          int64_t /*index*/) {
  count(evaluation_, batch);
}

void ThroughputMonitor::on_predict_batch_end(Context& /*context*/, const Batch& /*prediction*/,
                                             const Batch& batch, int64_t /*index*/) {
  count(evaluation_, batch);
}

State ThroughputMonitor::state_dict() const {
  State state = training_.watch.state_dict();
  state.set_number("batches", training_.window.back().batches);
  state.set_number("samples", training_.window.back().samples);
  state.set_number("lengths", training_.window.back().lengths);
  return state;
}

void ThroughputMonitor::load_state_dict(const State& state) {
  training_.watch.load_state_dict(state);
  training_.window = {{training_.watch.elapsed().count(), state.number("batches"),
                       state.number("samples"), state.number("lengths")}};
}

}  // namespace fulmen
