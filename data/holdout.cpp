#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/built_in_data.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/holdout.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

// The side of a sample that may still be held out.
constexpr Split kOpen = Split::predict;
constexpr const char* kFractionNames[] = {"", "val_fraction", "test_fraction"};

// Not the path itself, which may hold a secret from the environment.
std::string source_of(const Samples& samples) {
  std::error_code absent;
  return fmt::format(
      "{:016x}", fingerprint(std::filesystem::weakly_canonical(samples.source, absent).string()));
}

int64_t sequence_of(const Samples& samples) {
  uint64_t hash = 0;
  for (size_t row = 0; row < samples.strata.size(); ++row)
    hash = mix(mix(hash, samples.fingerprints[row]), samples.strata[row]);
  return static_cast<int64_t>(hash);
}

SplitRows rows_by_side(const Samples& samples, std::span<const SortedSample> sorted,
                       std::span<const Split> sides) {
  std::vector<Split> by_row(samples.strata.size(), kOpen);
  for (size_t index = 0; index < sorted.size(); ++index) by_row[sorted[index].row] = sides[index];
  SplitRows rows;
  for (size_t part = 0; part < rows.size(); ++part)
    rows[part].reserve(std::ranges::count(sides, static_cast<Split>(part)));
  for (int64_t row = 0; const Split side : by_row) {
    if (side != kOpen) rows[static_cast<size_t>(side)].push_back(row);
    ++row;
  }
  return rows;
}

std::vector<Split> sides_in(const SplitRows& rows, std::span<const SortedSample> sorted) {
  std::vector<Split> sides(sorted.size(), Split::train);
  for (size_t index = 0; index < sorted.size(); ++index) {
    for (const size_t part : {1, 2}) {
      if (std::ranges::binary_search(rows[part], int64_t{sorted[index].row}))
        sides[index] = static_cast<Split>(part);
    }
  }
  return sides;
}

// Where training samples have gone and others have come, those may be the same ones, edited.
bool may_hold_edits(const SplitRecord& record, const Samples& samples,
                    std::span<const SortedSample> sorted, std::span<const Split> sides) {
  size_t found = 0;
  for (size_t index = 0; index < sorted.size(); ++index) {
    found += sides[index] == Split::train &&
             (index == 0 || sorted[index].fingerprint != sorted[index - 1].fingerprint);
  }
  return found < record.members(Split::train).size() &&
         (record.source == source_of(samples) || 10 * found > sorted.size());
}

// A score says nothing of a class that it has no sample of.
std::vector<std::array<int64_t, 3>> with_every_class(std::vector<std::array<int64_t, 3>> shares) {
  for (const size_t part : {1, 2}) {
    int64_t total = 0;
    for (const auto& own : shares) total += own[part];
    for (auto& own : shares) {
      if (own[part] > 0 || own[0] < 3 || total < 2 * std::ssize(shares)) continue;
      ++own[part];
      --own[0];
    }
  }
  return shares;
}

// Another version of the file that was split, from which training samples have gone.
bool is_edited_version(const SplitRecord& record, std::span<const Split> sides) {
  const auto trained = std::ssize(record.members(Split::train));
  const auto held_out =
      std::ssize(record.members(Split::val)) + std::ssize(record.members(Split::test));
  const int64_t found = std::ranges::count(sides, Split::train);
  const int64_t found_held_out = std::ssize(sides) - found - std::ranges::count(sides, kOpen);
  return found < trained && 4 * found > trained && 4 * found_held_out > held_out;
}

Fractions fractions_in(const ReleasedOptions& released, const Fractions& present) {
  Fractions fractions{};
  for (const size_t part : {1, 2}) {
    if (released.is_set(part == 1 ? "val" : "test")) continue;
    // Only a table's val_fraction could be unset.
    fractions[part] = released.are_known()
                          ? released.number(kFractionNames[part]).value_or(part == 1 ? 0.1 : 0)
                          : present[part];
  }
  return fractions;
}

}  // namespace

bool had_samples(const State& state, size_t count) {
  return !state.contains("released.samples") ||
         std::cmp_equal(state.integer("released.samples"), count);
}

std::optional<SplitRows> Holdout::resume_split_by_position(const Samples& samples,
                                                           std::span<const SortedSample> sorted,
                                                           const FitsCheckpoint& fits) {
  if (const std::optional<State> saved = std::exchange(released_, std::nullopt)) {
    const ReleasedOptions released(*saved);
    const Fractions fractions = fractions_in(released, options_.fractions);
    const SplitRows rows = split_by_position(samples.strata, fractions, seed_);
    if (fits ? fits(rows[0], *saved) : had_samples(*saved, rows[0].size())) {
      record_.add(sorted, sides_in(rows, sorted));
      record_.fractions = fractions;
      record_.source = source_of(samples);
      record_.sequence = sequence_of(samples);
    } else if (released.had_source(samples.source) && options_.fractions != Fractions() &&
               !options_.allow_overlap) {
      throw InputError(printable(fmt::format(
          "{}: has changed since the checkpoint, whose split goes by the order of the samples. Put "
          "it back as it was, or name samples that were not trained on as data.val. {}",
          samples.source.string(), kOverlapAdvice)));
    }
  }
  if (record_.fractions != options_.fractions || !record_.sequence ||
      record_.sequence != sequence_of(samples))
    return std::nullopt;
  return split_by_position(samples.strata, options_.fractions, seed_);
}

std::vector<Split> Holdout::deal(const Samples& samples,
                                 std::span<const SortedSample> sorted) const {
  const SplitRecord& record = options_.allow_overlap ? SplitRecord() : record_;
  const Fractions& fractions = options_.fractions;
  std::vector<Split> sides = record.sides_of(sorted, kOpen);
  // Exported weights know only what was held out. The rest of the same data was trained on.
  if (record.members(Split::train).empty() && std::ranges::count(sides, kOpen) < std::ssize(sides))
    std::ranges::replace(sides, kOpen, Split::train);
  const bool has_edits = may_hold_edits(record, samples, sorted, sides);
  const int64_t unknown = std::ranges::count(sides, kOpen);
  if (has_edits) std::ranges::replace(sides, kOpen, Split::train);
  const bool has_trained = std::ranges::count(sides, Split::train) > 0;

  std::vector<int64_t> all(std::ranges::max(samples.strata) + 1);
  std::vector<int64_t> added(all.size());
  for (size_t index = 0; index < sorted.size(); ++index) {
    ++all[sorted[index].stratum];
    added[sorted[index].stratum] += sides[index] == kOpen;
  }
  // A split keeps its samples and takes its share of new ones, unless its fraction has changed.
  const auto whole = with_every_class(shares_of(all, fractions));
  auto wanted = shares_of(added, fractions);
  for (const size_t part : {1, 2}) {
    if (fractions[part] == record.fractions[part]) continue;
    std::ranges::replace(sides, static_cast<Split>(part), kOpen);
    for (size_t stratum = 0; stratum < all.size(); ++stratum)
      wanted[stratum][part] = whole[stratum][part];
  }
  hold_out(sorted, std::move(wanted), options_.from_end ? std::nullopt : seed_, kOpen, sides);
  std::ranges::replace(sides, kOpen, Split::train);

  const std::string path = samples.source.string();
  for (const size_t part : {1, 2}) {
    int64_t share = 0;
    for (const auto& own : whole) share += own[part];
    const int64_t got = std::ranges::count(sides, static_cast<Split>(part));
    const std::string option = std::string("data.") + kFractionNames[part];
    if (has_trained && fractions[part] > record.fractions[part] && 10 * got < 9 * share) {
      throw OptionError(
          option,
          printable(fmt::format(
              "is {}, which takes {} samples of {}, but the checkpoint was trained with {}, "
              "and on all but {} of them. Set it back, or train afresh. {}",
              fractions[part], share, path, record.fractions[part], got, kOverlapAdvice)));
    }
    if (has_edits && got == 0 && share > 0 && !record.members(static_cast<Split>(part)).empty()) {
      throw InputError(printable(fmt::format(
          "{}: has none of the samples that the checkpoint held out, and its {} new ones may be "
          "edited training samples. Put it back as it was. Only if none of it was trained on, give "
          "it another name. {}",
          path, unknown, kOverlapAdvice)));
    }
    warn_if_unused(fractions[part] > 0 && got == 0, option,
                   "on so few different samples: it leaves none to score");
  }
  if (has_edits && unknown > 0 && fractions != Fractions()) {
    note(printable(fmt::format(
        "note: {}: {} new sample(s) may be edited training samples, so none of them is held out.",
        path, unknown)));
  }
  return sides;
}

SplitRows Holdout::split(const Samples& samples, const FitsCheckpoint& fits) {
  const bool is_known = record_.source == source_of(samples);
  const bool by_chance = is_known ? record_.repeat_by_chance : samples.repeat_by_chance;
  const std::vector<SortedSample> sorted = sorted_samples(samples, by_chance);
  if (sorted.empty()) return {};
  std::optional<SplitRows> rows = resume_split_by_position(samples, sorted, fits);
  next_record_ = record_;
  next_record_.repeat_by_chance = by_chance;
  if (options_.seed && seed_ && std::cmp_not_equal(*options_.seed, *seed_))
    note("note: data.split_seed applies only to samples that the checkpoint does not know.");
  if (rows) return std::move(*rows);

  if (!options_.from_end) seed_ = options_.seed.value_or(seed_.value_or(global_seed()));
  const std::vector<Split> sides = deal(samples, sorted);
  next_record_.add(sorted, sides);
  next_record_.fractions = options_.fractions;
  next_record_.source = source_of(samples);
  next_record_.sequence.reset();
  return rows_by_side(samples, sorted, sides);
}

std::vector<int64_t> Holdout::rows_to_score(const Samples& samples,
                                            const std::string& option) const {
  const std::vector<SortedSample> sorted = sorted_samples(samples, /*numbers_copies=*/false);
  std::vector<Split> sides = record_.sides_of(sorted, kOpen);
  const int64_t trained = std::ranges::count(sides, Split::train);
  const int64_t unknown = std::ranges::count(sides, kOpen);
  const bool filters = trained > 0 && !options_.allow_overlap && !record_.repeat_by_chance;
  // Whoever names the training data, or a copy with a few corrections, asks for its score.
  const bool is_training_data = trained + unknown == std::ssize(sorted) && 50 * unknown <= trained;
  if (filters && unknown > 0 && is_edited_version(record_, sides)) {
    std::ranges::replace(sides, kOpen, Split::train);
    note(
        printable(fmt::format("note: {}: is a version of the file that was trained on, so only the "
                              "samples that were held out are scored. {}",
                              samples.source.string(), kOverlapAdvice)));
  } else if (filters && is_training_data) {
    warn(
        printable(fmt::format("{} names the samples that are trained on, in {}. Its scores say "
                              "nothing about new samples.",
                              option, samples.source.string())));
  } else if (filters) {
    note(
        printable(fmt::format("note: {}: {} of its {} samples are training samples too, so they "
                              "are not scored. {}",
                              samples.source.string(), trained, sorted.size(), kOverlapAdvice)));
  }
  for (Split& side : sides) {
    if (side != Split::train || !filters || is_training_data) side = Split::val;
  }
  return std::move(rows_by_side(samples, sorted, sides)[1]);
}

State Holdout::state_dict() const {
  State state;
  state.set_part("split", record_.state());
  if (seed_) state.set_integer("split_seed", static_cast<int64_t>(*seed_));
  return state;
}

void Holdout::load_state_dict(const State& state) {
  record_ = SplitRecord(state.part("split"));
  const bool has_seed = !options_.from_end && state.contains("split_seed");
  if (has_seed) seed_ = state.integer("split_seed");
  released_.reset();
  if (state.contains(kReleasedKey) && (has_seed || options_.from_end)) released_ = state;
}

}  // namespace fulmen::detail
