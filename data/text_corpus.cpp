#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/data/text_corpus.h>

#include <algorithm>
#include <cstring>
#include <fnmatch.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMemoryBudget = size_t{4} << 20U;
// Linux gives a process 65,530.
constexpr size_t kMaxMappings = 20'000;
// A large file is judged by its start, as in git.
constexpr size_t kStartBytes = 8000;

bool is_left_out(const fs::path& relative, const std::vector<std::string>& exclude) {
  const std::string name = relative.filename().string();
  return name.starts_with('.') || std::ranges::any_of(exclude, [&](std::string pattern) {
           if (pattern.ends_with('/')) pattern.pop_back();
           return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
                  fnmatch(pattern.c_str(), relative.c_str(), 0) == 0;
         });
}

// Or a run would train on its own logs when it resumes.
bool is_run_folder(const fs::path& path) {
  return path.filename().string().starts_with("version_") &&
         (fs::exists(path / "metrics.csv") || fs::exists(path / "config.yaml"));
}

std::vector<fs::path> files_under(const fs::path& folder,
                                  const std::vector<std::string>& exclude) try {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (is_left_out(entry->path().lexically_relative(folder), exclude) ||
        is_run_folder(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError(fmt::format(
      "{}: cannot list all of this folder: {}. Check the permissions, or use 'exclude'.",
      folder.string(), error.code().message()));
}

bool is_binary(std::string_view bytes) {
  return !is_wide_text(bytes) && bytes.substr(0, kStartBytes).find('\0') != std::string::npos;
}

[[noreturn]] void refuse_conversion(const fs::path& file) {
  const std::string cause = std::strerror(errno);
  throw InputError(
      fmt::format("{}: cannot be converted to UTF-8 with line feeds in a temporary file: {}. "
                  "Convert it yourself, or set TMPDIR to a folder with more room.",
                  file.string(), cause));
}

}  // namespace

TextCorpus::TextCorpus(const fs::path& path, const std::vector<std::string>& exclude)
    : path_(path) {
  if (fs::is_directory(path)) {
    for (const fs::path& file : files_under(path, exclude)) add(file, /*even_if_binary=*/false);
  } else {
    add(path, /*even_if_binary=*/true);
  }
  if (converted_size_ > 0)
    converted_ = std::make_unique<MappedFile>(converted_file_, MappedFile::Access::scattered);
}

void TextCorpus::add(const fs::path& file, bool even_if_binary) {
  std::error_code no_size;
  const size_t size = fs::file_size(file, no_size);
  const bool in_memory = no_size || memory_.size() + size <= kMemoryBudget;
  const std::string bytes = read_file(file, in_memory ? std::string::npos : kStartBytes);
  const bool binary = is_binary(bytes);
  if (binary && !even_if_binary) return;
  if (binary)
    warn(fmt::format("{} does not look like text. If it is compressed, unpack it first.",
                     file.string()));

  if (in_memory) {
    const size_t offset = memory_.size();
    memory_ += binary ? bytes : decoded_text(bytes, file.string());
    add_piece(Piece::Place::memory, offset, memory_.size() - offset, {});
  } else if (!binary && !is_plain_text(bytes)) {
    add_converted(file);
  } else if (size > 0) {
    add_piece(Piece::Place::own_file, 0, size, fs::absolute(file));
    if (++mappings_ <= kMaxMappings)
      pieces_.back().mapping = std::make_unique<MappedFile>(file, MappedFile::Access::scattered);
  }
}

void TextCorpus::add_converted(const fs::path& file) {
  if (!converted_file_.is_open()) converted_file_ = Descriptor::temporary();
  if (!converted_file_.is_open()) refuse_conversion(file);
  const size_t offset = converted_size_;
  decode_text(MappedFile(file).bytes(), file.string(), [&](std::string_view text) {
    if (!converted_file_.write_all(text)) refuse_conversion(file);
    converted_size_ += text.size();
  });
  add_piece(Piece::Place::converted, offset, converted_size_ - offset, {});
}

void TextCorpus::add_piece(Piece::Place place, size_t offset, size_t size, const fs::path& file) {
  if (size > 0) pieces_.push_back({place, size_, offset, size, file.string()});
  size_ += static_cast<int64_t>(size);
}

std::string_view TextCorpus::bytes_in(const Piece& piece,
                                      std::unique_ptr<MappedFile>& temporary) const {
  if (piece.place == Piece::Place::memory) return memory_;
  if (piece.place == Piece::Place::converted) return converted_->bytes();
  if (!piece.mapping)
    temporary = std::make_unique<MappedFile>(piece.path, MappedFile::Access::scattered);
  const std::string_view bytes = (piece.mapping ? piece.mapping : temporary)->bytes();
  // Touching a mapping past its file's end would kill the process.
  std::error_code removed;
  if (std::min<size_t>(bytes.size(), fs::file_size(piece.path, removed)) < piece.size) {
    throw InputError(fmt::format(
        "{}: has become shorter while the run reads it. Put it back, and resume.", piece.path));
  }
  return bytes;
}

void TextCorpus::read(int64_t offset, std::span<int64_t> tokens) const {
  for (auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::start) - 1;
       !tokens.empty(); ++piece) {
    std::unique_ptr<MappedFile> temporary;
    const std::string_view part = bytes_in(*piece, temporary)
                                      .substr(piece->offset, piece->size)
                                      .substr(offset - piece->start, tokens.size());
    std::ranges::transform(part, tokens.begin(),
                           [](char byte) { return static_cast<unsigned char>(byte); });
    tokens = tokens.subspan(part.size());
    offset += std::ssize(part);
  }
}

}  // namespace fulmen::detail
