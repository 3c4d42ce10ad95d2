#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/pickle.h>

#include <cstring>
#include <unordered_map>

namespace fulmen::detail {
namespace {

// Each tensor takes about 30.
constexpr size_t kMaxInstructions = 5'000'000;

// The names are those of Python's pickletools.
enum class Opcode : uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  binstring = 'T',
  short_binstring = 'U',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8A,
  short_binunicode = 0x8C,
  binunicode8 = 0x8D,
  binbytes8 = 0x8E,
  empty_set = 0x8F,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
};

class PickleMachine {
 public:
  PickleMachine(std::string_view& bytes, std::deque<PickledValue>& values)
      : bytes_(bytes), values_(values) {}

  const PickledValue* run() {
    for (size_t count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = static_cast<Opcode>(number(1));
      if (opcode == Opcode::stop) return pop_value();
      if (!push_literal(opcode) && !combine(opcode) && !arrange(opcode)) damaged();
    }
    throw InputError(fmt::format("its pickle has more than {} instructions", kMaxInstructions));
  }

 private:
  using Kind = PickledValue::Kind;
  using Values = std::vector<const PickledValue*>;

  [[noreturn]] static void damaged() { throw InputError("its pickle is damaged"); }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size()) throw InputError("it is cut off");
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }
  uint64_t number(size_t width) {
    uint64_t value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }
  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  bool push(PickledValue value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }
  PickledValue* top() const {
    if (stack_.empty()) damaged();
    return stack_.back();
  }
  PickledValue* pop_value() {
    PickledValue* value = top();
    stack_.pop_back();
    return value;
  }
  Values pop_values(size_t count) {
    if (count > stack_.size()) damaged();
    Values values(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }
  Values pop_to_mark() {
    if (marks_.empty()) damaged();
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop_values(stack_.size() - mark);
  }

  bool push_text(size_t length_width) {
    return push({.kind = Kind::text, .text = take(number(length_width))});
  }
  bool push_integer(uint64_t value) {
    return push({.kind = Kind::integer, .integer = static_cast<int64_t>(value)});
  }
  bool push_signed(size_t width) {
    if (width > sizeof(int64_t)) return push({.text = take(width)});
    if (width == 0) return push_integer(0);
    const size_t unused_bits = 64 - 8 * width;
    return push_integer(static_cast<int64_t>(number(width) << unused_bits) >> unused_bits);
  }
  bool push_sequence(Values items) {
    return push({.kind = Kind::sequence, .items = std::move(items)});
  }
  bool push_call(const Values& parts) {
    return push({.kind = Kind::call, .callee = parts[0], .arguments = parts[1]});
  }
  bool add_to_top(const Values& items) const {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  // Each of the three returns false for an opcode that is not among its own.
  bool push_literal(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case none:
        return push({});
      case binfloat:
        return push({.text = take(8)});
      case newtrue:
        return push_integer(1);
      case newfalse:
        return push_integer(0);
      case binint1:
        return push_integer(number(1));
      case binint2:
        return push_integer(number(2));
      case binint:
        return push_signed(4);
      case long1:
        return push_signed(number(1));
      case short_binunicode:
      case short_binstring:
      case short_binbytes:
        return push_text(1);
      case binunicode:
      case binstring:
      case binbytes:
        return push_text(4);
      case binunicode8:
      case binbytes8:
      case bytearray8:
        return push_text(8);
      case empty_tuple:
      case empty_list:
      case empty_set:
        return push_sequence({});
      case empty_dict:
        return push({.kind = Kind::dict});
      case global: {
        const std::string_view module = line();
        return push({.kind = Kind::global, .text = line(), .module = module});
      }
      default:
        return false;
    }
  }

  bool combine(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case tuple1:
        return push_sequence(pop_values(1));
      case tuple2:
        return push_sequence(pop_values(2));
      case tuple3:
        return push_sequence(pop_values(3));
      case tuple:
      case frozenset:
        return push_sequence(pop_to_mark());
      case append:
        return add_to_top(pop_values(1));
      case setitem:
        return add_to_top(pop_values(2));
      case appends:
      case setitems:
      case additems:
        return add_to_top(pop_to_mark());
      case reduce:
      case newobj:
        return push_call(pop_values(2));
      case newobj_ex:
        return push_call(pop_values(3));
      case binpersid:
        return push({.kind = Kind::reference, .arguments = pop_value()});
      case stack_global: {
        const Values names = pop_values(2);
        return push({.kind = Kind::global, .text = names[1]->text, .module = names[0]->text});
      }
      default:
        return false;
    }
  }

  bool arrange(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case proto:
        take(1);
        break;
      case frame:
        take(8);
        break;
      case mark:
        marks_.push_back(stack_.size());
        break;
      case build: {
        const PickledValue* attributes = pop_value();
        top()->attributes = attributes;
        break;
      }
      case pop:
        pop_value();
        break;
      case pop_mark:
        pop_to_mark();
        break;
      case memoize:
        memo_.emplace(memo_.size(), top());
        break;
      case binput:
      case long_binput:
        memo_[number(opcode == binput ? 1 : 4)] = top();
        break;
      case binget:
      case long_binget: {
        const auto found = memo_.find(number(opcode == binget ? 1 : 4));
        if (found == memo_.end()) return false;
        stack_.push_back(found->second);
        break;
      }
      default:
        return false;
    }
    return true;
  }

  std::string_view& bytes_;
  std::deque<PickledValue>& values_;
  std::vector<PickledValue*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, PickledValue*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view& bytes) : root_(PickleMachine(bytes, values_).run()) {}

}  // namespace fulmen::detail
