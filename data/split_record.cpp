#include <ATen/ops/empty.h>
#include <fulmen/core/error.h>
#include <fulmen/data/split_record.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr const char* kSideNames[] = {"trained", "val", "test"};

}  // namespace

SplitRecord::SplitRecord(const State& state) {
  if (!state.contains(kSideNames[0])) return;
  for (size_t side = 0; side < members_.size(); ++side) {
    members_[side] = state.tensor(kSideNames[side]).contiguous();
    if (members_[side].scalar_type() != at::kLong)
      throw InputError("the checkpoint's record of its samples is damaged. Use another one.");
  }
  fractions = {0, state.number("val_fraction"), state.number("test_fraction")};
  source = state.text("source");
  repeat_by_chance = state.integer("repeat_by_chance") != 0;
  if (state.contains("sequence")) sequence = state.integer("sequence");
}

State SplitRecord::state() const {
  State state;
  if (!members_[0].defined()) return state;
  for (size_t side = 0; side < members_.size(); ++side)
    state.set_tensor(kSideNames[side], members_[side]);
  state.set_number("val_fraction", fractions[1]);
  state.set_number("test_fraction", fractions[2]);
  state.set_text("source", source);
  state.set_integer("repeat_by_chance", repeat_by_chance ? 1 : 0);
  if (sequence) state.set_integer("sequence", *sequence);
  return state;
}

std::span<const uint64_t> SplitRecord::members(Split side) const {
  const at::Tensor& own = members_.at(static_cast<size_t>(side));
  if (!own.defined()) return {};
  return {static_cast<const uint64_t*>(own.const_data_ptr()), static_cast<size_t>(own.numel())};
}

std::vector<Split> SplitRecord::sides_of(std::span<const SortedSample> samples,
                                         Split unknown) const {
  std::vector<Split> sides(samples.size(), unknown);
  for (const Split side : {Split::test, Split::val, Split::train}) {
    const std::span<const uint64_t> known = members(side);
    auto next = known.begin();
    for (size_t index = 0; index < samples.size() && next != known.end(); ++index) {
      while (next != known.end() && *next < samples[index].fingerprint) ++next;
      if (next != known.end() && *next == samples[index].fingerprint) sides[index] = side;
    }
  }
  return sides;
}

void SplitRecord::add(std::span<const SortedSample> samples, std::span<const Split> sides) {
  for (const Split side : {Split::train, Split::val, Split::test}) {
    const std::span<const uint64_t> known = members(side);
    const at::Tensor all = at::empty({std::ssize(known) + std::ranges::count(sides, side)},
                                     at::TensorOptions(at::kLong));
    auto* const begin = static_cast<uint64_t*>(all.data_ptr());
    uint64_t* end = begin;
    const auto append = [&](uint64_t hash) {
      if (end == begin || end[-1] != hash) *end++ = hash;
    };
    auto next = known.begin();
    for (size_t index = 0; index < samples.size(); ++index) {
      const uint64_t hash = samples[index].fingerprint;
      for (; next != known.end() && *next <= hash; ++next) {
        // A held-out sample may change sides, but training cannot be undone.
        if (*next < hash || side == Split::train) append(*next);
      }
      if (sides[index] == side) append(hash);
    }
    std::for_each(next, known.end(), append);
    members_.at(static_cast<size_t>(side)) = all.slice(0, 0, end - begin);
  }
}

}  // namespace fulmen::detail
