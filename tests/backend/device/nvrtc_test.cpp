// NVRTC needs no GPU to compile, so a rehearsal runs this too.
#ifdef FULMEN_CUDA
#include <dlfcn.h>
#include <fstream>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {
namespace {

fs::path loaded_library(const std::string& name) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/" + name) != std::string::npos) return line.substr(line.find('/'));
  }
  return {};
}

TEST(NvrtcOnDevice, OfPyPiCompilesWithItsOwnBuiltins) {
  const fs::path folder = loaded_library("libc10_cuda").parent_path() / "../../nvidia/cu13/lib";
  void* nvrtc = dlopen((folder / "libnvrtc.so.13").c_str(), RTLD_LAZY);
  if (nvrtc == nullptr) GTEST_SKIP() << "This LibTorch is not PyPI's for CUDA 13.";
  const auto call = [&]<class... Types>(const char* name, Types... arguments) {
    return reinterpret_cast<int (*)(Types...)>(dlsym(nvrtc, name))(arguments...);
  };
  void* program = nullptr;
  ASSERT_EQ(call("nvrtcCreateProgram", &program, "__global__ void empty() {}", nullptr, 0, nullptr,
                 nullptr),
            0);
  EXPECT_EQ(call("nvrtcCompileProgram", program, 0, nullptr), 0);
  call("nvrtcDestroyProgram", &program);
  // An installed toolkit would hide the fault by supplying its own.
  EXPECT_EQ(loaded_library("libnvrtc-builtins").parent_path(), fs::canonical(folder));
}

}  // namespace
}  // namespace fulmen::test
#endif
