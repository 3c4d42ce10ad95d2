#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/models/exported/archive.h>
#include <fulmen/models/exported/arguments.h>
#include <fulmen/models/exported/signature.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr const char* kCure =
    "Use such batches, or export the model again with dynamic_shapes that allow these.";

struct PathStep {
  std::string key;
  bool is_position;
};
using TreePath = std::vector<PathStep>;

// A pytree spec describes the nested tuples and dicts that hold a call's tensors.
void list_leaves(const Json& spec, const Json& named_tuples, TreePath& path,
                 std::vector<TreePath>& leaves) {
  if (spec.at("type").is_null()) return leaves.push_back(path);
  if (path.size() > 32) throw InputError("its arguments or results are nested more than 32 deep");
  // A dict's keys as JSON, or the class of a named tuple.
  const std::string context =
      spec.at("context").is_string() ? spec.at("context").get<std::string>() : "";
  const Json listed = Json::parse(context, nullptr, /*allow_exceptions=*/false);
  const Json& keys =
      named_tuples.contains(context) ? named_tuples.at(context).at("field_names") : listed;
  size_t place = 0;
  for (const Json& child : spec.at("children_spec")) {
    const bool has_key = keys.is_array() && place < keys.size() && keys[place].is_string();
    path.push_back({has_key ? keys[place].get<std::string>() : std::to_string(place), !has_key});
    list_leaves(child, named_tuples, path, leaves);
    path.pop_back();
    ++place;
  }
}

const Json& call_signature(const Json& program) {
  return program.at("graph_module").at("module_call_graph").at(0).at("signature");
}

std::vector<TreePath> leaves_of(const Json& program, const char* spec) {
  TreePath path;
  std::vector<TreePath> leaves;
  list_leaves(Json::parse(call_signature(program).at(spec).get<std::string>()).at(1),
              program.at("graph_module").at("treespec_namedtuple_fields"), path, leaves);
  return leaves;
}

// From the arguments of `forward` down, where the spec starts at `(args, kwargs)`.
std::vector<TreePath> argument_paths(const Json& program) {
  std::vector<TreePath> paths = leaves_of(program, "in_spec");
  const Json& signature = call_signature(program);
  for (TreePath& path : paths) {
    if (path.size() < 2) throw InputError("its list of arguments is damaged");
    path.erase(path.begin());
    if (path[0].is_position && signature.contains("forward_arg_names") &&
        signature.at("forward_arg_names").is_array())
      path[0] = {signature.at("forward_arg_names").at(std::stoul(path[0].key)).get<std::string>(),
                 false};
  }
  return paths;
}

std::string source_of(const TreePath& path) {
  std::string source = "L";
  for (const PathStep& step : path)
    source += step.is_position ? "[" + step.key + "]" : "['" + step.key + "']";
  return source;
}

int type_category(at::ScalarType type) {
  return c10::isComplexType(type) ? 2 : c10::isFloatingType(type) ? 1 : 0;
}

}  // namespace

std::vector<std::string> output_names_in(const Json& program) {
  std::vector<std::string> names;
  for (const TreePath& path : leaves_of(program, "out_spec")) {
    std::string name = path.empty() || path[0].is_position ? "output" : "";
    for (const PathStep& step : path) name += (name.empty() ? "" : ".") + step.key;
    names.push_back(name);
  }
  return names;
}

Signature::Dimension Signature::dimension_in(const Json& size) {
  const auto [kind, content] = alternative_in(size);
  if (kind == "as_int") return {.traced_size = content.get<int64_t>()};
  const auto formula = content.at("expr_str").get<std::string>();
  const size_t start = formula.find('\'') + 1;
  return {formula, formula.substr(start, formula.find('\'', start) - start)};
}

Signature::Signature(const Json& program, const std::map<std::string, std::string>& renamed,
                     const std::vector<bool>& are_read) {
  const Json& module = program.at("graph_module");
  const std::vector<TreePath> paths = argument_paths(program);
  size_t leaf = 0;
  size_t input = 0;
  for (const Json& spec : module.at("signature").at("input_specs")) {
    const bool is_read = are_read[input++];
    if (!spec.contains("user_input") && !spec.contains("constant_input")) continue;
    if (leaf == paths.size()) throw InputError("its list of arguments is damaged");
    const TreePath& path = paths[leaf++];
    if (!spec.contains("user_input") || !spec.at("user_input").at("arg").contains("as_tensor")) {
      unread_.push_back({.source = source_of(path)});
      continue;
    }
    const auto own_name =
        spec.at("user_input").at("arg").at("as_tensor").at("name").get<std::string>();
    const Json& meta = module.at("graph").at("tensor_values").at(own_name);
    const bool is_taken = std::ranges::count(arguments_, path.back().key, &Argument::name) > 0;
    Argument& argument = (is_read ? arguments_ : unread_).emplace_back();
    argument.name = path.back().is_position || is_taken ? own_name : path.back().key;
    argument.batch_name =
        renamed.contains(argument.name) ? renamed.at(argument.name) : argument.name;
    argument.type = scalar_type_in(meta.at("dtype"));
    argument.source = source_of(path);
    for (const Json& size : meta.at("sizes")) argument.dimensions.push_back(dimension_in(size));
  }
  read_constraints(program);
}

void Signature::read_constraints(const Json& program) {
  for (const auto& [symbol, range] : program.at("range_constraints").items()) {
    const auto bound = [&](const char* key, double otherwise) {
      return range.at(key).is_null() ? otherwise : range.at(key).template get<double>();
    };
    // Export assumes that no size is 1, lest broadcasting be traced. Its graphs do take a 1.
    const double lowest = bound("min_val", 1);
    ranges_[symbol] = {lowest == 2 ? 1 : lowest, bound("max_val", HUGE_VAL)};
  }
  if (program.contains("guards_code")) program.at("guards_code").get_to(guards_);
  // Views copy where they must, so strides do not matter.
  std::erase_if(guards_, [](const std::string& guard) {
    return guard.find(".stride(") != std::string::npos ||
           guard.find(".storage_offset(") != std::string::npos;
  });
}

std::vector<std::string> Signature::argument_names() const {
  std::vector<std::string> names;
  names.reserve(arguments_.size());
  for (const Argument& argument : arguments_) names.push_back(argument.name);
  return names;
}

std::vector<std::string> Signature::batch_names() const {
  std::vector<std::string> names;
  names.reserve(arguments_.size());
  for (const Argument& argument : arguments_) names.push_back(argument.batch_name);
  return names;
}

bool Signature::takes(const std::string& batch_name) const {
  return std::ranges::count(arguments_, batch_name, &Argument::batch_name) > 0;
}

void Signature::refuse_size_one(size_t dim) {
  for (Argument& argument : arguments_) {
    if (dim < argument.dimensions.size()) argument.dimensions[dim].is_above_one = true;
  }
}

at::Tensor Signature::stand_in_for(const std::string& batch_name, const Batch& batch) const {
  Sizes symbols;
  for (const Argument& other : arguments_) {
    if (!batch.contains(other.batch_name)) continue;
    const at::IntArrayRef sizes = batch[other.batch_name].sizes();
    for (size_t dim = 0; dim < std::min(sizes.size(), other.dimensions.size()); ++dim)
      misfit(other.dimensions[dim], sizes[dim], symbols);
  }
  const Argument& argument = *std::ranges::find(arguments_, batch_name, &Argument::batch_name);
  std::vector<int64_t> shape;
  for (const Dimension& dimension : argument.dimensions) {
    // Labels mostly have the sizes of the tokens, though only a guard may say so.
    const at::Tensor& first = batch.begin()->second;
    const auto usual =
        static_cast<double>(std::ssize(shape) < first.dim() ? first.size(std::ssize(shape)) : 2);
    const double free = value_of_expression(dimension.formula, symbols).value_or(usual);
    shape.push_back(dimension.formula.empty() ? dimension.traced_size : std::llround(free));
  }
  return at::zeros(shape, at::dtype(argument.type).device(batch.begin()->second.device()));
}

bool Signature::needs_many_samples() const {
  return std::ranges::any_of(arguments_, [&](const Argument& argument) {
    if (argument.dimensions.empty()) return false;
    const Dimension& rows = argument.dimensions.front();
    Sizes symbols;
    return !misfit(rows, 1, symbols).empty() ||
           std::ranges::any_of(guards_, [&](const std::string& guard) {
             return value_of_expression(guard, {{argument.source + ".size()[0]", 3}}) == 0;
           });
  });
}

std::vector<at::Tensor> Signature::arguments_from(const Batch& batch, bool converts_floats) const {
  std::vector<at::Tensor> tensors;
  for (const Argument& argument : arguments_) {
    if (!batch.contains(argument.batch_name)) {
      std::vector<std::string> present;
      for (const auto& [name, tensor] : batch) present.push_back(name);
      throw InputError(fmt::format(
          "the graph takes {}, and the batch has no '{}', only {}. Rename the tensor, or set the "
          "model's option 'inputs: {{{}: NAME}}'.",
          fmt::join(argument_names(), ", "), argument.batch_name, fmt::join(present, ", "),
          argument.name));
    }
    const at::Tensor& tensor = batch[argument.batch_name];
    if (type_category(tensor.scalar_type()) != type_category(argument.type)) {
      throw InputError(fmt::format(
          "'{}' is {} in the batch, and was {} when the graph was exported. Convert the data, or "
          "export the model with a batch of it.",
          argument.batch_name, c10::getDtypeNames(tensor.scalar_type()).first,
          c10::getDtypeNames(argument.type).first));
    }
    if (type_category(argument.type) == 0 && tensor.scalar_type() != argument.type) {
      const at::Tensor given = batch.on_host(argument.batch_name);
      if (!given.to(argument.type).to(given.scalar_type()).equal(given)) {
        throw InputError(
            fmt::format("'{}' has values that do not fit {}, its type when the graph was exported. "
                        "Export the model with a batch of this data.",
                        argument.batch_name, c10::getDtypeNames(argument.type).first));
      }
    }
    tensors.push_back(converts_floats || !tensor.is_floating_point() ? tensor.to(argument.type)
                                                                     : tensor);
  }
  const auto has_shape = [](const at::Tensor& tensor, at::IntArrayRef shape) {
    return tensor.sizes() == shape;
  };
  if (std::ranges::equal(tensors, checked_shapes_, has_shape)) return tensors;
  check_shapes(tensors);
  checked_shapes_.clear();
  for (const at::Tensor& tensor : tensors) checked_shapes_.push_back(tensor.sizes().vec());
  return tensors;
}

std::string Signature::misfit(const Dimension& dimension, int64_t size, Sizes& symbols) const {
  const auto given = static_cast<double>(size);
  if (dimension.formula.empty())
    return size == dimension.traced_size ? "" : fmt::format("{}", dimension.traced_size);
  if (dimension.is_above_one && size == 1)
    return "at least 2, since Python takes another branch at 1";
  if (symbols.contains(dimension.symbol)) {
    const double wanted = value_of_expression(dimension.formula, symbols).value_or(given);
    return wanted == given ? "" : fmt::format("{}, to agree with the other sizes", wanted);
  }
  // A size that is derived from another is a linear function of it.
  const auto at_zero = value_of_expression(dimension.formula, {{dimension.symbol, 0}});
  const auto at_one = value_of_expression(dimension.formula, {{dimension.symbol, 1}});
  if (!at_zero || !at_one || *at_one <= *at_zero) return "";
  const double slope = *at_one - *at_zero;
  const double value = symbols[dimension.symbol] = (given - *at_zero) / slope;
  if (value != std::floor(value))
    return fmt::format("a multiple of {}{}", slope,
                       *at_zero == 0 ? "" : fmt::format(" plus {}", *at_zero));
  if (!ranges_.contains(dimension.symbol)) return "";
  const auto [lowest, highest] = ranges_.at(dimension.symbol);
  if (value < lowest) return fmt::format("at least {}", *at_zero + slope * lowest);
  return value > highest ? fmt::format("at most {}", *at_zero + slope * highest) : "";
}

void Signature::check_shapes(const std::vector<at::Tensor>& tensors) const {
  Sizes symbols;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Argument& argument = arguments_[index];
    const at::IntArrayRef shape = tensors[index].sizes();
    const std::string given =
        fmt::format("'{}' is [{}]", argument.batch_name, fmt::join(shape, ", "));
    if (shape.size() != argument.dimensions.size()) {
      throw InputError(fmt::format(
          "{}, and had {} dimensions when the graph was exported. Reshape the data, or export the "
          "model with a batch of it.",
          given, argument.dimensions.size()));
    }
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (const std::string wanted = misfit(argument.dimensions[dim], shape[dim], symbols);
          !wanted.empty()) {
        throw InputError(
            fmt::format("{}, and the graph needs the size of dimension {} to be {}. {}", given, dim,
                        wanted, kCure));
      }
    }
  }
  check_guards(tensors, symbols);
}

void Signature::check_guards(const std::vector<at::Tensor>& tensors, const Sizes& symbols) const {
  Sizes sizes;
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (int64_t dim = 0; dim < tensors[index].dim(); ++dim)
      sizes[fmt::format("{}.size()[{}]", arguments_[index].source, dim)] =
          static_cast<double>(tensors[index].size(dim));
  }
  for (const Argument& argument : unread_) {
    for (size_t dim = 0; dim < argument.dimensions.size(); ++dim) {
      if (const auto size = value_of_expression(argument.dimensions[dim].formula, symbols))
        sizes[fmt::format("{}.size()[{}]", argument.source, dim)] = *size;
    }
  }
  Sizes sizes_above_one = sizes;
  for (auto& [name, size] : sizes_above_one) size = std::max(size, 2.0);
  for (const std::string& guard : guards_) {
    const auto names = [&](const Argument& argument) {
      return guard.find(argument.source) != std::string::npos;
    };
    const std::optional<double> value = value_of_expression(guard, sizes);
    if (!value && std::ranges::any_of(unread_, names)) continue;
    if (!value) {
      throw InputError(fmt::format(
          "the graph holds only where {:.300}, which fulmen cannot evaluate. Export the model "
          "without that branch, or with fixed sizes.",
          guard));
    }
    if (value != 0 || value_of_expression(guard, sizes_above_one) != 0) continue;
    std::vector<std::string> shapes;
    shapes.reserve(tensors.size());
    for (size_t index = 0; index < tensors.size(); ++index)
      shapes.push_back(fmt::format("{} [{}]", arguments_[index].batch_name,
                                   fmt::join(tensors[index].sizes(), ", ")));
    throw InputError(fmt::format("the graph holds only where {:.300}, and the batch has {}. {}",
                                 guard, fmt::join(shapes, ", "), kCure));
  }
}

}  // namespace fulmen::detail
