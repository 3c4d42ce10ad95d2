#include <fulmen/core/error.h>
#include <fulmen/optim/step_trap.h>
#include <torch/optim/optimizer.h>

#include <bit>
#include <cstring>

namespace fulmen::detail {
namespace {

const void* const* table_of(const void* object) {
  const void* const* table = nullptr;
  std::memcpy(static_cast<void*>(&table), object, sizeof table);
  return table;
}

void set_table(void* object, const void* const* table) {
  std::memcpy(object, static_cast<const void*>(&table), sizeof table);
}

// It reads past the table's ends, into the linker's other constants.
[[gnu::no_sanitize_address]] void copy_entries(const void* const volatile* from, const void** to,
                                               size_t count) {
  for (size_t index = 0; index < count; ++index) to[index] = from[index];
}

}  // namespace

void refuse_step() {
  throw Error("optimizer.step() was called on an optimizer that fulmen steps. Remove the call.");
}

StepTrap::StepTrap(torch::optim::Optimizer& optimizer, bool& has_stepped)
    : optimizer_(&optimizer), own_table_(table_of(&optimizer)), table_{{}, &has_stepped} {
  copy_entries(own_table_ - kEntriesBefore, table_.entries.data(), table_.entries.size());
  // A pointer to a virtual function starts with its offset in the table, plus 1 on x86.
  const auto offset = std::bit_cast<std::array<size_t, 2>>(&torch::optim::Optimizer::step)[0];
  table_.entries[kEntriesBefore + offset / sizeof(void*)] = reinterpret_cast<const void*>(&spring);
  set_table(optimizer_, &table_.entries[kEntriesBefore]);
}

StepTrap::~StepTrap() { set_table(optimizer_, own_table_); }

// NOLINTBEGIN(performance-unnecessary-value-param): it must have the parameters of `step`.
at::Tensor StepTrap::spring(torch::optim::Optimizer* optimizer,
                            std::function<at::Tensor()> /*closure*/) {
  *reinterpret_cast<const Table*>(table_of(optimizer) - kEntriesBefore)->has_stepped = true;
  refuse_step();
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace fulmen::detail
