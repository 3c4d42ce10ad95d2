#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/models/exported/archive.h>
#include <fulmen/models/exported/arguments.h>
#include <fulmen/models/exported/operators.h>

namespace fulmen::detail {
namespace {

using OperandKind = Operand::Kind;

[[noreturn]] void refuse_argument(std::string_view kind) {
  throw InputError(fmt::format(
      "it has an argument that fulmen cannot pass on ({:.50}). Update fulmen, or export the model "
      "again.",
      kind));
}

// "as_tensors" is a list of "as_tensor".
std::string_view item_kind(std::string_view kind, const Json& content) {
  if (!content.is_array() || !kind.ends_with('s')) return kind;
  return kind.substr(0, kind.size() - 1);
}

// Null for a constant.
const Json* value_name(std::string_view kind, const Json& content) {
  if (kind == "as_tensor") return &content.at("name");
  if (kind != "as_optional_tensor" && !kind.starts_with("as_sym_")) return nullptr;
  const auto [inner_kind, inner] = alternative_in(content);
  return inner_kind == "as_name" ? &inner : inner_kind == "as_tensor" ? &inner.at("name") : nullptr;
}

double real_in(const Json& number) {
  if (!number.is_string()) return number.get<double>();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return number == "Infinity" ? kInfinity : number == "-Infinity" ? -kInfinity : std::nan("");
}

c10::IValue constant_in(std::string_view kind, const Json& content) {
  if (kind == "as_none") return {};
  if (kind == "as_int") return content.get<int64_t>();
  if (kind == "as_float") return real_in(content);
  if (kind == "as_bool") return content.get<bool>();
  if (kind == "as_string") return content.get<std::string>();
  if (kind == "as_scalar_type") return scalar_type_in(content);
  if (kind == "as_complex")
    return c10::complex<double>(real_in(content.at("real")), real_in(content.at("imag")));
  if (kind == "as_layout" && content == 7) return at::kStrided;
  if (kind == "as_layout" && content == 1) return at::kSparse;
  if (kind == "as_memory_format") {
    using Format = at::MemoryFormat;
    constexpr Format kFormats[] = {Format::Contiguous, Format::ChannelsLast, Format::ChannelsLast3d,
                                   Format::Preserve};
    if (const auto place = content.get<size_t>() - 1; place < std::size(kFormats))
      return kFormats[place];
  }
  refuse_argument(kind);
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

}  // namespace

std::pair<std::string_view, const Json&> alternative_in(const Json& json) {
  if (!json.is_object() || json.size() != 1) throw InputError("its graph is damaged");
  return {json.begin().key(), json.begin().value()};
}

void ValueNames::define(const Json& argument, bool is_activation) {
  const auto [kind, content] = alternative_in(argument);
  const auto define_one = [&](std::string_view own_kind, const Json& item) {
    if (const Json* name = value_name(own_kind, item)) numbers_[name->get<std::string>()] = count();
    are_tensors_.push_back(own_kind.ends_with("_tensor"));
    are_activations_.push_back(is_activation && are_tensors_.back());
  };
  if (!content.is_array()) return define_one(kind, content);
  for (const Json& item : content) define_one(item_kind(kind, content), item);
}

bool ValueNames::reads_activations(const Operand& operand) const {
  bool reads = false;
  operand.for_each_value([&](size_t value) { reads = reads || are_activations_[value]; });
  return reads;
}

Operand ValueNames::single(std::string_view kind, const Json& content) const {
  if (const Json* name = value_name(kind, content)) {
    const auto found = numbers_.find(name->get<std::string>());
    if (found == numbers_.end())
      throw InputError(fmt::format("its graph reads '{:.50}', which nothing computes",
                                   name->get<std::string>()));
    return {.kind = OperandKind::value, .value = found->second};
  }
  if (kind == "as_device") return {.kind = OperandKind::device};
  if (kind != "as_optional_tensor" && !kind.starts_with("as_sym_"))
    return {.constant = constant_in(kind, content)};
  const auto [inner_kind, inner] = alternative_in(content);
  return {.constant = constant_in(inner_kind, inner)};
}

void ValueNames::flatten_into(std::vector<Operand>& operands, const Json& argument) const {
  const auto [kind, content] = alternative_in(argument);
  if (!content.is_array()) return operands.push_back(single(kind, content));
  for (const Json& item : content) operands.push_back(single(item_kind(kind, content), item));
}

Operand ValueNames::conformed(Operand operand, std::string_view kind,
                              const c10::TypePtr& type) const {
  const bool is_constant = operand.kind == OperandKind::constant;
  if (is_constant && operand.constant.isNone() && type->kind() == c10::TypeKind::OptionalType)
    return operand;
  const bool is_tensor = operand.is_value() && are_tensors_[operand.value];
  const bool is_number =
      is_constant ? operand.constant.isScalar() : operand.is_value() && !is_tensor;
  // The operator itself checks the rest, but it would take any integer for one of an enum's.
  const auto require = [&](bool fits) {
    if (!fits) refuse_argument(fmt::format("{} for {}", kind, type->repr_str()));
  };
  switch (without_optional(type)->kind()) {
    case c10::TypeKind::TensorType:
      if (is_tensor) break;
      require(is_number);
      if (is_constant) return {.constant = wrapped_number(operand.constant)};
      operand.kind = OperandKind::value_as_tensor;
      break;
    case c10::TypeKind::FloatType:
      require(is_number);
      if (is_constant) return {.constant = operand.constant.toScalar().toDouble()};
      operand.kind = OperandKind::value_as_double;
      break;
    case c10::TypeKind::BoolType:
      require(is_number);
      if (is_constant) return {.constant = operand.constant.toScalar().toBool()};
      break;
    case c10::TypeKind::DeviceObjType:
      return {.kind = OperandKind::device};
    case c10::TypeKind::ScalarTypeType:
      require(kind == "as_scalar_type");
      break;
    case c10::TypeKind::LayoutType:
      require(kind == "as_layout");
      break;
    case c10::TypeKind::MemoryFormatType:
      require(kind == "as_memory_format");
      break;
    case c10::TypeKind::StringType:
      require(kind == "as_string");
      break;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
    case c10::TypeKind::SymBoolType:
    case c10::TypeKind::NumberType:
      require(is_number);
      break;
    default:
      require(false);
  }
  return operand;
}

Operand ValueNames::conformed(const Json& argument, const c10::Argument& wanted) const {
  const auto [kind, content] = alternative_in(argument);
  const auto list_type = without_optional(wanted.real_type())->cast<c10::ListType>();
  if (!list_type || kind == "as_none")
    return conformed(single(kind, content), kind, wanted.real_type());
  // `type` has plain integers where `real_type` has symbolic ones.
  Operand list{.kind = OperandKind::list,
               .item_type = without_optional(wanted.type())->containedType(0)};
  flatten_into(list.items, argument);
  for (Operand& item : list.items)
    item = conformed(item, item_kind(kind, content), list_type->getElementType());
  // One number stands for all of an `int[2]`.
  if (!content.is_array()) list.items.resize(wanted.N().value_or(1), Operand(list.items.front()));
  if (std::ranges::count(list.items, OperandKind::constant, &Operand::kind) <
      std::ssize(list.items))
    return list;
  c10::impl::GenericList constants(list.item_type);
  for (const Operand& item : list.items) constants.push_back(item.constant);
  return {.constant = constants};
}

}  // namespace fulmen::detail
