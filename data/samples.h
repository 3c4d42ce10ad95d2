#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>

// Samples in memory, as a Predictor takes them.
namespace fulmen {

/// A number or a text. NaN and `std::nullopt` are missing values.
struct Cell {
  // NOLINTBEGIN(google-explicit-constructor): `{"mass", 3500}` should just work.
  Cell(std::nullopt_t /*missing*/ = std::nullopt) {}
  Cell(std::string text) : value(std::move(text)) {}
  Cell(std::string_view text) : value(std::string(text)) {}
  Cell(const char* text) : Cell(text != nullptr ? Cell(std::string(text)) : Cell()) {}
  Cell(char letter) : value(std::string(1, letter)) {}
  /// As it is written: 0.1f is 0.1, and not 0.10000000149.
  Cell(float number);
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Cell(Number number) : value(static_cast<double>(number)) {}
  template <class T>
  Cell(const std::optional<T>& maybe) : Cell(maybe ? Cell(*maybe) : Cell()) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<std::monostate, double, std::string> value;
};

/// A table's row, by the names of its columns: `Row{{"island", "Dream"}, {"mass", 3500}}`.
using Row = std::map<std::string, Cell>;

/// The bytes of a JPEG, PNG or WebP file. Or pixels, as a uint8 tensor of
/// [height, width], [height, width, channels] or [channels, height, width], in the order RGB. It
/// keeps a copy, so you may reuse your buffer.
struct Picture {
  // NOLINTBEGIN(google-explicit-constructor)
  Picture(const at::Tensor& pixels) : value(pixels.defined() ? pixels.clone() : pixels) {}
  template <std::ranges::contiguous_range Bytes>
    requires(sizeof(std::ranges::range_value_t<Bytes>) == 1)
  Picture(const Bytes& file)
      : value(std::string(reinterpret_cast<const char*>(std::data(file)), std::size(file))) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<std::string, at::Tensor> value;
};

namespace detail {

/// As [height, width, 1 or 3] on the CPU, without alpha. Throws InputError with the bare cause.
at::Tensor pixels_of(const at::Tensor& picture);

}  // namespace detail
}  // namespace fulmen
