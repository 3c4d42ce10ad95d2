#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/core/formats/zip_reader.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/state.h>

namespace fulmen::detail {

/// What `torch.export.save` writes: a zip file with graphs as JSON, and their tensors as plain
/// bytes. Its pickles are never read. The functions throw the bare cause; see `with_archive`.
class Archive {
 public:
  explicit Archive(std::string_view file, const MappedFile* mapping = nullptr);

  bool has_record(const std::string& name) const { return zip_.contains(name); }
  Json json(const std::string& record);
  Json program(const std::string& name);
  /// The program's `state_dict`. Tied names give one tensor, in all programs. Those that were
  /// trained in Python require gradients.
  State weights(const std::string& program);
  State constants(const std::string& program);

  /// The records in a folder, by their names there.
  std::map<std::string, std::string> files_in(const std::string& folder);
  /// See ZipReader.
  void borrow_from(std::shared_ptr<const MappedFile> file) { zip_.borrow_from(std::move(file)); }

  /// The bytes of the file, with what has been written to its tensors since they were read.
  std::string bytes();

 private:
  State tensors(const std::string& folder, const std::string& config);

  ZipReader zip_;
  /// By record, type, sizes, strides and offset, so that tied names give one tensor.
  std::map<std::string, at::Tensor> tensors_;
};

/// Whatever goes wrong in `use` becomes an InputError that names the file. With `borrows`, large
/// tensors stay in the file.
void with_archive(const std::filesystem::path& path, const std::function<void(Archive&)>& use,
                  bool borrows = false);

/// Writes a copy of the archive at `source` that holds these weights.
void write_archive_with_weights(const std::filesystem::path& source, const State& weights,
                                const std::filesystem::path& output);

/// The dtype that an archive's number stands for.
at::ScalarType scalar_type_in(const Json& number);

}  // namespace fulmen::detail
