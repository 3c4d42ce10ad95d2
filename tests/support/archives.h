#pragma once

#include <ATen/ops/arange.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/data/batch.h>
#include <nlohmann/json.hpp>

#include <caffe2/serialize/inline_container.h>

#include "support/program.h"

// The archives that `make_archives.py` has written.
namespace fulmen::test {

inline fs::path archive_path(const std::string& name) {
  return source_path("tests/reference/archives/" + name + ".pt2");
}

/// The batch "x" and "y", and what PyTorch gets from it.
inline State expected_of_archives() {
  return read_safetensors(source_path("tests/reference/archives/expected.safetensors"));
}

inline Batch archive_batch() {
  const State expected = expected_of_archives();
  return {{"x", expected.tensor("x")}, {"y", expected.tensor("y")}};
}

/// A copy of an archive in which `edit` has changed one of the JSON records.
inline fs::path edited_archive(const TempDir& folder, const std::string& name,
                               const std::function<void(nlohmann::json&)>& edit,
                               const std::string& edited = "models/model.json") {
  const fs::path path = folder / "edited.pt2";
  caffe2::serialize::PyTorchStreamReader reader(archive_path(name).string());
  caffe2::serialize::PyTorchStreamWriter writer(path.string());
  for (const std::string& record : reader.getAllRecords()) {
    if (record.starts_with(".data/") || record == "byteorder") continue;
    const auto [data, size] = reader.getRecord(record);
    std::string bytes(static_cast<const char*>(data.get()), size);
    if (record == edited) {
      auto json = nlohmann::json::parse(bytes);
      edit(json);
      bytes = json.dump();
    }
    writer.writeRecord(record, bytes.data(), bytes.size());
  }
  writer.writeEndOfFile();
  return path;
}

/// A config that trains the archive on 23 rows, in batches of 6.
inline fs::path config_for_archive(const TempDir& folder, const fs::path& archive) {
  State rows;
  rows.set_tensor("x", at::arange(92, at::kFloat).view({23, 4}).square().sin());
  rows.set_tensor("y", rows.tensor("x").narrow(1, 0, 3).argmax(1));
  write_safetensors(folder / "rows.safetensors", rows);
  return folder.write("run.yaml", R"(seed_everything: 1
trainer: {max_epochs: 3, log_every_n_steps: 1, accelerator: )" +
                                      test_accelerator() + R"(, devices: 1}
data:
  class_path: TensorData
  init_args: {train: rows.safetensors, val: rows.safetensors, batch_size: 6}
optimizer: {class_path: AdamW, init_args: {lr: 0.03}}
model: {class_path: Exported, init_args: {path: )" +
                                      archive.string() + ", allow_baked_mode: true}}\n");
}

inline fs::path last_checkpoint(const TempDir& folder, int version = 0) {
  return folder / ("version_" + std::to_string(version)) / "checkpoints/last.safetensors";
}

inline std::vector<double> logged(const TempDir& folder, const std::string& name, int version = 0) {
  return column_of(rows_with(folder / ("version_" + std::to_string(version)) / "metrics.csv", name),
                   name);
}

}  // namespace fulmen::test
