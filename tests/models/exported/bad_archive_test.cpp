#include <fulmen/models/exported/exported.h>

#include "support/archives.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using nlohmann::json;

std::string refusal_of_archive(const fs::path& path) {
  return error_of<InputError>([&] { ExportedNetwork{path}; });
}

std::string refusal_after(const std::function<void(json&)>& edit,
                          const std::string& record = "models/model.json") {
  const TempDir folder;
  return refusal_of_archive(edited_archive(folder, "classifier", edit, record));
}

json& nodes_of(json& program) { return program["graph_module"]["graph"]["nodes"]; }

TEST(BadArchive, ListsAllOperatorsThatAreMissingOrDoMoreThanCompute) {
  const std::vector<std::string> targets = {
      "torch.ops.aten._print.default", "torch.ops.aten.from_file.default",
      "torch.ops.aten.no_such.default", "torch.ops.mine.kernel.default", "os.system"};
  const std::string message = refusal_after([&](json& program) {
    for (size_t index = 0; index < targets.size(); ++index)
      nodes_of(program)[index]["target"] = targets[index];
  });
  for (const std::string& target : targets) EXPECT_THAT(message, HasSubstr(target));
}

TEST(BadArchive, RefusesPicklesAndANewerSchema) {
  const std::string weights = "data/weights/model_weights_config.json";
  EXPECT_THAT(
      refusal_after([](json& all) { all["config"]["head.bias"]["use_pickle"] = true; }, weights),
      HasSubstr("'head.bias' is a pickled Python object"));
  EXPECT_THAT(
      refusal_after(
          [](json& all) { all["config"]["head.bias"]["tensor_meta"]["sizes"][0]["as_int"] = 4; },
          weights),
      HasSubstr("a tensor in it is damaged. Copy it again"));
  EXPECT_THAT(refusal_after([](json& program) { program["schema_version"]["major"] = 9; }),
              HasSubstr("has schema version 9.20, and this fulmen knows 8.20. Update fulmen"));
}

TEST(BadArchive, RefusesArgumentsThatDoNotFitTheirOperator) {
  const auto with_first_argument = [](const json& argument) {
    return refusal_after(
        [&](json& program) { nodes_of(program)[0]["inputs"][0]["arg"] = argument; });
  };
  EXPECT_THAT(with_first_argument({{"as_tensor", {{"name", "nowhere"}}}}),
              HasSubstr("reads 'nowhere'"));
  EXPECT_THAT(with_first_argument({{"as_string", "text"}}), HasSubstr("as_string for Tensor"));
  EXPECT_THAT(with_first_argument(7), HasSubstr("its graph is damaged"));
}

TEST(BadArchive, RefusesGraphsThatAreNestedTooDeep) {
  const auto nested = [](int depth) {
    return refusal_after([&](json& program) {
      json graph = {
          {"inputs", json::array()}, {"outputs", json::array()}, {"nodes", json::array()}};
      for (int level = 0; level < depth; ++level) {
        json node = json::parse(R"({"target": "torch.ops.higher_order.wrap_with_set_grad_enabled",
            "inputs": [{"arg": {"as_bool": true}}, {"arg": {}}], "outputs": [], "metadata": {}})");
        node["inputs"][1]["arg"]["as_graph"]["graph"] = graph;
        graph["nodes"] = json::array({node});
      }
      nodes_of(program).push_back(graph["nodes"][0]);
    });
  };
  EXPECT_EQ(nested(32), "(no error)");
  EXPECT_THAT(nested(33), HasSubstr("nested more than 32 levels deep"));
}

TEST(BadArchive, TellsDamagedAndOtherFilesApart) {
  const TempDir folder;
  std::string bytes = read_text(archive_path("classifier"));
  EXPECT_THAT(refusal_of_archive(folder.write("cut.pt2", bytes.substr(0, bytes.size() / 2))),
              AllOf(HasSubstr("cut.pt2: it is damaged"), HasSubstr("export the model again")));
  EXPECT_THAT(refusal_of_archive(folder.write("empty.pt2", "")),
              HasSubstr("not an archive of torch.export"));
  bytes[bytes.find("weight_0") + 20] ^= 1;
  EXPECT_THAT(refusal_of_archive(folder.write("flipped.pt2", bytes)),
              HasSubstr("does not match its checksum"));
  EXPECT_THAT(refusal_of_archive(source_path("tests/reference/torch_files/state_dict.pt")),
              HasSubstr("a file of torch.save"));
}

TEST(BadBatch, IsRefusedWithTheTensorAndWhatTheGraphNeeds) {
  const TempDir folder;
  ExportedNetwork network(edited_archive(folder, "classifier", [](json& program) {
    program["guards_code"] = {"(L['x'].size()[0] % 3) != 0 and max(1, L['x'].size()[1] // 2) == 2"};
    for (json& range : program["range_constraints"]) range["max_val"] = 8;
  }));
  const auto refusal = [&](at::IntArrayRef shape, int64_t labels,
                           at::ScalarType type = at::kFloat) {
    return error_of<InputError>([&] {
      network.forward({{"x", at::ones(shape, type)}, {"y", at::zeros({labels}, at::kLong)}});
    });
  };
  EXPECT_EQ(refusal({4, 4}, 4, at::kDouble), "(no error)");
  EXPECT_THAT(refusal({4, 5}, 4),
              HasSubstr("'x' is [4, 5], and the graph needs the size of dimension 1 to be 4"));
  EXPECT_THAT(refusal({4}, 4), HasSubstr("had 2 dimensions"));
  EXPECT_THAT(refusal({4, 4}, 5),
              HasSubstr("'y' is [5], and the graph needs the size of dimension 0 to be 4"));
  EXPECT_THAT(refusal({10, 4}, 10), HasSubstr("to be at most 8"));
  EXPECT_THAT(refusal({6, 4}, 6), HasSubstr("holds only where (L['x'].size()[0] % 3) != 0"));
  EXPECT_THAT(refusal({4, 4}, 4, at::kLong),
              HasSubstr("'x' is int64 in the batch, and was float32"));
}

TEST(BadBatch, AShortLastOneIsRefusedBeforeTheFirstStep) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("fixed_batch"));
  const Result result = run_in(folder, "fit", config);
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, AllOf(HasSubstr("an epoch's last batch"), HasSubstr("'x' is [5, 4]"),
                                HasSubstr("dynamic_shapes")));
  EXPECT_THAT(run_in(folder, "fit", config, {"--data.drop_last=true"}).err,
              HasSubstr("last batch of the validation data"));
  EXPECT_THAT(run_in(folder, "fit", config, {"--model.allow_baked_mode=false"}).err,
              HasSubstr("exported in eval mode"));
  EXPECT_TRUE(
      succeeded(run_in(folder, "fit", config, {"--data.drop_last=true", "--data.val=null"})));
}

TEST(BadBatch, IsAnyWhoseGuardIsFalseOrCannotBeEvaluated) {
  const TempDir folder;
  const auto run_where = [&](const std::string& guard) {
    ExportedNetwork(edited_archive(folder, "classifier", [&](json& program) {
      program["guards_code"] = {guard};
    })).forward(archive_batch());
  };
  // The batch has 5 rows.
  run_where("-L['x'].size()[0] & 7 == 3 and L['x'].size()[0] << 1 | 1 == 11");
  EXPECT_THAT(error_of<InputError>([&] { run_where("L['x'].size()[0] & 2"); }),
              HasSubstr("and the batch has x [5, 4]"));
  EXPECT_THAT(error_of<InputError>([&] { run_where("unknown(L['x'].size()[0])"); }),
              HasSubstr("which fulmen cannot evaluate"));
}

TEST(BadBatch, IsOneOfASingleRowWhileABatchNormTrains) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  // The last of the 23 rows is a batch by itself.
  const Result result = run_in(folder, "fit", config, {"--data.batch_size=11"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, AllOf(HasSubstr("a batch of one row"), HasSubstr("drop_last")));
  EXPECT_TRUE(
      succeeded(run_in(folder, "fit", config, {"--data.batch_size=11", "--data.drop_last=true"})));
}

TEST(BadBatch, GetsLibTorchsMessageWithOneFullStop) {
  const Batch batch = {{"x", archive_batch()["x"]}, {"y", at::full({5}, 7, at::kLong)}};
  EXPECT_THAT(
      error_of<InputError>([&] { ExportedNetwork(archive_path("classifier")).forward(batch); }),
      HasSubstr("Target 7 is out of bounds. Check that"));
}

}  // namespace
}  // namespace fulmen::test
