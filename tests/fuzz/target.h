#pragma once

#include <fulmen/core/error.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sys/mman.h>

namespace fulmen::fuzz {

/// Each target defines this. Throwing anything but InputError is a finding.
void try_input(const std::string& bytes);

inline void require(bool holds) {
  if (!holds) std::abort();
}

/// The path of a file in memory, which now holds the bytes.
inline std::string as_file(const std::string& bytes) {
  static const std::string kPath = "/proc/self/fd/" + std::to_string(memfd_create("input", 0));
  std::ofstream(kPath, std::ios::binary) << bytes;
  return kPath;
}

}  // namespace fulmen::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): each target is a program of one file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    fulmen::fuzz::try_input(std::string(data, data + size));
  } catch (const fulmen::InputError&) {
    return 0;
  }
  return 0;
}
