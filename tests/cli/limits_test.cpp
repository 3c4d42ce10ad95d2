#include <fulmen/trainer/callback.h>

#include <sys/sysinfo.h>

#include "support/data_files.h"
#include "support/process.h"

namespace fulmen::test {
namespace {

// AddressSanitizer reserves terabytes, so it cannot start under a cap on memory.
#ifdef __SANITIZE_ADDRESS__
constexpr const char* kCaps = "ulimit -t 120";
#elif defined(FULMEN_CUDA)
// CUDA's libraries count too.
constexpr const char* kCaps = "ulimit -t 10 && ulimit -d 1000000 && export OMP_NUM_THREADS=1";
#else
constexpr const char* kCaps = "ulimit -t 10 && ulimit -d 600000 && export OMP_NUM_THREADS=1";
#endif

std::string repeated(const std::string& text, size_t count) {
  std::string all;
  for (size_t done = 0; done < count; ++done) all += text;
  return all;
}

class UnderCaps : public testing::Test {
 protected:
  Result fit_with(const std::vector<std::string>& more) const {
    std::vector<std::string> words = {"fit", "--config", mlp_config(), "--trainer.default_root_dir",
                                      folder.path()};
    words.insert(words.end(), more.begin(), more.end());
    return Process(words, kCaps).wait();
  }
  void expect_refused(const std::string& option, const fs::path& file,
                      const std::string& cause) const {
    const Result result = fit_with({option, file});
    EXPECT_EQ(result.status, 2) << cause;
    EXPECT_THAT(result.err, AllOf(HasSubstr(file.filename().string()), HasSubstr(cause)));
  }
  void expect_config_refused(const std::string& text, const std::string& cause) const {
    expect_refused("--config", folder.write("big.yaml", text), cause);
  }
  void expect_header_refused(const std::string& header, const std::string& cause,
                             const std::string& body = "") const {
    const auto size = std::bit_cast<std::array<char, 8>>(header.size());
    expect_refused("--weights_path",
                   folder.write("big.safetensors", std::string(size.data(), 8) + header + body),
                   cause);
  }

  TempDir folder;
};

TEST_F(UnderCaps, AnOrdinaryRunFits) { EXPECT_TRUE(succeeded(fit_with({}))); }

TEST_F(UnderCaps, AConfigPastALimitIsRefused) {
  const fs::path huge = folder.write("huge.yaml", "");
  fs::resize_file(huge, uintmax_t{8} << 30U);
  expect_refused("--config", huge, "the limit is 1048576 bytes");
  expect_config_refused("a: " + repeated("[", 400'000) + repeated("]", 400'000),
                        "limit of 64 levels");
  expect_config_refused("a: [" + repeated("0,", 500'000) + "]", "limit of 20000 values");
  expect_config_refused(
      "a: &a " + repeated("x", 500'000) + "\nb: [" + repeated("*a,", 19'000) + "]",
      "aliases expanded");
  std::string laughs = "a0: &a0 [x]\n";
  std::string chain = laughs;
  for (int level = 1; level < 99; ++level) {
    const std::string start = "a" + std::to_string(level) + ": &a" + std::to_string(level) + " [";
    const std::string alias = "*a" + std::to_string(level - 1) + ",";
    laughs += start + repeated(alias, 9) + "]\n";
    chain += start + alias + "]\n";
  }
  expect_config_refused(laughs, "aliases expanded");
  expect_config_refused(chain, "limit of 64 levels");
}

TEST_F(UnderCaps, AHeaderPastALimitIsRefused) {
  const fs::path huge = folder.write("huge.safetensors", std::string("\0\0\0\0\1\0\0\0{", 9));
  fs::resize_file(huge, uintmax_t{8} << 30U);
  expect_refused("--weights_path", huge, "the limit is 100000000");
  expect_header_refused(R"({"a":)" + std::string(50'000'000, '['), "header is damaged");
  expect_header_refused(
      R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})",
      "does not fit");
  std::string shared = "{";
  for (int copy = 0; copy < 10'000; ++copy)
    shared += '"' + std::to_string(copy) +
              R"(":{"dtype":"U8","shape":[1000000],"data_offsets":[0,1000000]},)";
  shared.back() = '}';
  expect_header_refused(shared, "overlap", std::string(1'000'000, 'x'));
}

TEST_F(UnderCaps, AModelTooLargeIsAMessage) {
  std::vector<std::string> sizes = {"[49, 1000000, 1000000, 10]", "[49, 4000000000000000000, 10]"};
#ifndef __SANITIZE_ADDRESS__
  sizes.emplace_back("[49, 20000, 20000, 10]");
#endif
  for (const std::string& too_large : sizes) {
    const Result result = fit_with({"--weights_path=null", "--model.sizes", too_large});
    EXPECT_EQ(result.status, 1) << too_large;
    EXPECT_THAT(result.err, AllOf(HasSubstr("out of memory"), HasSubstr("Use a smaller model")));
  }
}

// The system would grant it, and kill the process once it is used.
TEST(Memory, ATensorAsLargeAsTheMachineIsRefused) {
  struct Greedy : Callback {
    void on_fit_start(Context& /*context*/) override {
      struct sysinfo machine{};
      sysinfo(&machine);
      at::empty({static_cast<int64_t>((machine.totalram + machine.totalswap) * machine.mem_unit)},
                at::kByte);
    }
  };
  const Result result = run_in(TempDir(), "fit", mlp_config(), {"--trainer.callbacks=Greedy"},
                               App().add<Greedy>("Greedy"));
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("out of memory: the run needs at least"));
}

}  // namespace
}  // namespace fulmen::test
