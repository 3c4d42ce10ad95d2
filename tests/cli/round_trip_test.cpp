#include <rapidcheck.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Seeded, unless RC_PARAMS says otherwise.
bool holds(const std::function<void()>& property) {
  setenv("RC_PARAMS", "seed=1 max_success=150", /*replace=*/0);
  return rc::check(property);
}

// Rich in what YAML or JSON gives a meaning to.
std::string any_utf8() {
  static const std::vector<std::string> kPieces = {
      "a",    "Z",      "0",      "1e3",    ".",      "-",      " ",      ": ",        "#",
      "'",    "\"",     "\\",     "\n",     "\r",     "\t",     "{",      "]",         ",",
      "*",    "&",      "!",      "~",      "%",      "null",   "yes",    "---",       "\x01",
      "\x7F", "\u0085", "\u00A0", "\u00E9", "\u2028", "\uF7A0", "\uFEFF", "\U0001F600"};
  const auto count = *rc::gen::inRange<size_t>(0, 5);
  std::string text;
  for (const std::string& piece :
       *rc::gen::container<std::vector<std::string>>(count, rc::gen::elementOf(kPieces)))
    text += piece;
  return text;
}

std::string any_bytes() { return any_utf8() + *rc::gen::arbitrary<std::string>(); }

// Any bits, NaNs among them, in any type, shape and layout.
at::Tensor any_tensor() {
  const auto type =
      *rc::gen::element(at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kLong, at::kInt,
                        at::kShort, at::kChar, at::kByte, at::kBool, at::kComplexFloat);
  const auto shape = *rc::gen::container<std::vector<int64_t>>(*rc::gen::inRange<size_t>(0, 4),
                                                               rc::gen::inRange<int64_t>(0, 5));
  const at::Tensor tensor = at::empty(shape, type);
  const auto bytes = *rc::gen::container<std::vector<uint8_t>>(
      tensor.nbytes(),
      rc::gen::resize(100, rc::gen::inRange<uint8_t>(0, type == at::kBool ? 2 : 255)));
  std::ranges::copy(bytes, static_cast<uint8_t*>(tensor.data_ptr()));
  return shape.size() > 1 && *rc::gen::arbitrary<bool>() ? tensor.transpose(0, 1) : tensor;
}

State any_state(std::string (*any_text)()) {
  State state;
  for (auto count = *rc::gen::inRange(1, 6); count > 0; --count)
    state.set_tensor(any_text(), any_tensor());
  for (auto count = *rc::gen::inRange(0, 4); count > 0; --count)
    state.set_text(any_text(), any_text());
  return state;
}

TEST(RoundTrip, OfSafetensorsKeepsEveryBit) {
  const TempDir folder;
  EXPECT_TRUE(holds([&] {
    const State state = any_state(any_utf8);
    write_safetensors(folder / "file", state);
    const State read = read_safetensors(folder / "file");
    RC_ASSERT(read.texts() == state.texts());
    RC_ASSERT(differences(read, state).empty());
  }));
}

TEST(RoundTrip, OfACallbacksStateKeepsAnyBytes) {
  struct Keeper : Callback {
    State state_dict() const override { return kept; }
    void load_state_dict(const State& state) override { kept = state; }
    void on_fit_end(Context& context) override { context.save_checkpoint(path, false); }
    State kept;
    fs::path path;
  };
  const TempDir folder;
  const auto keeper = std::make_shared<Keeper>();
  keeper->path = folder / "file";
  EXPECT_TRUE(holds([&] {
    const State state = keeper->kept = any_state(any_bytes);
    Probe probe;
    Trainer trainer(quiet({.callbacks = {keeper}}));
    trainer.fit(probe, gradients_of({1}));
    keeper->kept = {};
    stderr_of([&] { trainer.validate(probe, gradients_of({1}), {.ckpt_path = keeper->path}); });
    RC_ASSERT(keeper->kept.texts() == state.texts());
    RC_ASSERT(differences(keeper->kept, state).empty());
  }));
}

struct AnyOptions {
  std::string text;
  std::optional<std::string> maybe;
  std::vector<std::string> texts;
  int64_t integer = 0;
  std::vector<double> numbers;
  bool flag = false;
  Duration duration{0};

  bool operator==(const AnyOptions&) const = default;
  void describe(Schema& schema) {
    schema.field("text", text, "");
    schema.field("maybe", maybe, "");
    schema.field("texts", texts, "");
    schema.field("integer", integer, "");
    schema.field("numbers", numbers, "").allow_infinity();
    schema.field("flag", flag, "");
    schema.field("duration", duration, "");
  }
};

// Starts from `defaults`, and keeps what it is built with.
struct Recorder : Callback {
  // NOLINTNEXTLINE(bugprone-throwing-static-initialization): they start empty.
  inline static AnyOptions defaults, built_with;
  struct Options : AnyOptions {
    Options() : AnyOptions(defaults) {}
  };
  explicit Recorder(const Options& options) {
    built_with = options;
    throw InputError("there is no need to train");
  }
};

TEST(RoundTrip, OfAConfigKeepsEveryValue) {
  const TempDir folder;
  const App app = App().add<Recorder>("Recorder");
  EXPECT_TRUE(holds([&] {
    const double number =
        std::bit_cast<double>(*rc::gen::resize(100, rc::gen::arbitrary<uint64_t>()));
    RC_PRE(!std::isnan(number));
    const AnyOptions options = Recorder::defaults = {
        any_utf8(),
        *rc::gen::arbitrary<bool>() ? std::optional(any_utf8()) : std::nullopt,
        {any_utf8(), any_utf8()},
        *rc::gen::arbitrary<int64_t>(),
        {number, *rc::gen::element(0.0, 1e-8, 3.0, -HUGE_VAL)},
        *rc::gen::arbitrary<bool>(),
        Duration(*rc::gen::inRange(0, 1'000'000) / 7.0)};
    const Result printed = run(
        {"fit", "--config", mlp_config(), "--trainer.callbacks=Recorder", "--print_config"}, app);
    Recorder::defaults = Recorder::built_with = {};
    const fs::path saved = folder.write("saved.yaml", printed.out);
    RC_ASSERT(run({"fit", "--config", saved, "--print_config"}, app).out == printed.out);
    run({"fit", "--config", saved}, app);
    RC_ASSERT(Recorder::built_with == options);
  }));
}

}  // namespace
}  // namespace fulmen::test
