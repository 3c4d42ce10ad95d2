#include <fulmen/core/files.h>
#include <fulmen/data/text_corpus.h>

#include <algorithm>
#include <fnmatch.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

bool is_left_out(const fs::path& relative, const std::vector<std::string>& exclude) {
  const std::string name = relative.filename().string();
  return name.starts_with('.') || std::ranges::any_of(exclude, [&](std::string pattern) {
           if (pattern.ends_with('/')) pattern.pop_back();
           return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
                  fnmatch(pattern.c_str(), relative.c_str(), 0) == 0;
         });
}

std::vector<fs::path> files_under(const fs::path& folder, const std::vector<std::string>& exclude) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (is_left_out(entry->path().lexically_relative(folder), exclude)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

// The same test as git's.
bool is_binary(std::string_view bytes) {
  return bytes.substr(0, 8000).find('\0') != std::string::npos;
}

}  // namespace

TextCorpus::TextCorpus(const fs::path& path, const std::vector<std::string>& exclude) {
  if (!fs::is_directory(path)) {
    bytes_ = read_file(path);
    return;
  }
  for (const fs::path& file : files_under(path, exclude)) {
    if (const std::string bytes = read_file(file); !is_binary(bytes)) bytes_ += bytes;
  }
}

void TextCorpus::read(int64_t offset, std::span<int64_t> tokens) const {
  std::ranges::transform(std::string_view(bytes_).substr(offset, tokens.size()), tokens.begin(),
                         [](char byte) { return static_cast<unsigned char>(byte); });
}

}  // namespace fulmen::detail
