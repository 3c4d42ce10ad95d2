#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <fulmen/core/formats/safetensors.h>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {
namespace {

TEST(Safetensors, KeepsEveryKindOfState) {
  State state;
  for (const auto type :
       {at::kBool, at::kByte, at::kInt, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    state.set_tensor(c10::toString(type), at::arange(15).view({3, 5}).to(type).t());
  }
  state.set_tensor("empty", at::zeros({0, 4}));
  state.set_integer("big", std::numeric_limits<int64_t>::max());
  state.set_number("infinite", std::numeric_limits<double>::infinity());
  state.set_text("a \"name\"", "line\n\u00E9");
  const TempDir folder;
  write_safetensors(folder / "s", state);
  const State read = read_safetensors(folder / "s");
  EXPECT_EQ(read.texts(), state.texts());
  EXPECT_EQ(read.tensors().size(), state.tensors().size());
  for (const auto& [name, tensor] : state.tensors()) {
    EXPECT_TRUE(read.tensor(name).dtype() == tensor.dtype() && read.tensor(name).equal(tensor))
        << name;
  }
}

TEST(Safetensors, RefusesAFileCutAtAnyByte) {
  const TempDir folder;
  State state;
  state.set_tensor("x", at::arange(4));
  write_safetensors(folder / "whole", state);
  const std::string whole = read_text(folder / "whole");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(
        error_of<InputError>([&] { read_safetensors(folder.write("cut", whole.substr(0, size))); }),
        HasSubstr("cut: cannot be read as safetensors"))
        << size;
  }
}

TEST(State, NamesWhatIsMissingInFull) {
  EXPECT_THAT(error_of<InputError>([] { State().part("a").part("b").integer("c"); }),
              HasSubstr("no 'a.b.c'"));
}

}  // namespace
}  // namespace fulmen::test
