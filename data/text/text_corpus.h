#pragma once

#include <fulmen/core/mapped_file.h>
#include <fulmen/data/text/token_source.h>

#include <memory>
#include <vector>

namespace fulmen::detail {

/// The text of one file, or of the text files under a folder, end to end in order of their paths,
/// as UTF-8 with line feeds. Beyond the first few megabytes, files are mapped and not read.
class TextCorpus : public TokenSource {
 public:
  /// In a folder, hidden files, binary files and run folders are left out, as is whatever matches a
  /// pattern in `exclude` by its name or by its path from the folder.
  TextCorpus(const std::filesystem::path& path, const std::vector<std::string>& exclude);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const override { return size_; }
  /// Each byte is a token.
  void read(int64_t offset, std::span<int64_t> tokens) const override;

 private:
  struct Piece {
    enum class Place : uint8_t { memory, converted, own_file };

    Place place;
    /// In the corpus, and in the place.
    int64_t start;
    size_t offset;
    size_t size;
    std::string path;
    /// Null once the process's share of mappings is used up; the file is then mapped for each read.
    std::unique_ptr<MappedFile> mapping;
  };

  /// False if it is binary, and so left out.
  bool add(const std::filesystem::path& file);
  void add_converted(const std::filesystem::path& file);
  void add_piece(Piece::Place place, size_t offset, size_t size, const std::filesystem::path& file);
  std::string_view bytes_in(const Piece& piece, std::unique_ptr<MappedFile>& temporary) const;

  std::filesystem::path path_;
  std::vector<Piece> pieces_;
  int64_t size_ = 0;
  size_t mappings_ = 0;
  /// Small files, which may then be edited while the run goes on.
  std::string memory_;
  /// A nameless temporary file, with the text of the large files that had to be decoded.
  Descriptor converted_file_;
  size_t converted_size_ = 0;
  std::unique_ptr<MappedFile> converted_;
};

}  // namespace fulmen::detail
