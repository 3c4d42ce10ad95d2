#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/core/text.h>
#include <fulmen/data/text/text_corpus.h>

#include <algorithm>
#include <cstring>
#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMemoryBudget = size_t{4} << 20U;
// Linux gives a process 65,530.
constexpr size_t kMaxMappings = 20'000;
// A large file is judged by its start, as in git.
constexpr size_t kStartBytes = 8000;
// What a folder's text may be hidden in.
constexpr std::string_view kCompressedEndings[] = {".bz2", ".gz", ".xz", ".zip", ".zst"};

// Or a run would train on its own logs when it resumes.
bool is_run_folder(const fs::path& path) {
  return path.filename().string().starts_with("version_") &&
         (fs::exists(path / "metrics.csv") || fs::exists(path / "config.yaml"));
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return *path.lexically_relative(folder).begin() != "..";
}

std::vector<fs::path> files_under(const fs::path& folder, std::vector<std::string> exclude) try {
  for (std::string& pattern : exclude) {
    if (pattern.ends_with('/')) pattern.pop_back();
  }
  NamePatterns excluded(exclude);
  std::vector<fs::path> files;
  std::vector<fs::path> covered = {fs::canonical(folder)};
  // In the order of the names, so that the same one of two links is followed on every machine.
  for (std::set<fs::path> open = {folder}; !open.empty();) {
    const fs::path path = open.extract(open.begin()).value();
    const std::string name = path.filename();
    if (path != folder) {
      const bool by_name = excluded.matches(name);
      const bool by_path = excluded.matches(path.lexically_relative(folder));
      if (by_name || by_path || name.starts_with('.') || is_run_folder(path)) continue;
    }
    std::error_code broken;
    const fs::file_status status = fs::status(path, broken);
    if (fs::is_regular_file(status)) files.push_back(path);
    if (broken) {
      throw InputError(
          printable(fmt::format("{}: cannot be read: {}. Mend it, or list it in data.exclude.",
                                path.string(), broken.message())));
    }
    if (!fs::is_directory(status)) continue;
    if (path != folder && fs::is_symlink(path)) {
      const fs::path target = fs::canonical(path);
      if (std::ranges::any_of(covered, [&](const fs::path& other) {
            return lies_in(target, other) || lies_in(other, target);
          })) {
        warn(printable(path.string() + " is left out: it links to text that is read already."));
        continue;
      }
      covered.push_back(target);
    }
    open.insert(fs::directory_iterator(path), fs::directory_iterator());
  }
  excluded.refuse_unmatched("data.exclude", "nothing in " + folder.string());
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError(fmt::format(
      "{}: cannot list all of this folder: {}. Check the permissions, or use 'exclude'.",
      folder.string(), error.code().message()));
}

bool is_binary(std::string_view bytes) {
  return !is_wide_text(bytes) && bytes.substr(0, kStartBytes).find('\0') != std::string::npos;
}

[[noreturn]] void refuse_binary(const fs::path& file, std::string_view more_advice) {
  throw InputError(printable(fmt::format("{}: is not text. If it is compressed, unpack it first{}.",
                                         file.string(), more_advice)));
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
    std::vector<fs::path> binary;
    for (const fs::path& file : files_under(path, exclude)) {
      if (add(file)) continue;
      if (std::ranges::count(kCompressedEndings, lowercase(file.extension().string())) > 0)
        refuse_binary(file, ", or list it in data.exclude");
      binary.push_back(file);
    }
    if (!binary.empty()) {
      note(printable(fmt::format("note: {} file(s) are not text, and are left out, such as {}",
                                 binary.size(), binary.front().string())));
    }
  } else {
    if (!exclude.empty()) note("note: data.path is one file, so data.exclude is not used.");
    if (!add(path)) refuse_binary(path, "");
  }
  if (converted_size_ > 0)
    converted_ = std::make_unique<MappedFile>(converted_file_, MappedFile::Access::scattered);
}

bool TextCorpus::add(const fs::path& file) {
  std::error_code no_size;
  const size_t size = fs::file_size(file, no_size);
  const bool in_memory = no_size || memory_.size() + size <= kMemoryBudget;
  const std::string bytes = read_file(file, in_memory ? std::string::npos : kStartBytes);
  if (is_binary(bytes)) return false;

  if (in_memory) {
    const size_t offset = memory_.size();
    memory_ += decoded_text(bytes, file.string());
    add_piece(Piece::Place::memory, offset, memory_.size() - offset, {});
  } else if (!is_plain_text(bytes)) {
    add_converted(file);
  } else if (size > 0) {
    add_piece(Piece::Place::own_file, 0, size, fs::absolute(file));
    if (++mappings_ <= kMaxMappings)
      pieces_.back().mapping = std::make_unique<MappedFile>(file, MappedFile::Access::scattered);
  }
  return true;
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
