#pragma once

#include <fulmen/core/error.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// An interpreter for the Jinja of chat templates, as transformers configures it.
namespace fulmen::detail::jinja {

/// A template is at fault, or has refused its input. Whoever catches it says where.
class TemplateError : public InputError {
 public:
  using InputError::InputError;
};

/// A string that remembers where its bytes came from, however a template cuts and joins it.
class Text {
 public:
  struct Mark {
    size_t begin;
    size_t end;
    int64_t origin;
  };
  /// The origin of what stands in `{% generation %}`. Only these marks overlap others.
  static constexpr int64_t kGenerated = -1;
  static constexpr size_t kLongest = size_t{1} << 26U;

  Text() = default;
  explicit Text(std::string bytes) : bytes_(std::move(bytes)) {}

  const std::string& bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  const std::vector<Mark>& marks() const { return marks_; }

  void mark(int64_t origin, size_t begin = 0) { marks_.push_back({begin, size(), origin}); }
  Text& operator+=(std::string_view bytes);
  Text& operator+=(const Text& other);
  Text part(size_t begin, size_t end) const;
  /// Other bytes in place of these. They keep the origin only if there is just one.
  Text rewritten(std::string bytes) const;

  /// Where each character starts, and then the size.
  std::vector<size_t> character_starts() const;
  /// As Python's `strip`, `lstrip` and `rstrip`. Without `characters`, white space goes.
  Text stripped(bool left, bool right, const std::optional<std::string>& characters = {}) const;

 private:
  std::string bytes_;
  std::vector<Mark> marks_;
};

/// The bytes of what Python takes for white space, at the start or at the end.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

}  // namespace fulmen::detail::jinja
