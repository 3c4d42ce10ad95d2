#include <fulmen/models/exported/exported_network.h>

#include <caffe2/serialize/inline_container.h>

#include "target.h"

// LibTorch's zip reader leaks its index when it refuses a file.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer looks for this name.
extern "C" const char* __lsan_default_suppressions() { return "leak:mz_zip_reader_"; }

namespace {

// A change to a zip file mostly ends at its checksums. So an input may also be the records
// themselves: names and contents in turn, each followed by this.
constexpr std::string_view kSeparator = "<record>";

std::string zipped(std::string_view rest) {
  std::map<std::string, std::string_view> records;
  const auto next = [&] {
    const std::string_view part = rest.substr(0, rest.find(kSeparator));
    rest.remove_prefix(std::min(rest.size(), part.size() + kSeparator.size()));
    return part;
  };
  while (!rest.empty()) {
    std::string name(next().substr(0, 100));
    std::erase_if(name, [](unsigned char letter) { return std::isgraph(letter) == 0; });
    records[name + (name.empty() || name.ends_with('/') ? "_" : "")] = next();
  }
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* part, size_t size) {
    file.append(static_cast<const char*>(part), size);
    return size;
  });
  for (const auto& [name, content] : records)
    writer.writeRecord(name, content.data(), content.size());
  writer.writeEndOfFile();
  return file;
}

}  // namespace

void fulmen::fuzz::try_input(const std::string& bytes) {
  const ExportedNetwork network(as_file(bytes.starts_with("PK") ? bytes : zipped(bytes)));
}
