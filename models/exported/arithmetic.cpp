#include <fulmen/models/exported/arithmetic.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace fulmen::detail {
namespace {

double as_number(bool truth) { return truth ? 1 : 0; }

template <class Operation>
double on_bits(std::span<const double> x) {
  constexpr double kLargestExact = 0x1p53;
  const bool are_exact = std::abs(x[0]) <= kLargestExact && std::abs(x[1]) <= kLargestExact;
  if (!are_exact) return NAN;
  return static_cast<double>(Operation()(static_cast<int64_t>(x[0]), static_cast<int64_t>(x[1])));
}

}  // namespace

const Arithmetic* arithmetic_named(std::string_view name) {
  using Numbers = std::span<const double>;
  static const std::map<std::string_view, Arithmetic> kOperations = {
      {"add", {0, [](Numbers x) { return std::accumulate(x.begin(), x.end(), 0.0); }}},
      {"mul",
       {0, [](Numbers x) { return std::accumulate(x.begin(), x.end(), 1.0, std::multiplies()); }}},
      {"max", {0, [](Numbers x) { return std::ranges::max(x); }}},
      {"min", {0, [](Numbers x) { return std::ranges::min(x); }}},
      {"sub", {2, [](Numbers x) { return x[0] - x[1]; }}},
      {"truediv", {2, [](Numbers x) { return x[0] / x[1]; }}},
      {"floordiv", {2, [](Numbers x) { return std::floor(x[0] / x[1]); }}},
      {"mod", {2, [](Numbers x) { return x[0] - std::floor(x[0] / x[1]) * x[1]; }}},
      {"pow", {2, [](Numbers x) { return std::pow(x[0], x[1]); }}},
      {"lshift", {2, [](Numbers x) { return x[0] * std::exp2(x[1]); }}},
      {"rshift", {2, [](Numbers x) { return std::floor(x[0] / std::exp2(x[1])); }}},
      {"eq", {2, [](Numbers x) { return as_number(x[0] == x[1]); }}},
      {"ne", {2, [](Numbers x) { return as_number(x[0] != x[1]); }}},
      {"lt", {2, [](Numbers x) { return as_number(x[0] < x[1]); }}},
      {"le", {2, [](Numbers x) { return as_number(x[0] <= x[1]); }}},
      {"gt", {2, [](Numbers x) { return as_number(x[0] > x[1]); }}},
      {"ge", {2, [](Numbers x) { return as_number(x[0] >= x[1]); }}},
      {"and", {2, [](Numbers x) { return x[0] != 0 ? x[1] : x[0]; }}},
      {"or", {2, [](Numbers x) { return x[0] != 0 ? x[0] : x[1]; }}},
      {"and_", {2, on_bits<std::bit_and<>>}},
      {"or_", {2, on_bits<std::bit_or<>>}},
      {"xor", {2, on_bits<std::bit_xor<>>}},
      {"ite", {3, [](Numbers x) { return x[0] != 0 ? x[1] : x[2]; }}},
      {"not", {1, [](Numbers x) { return as_number(x[0] == 0); }}},
      {"neg", {1, [](Numbers x) { return -x[0]; }}},
      {"pos", {1, [](Numbers x) { return x[0]; }}},
      {"abs", {1, [](Numbers x) { return std::abs(x[0]); }}},
      {"sqrt", {1, [](Numbers x) { return std::sqrt(x[0]); }}},
      {"log2", {1, [](Numbers x) { return std::log2(x[0]); }}},
      {"floor", {1, [](Numbers x) { return std::floor(x[0]); }}},
      {"ceil", {1, [](Numbers x) { return std::ceil(x[0]); }}},
      {"round", {1, [](Numbers x) { return std::nearbyint(x[0]); }}},
      {"trunc", {1, [](Numbers x) { return std::trunc(x[0]); }}}};
  // PyTorch's and SymPy's names for the same.
  static const std::map<std::string_view, std::string_view> kSynonyms = {
      {"sum", "add"}, {"int", "trunc"}, {"float", "pos"},     {"Integer", "pos"},
      {"Add", "add"}, {"Mul", "mul"},   {"Max", "max"},       {"Min", "min"},
      {"Pow", "pow"}, {"Mod", "mod"},   {"PythonMod", "mod"}, {"FloorDiv", "floordiv"}};
  name.remove_prefix(name.rfind('.') + 1);
  if (name.starts_with('_')) name.remove_prefix(1);
  if (name.starts_with("sym_")) name.remove_prefix(4);
  if (const auto synonym = kSynonyms.find(name); synonym != kSynonyms.end()) name = synonym->second;
  const auto found = kOperations.find(name);
  return found != kOperations.end() ? &found->second : nullptr;
}

}  // namespace fulmen::detail
