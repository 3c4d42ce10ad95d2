#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/sparse_compressed_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <fulmen/core/error.h>
#include <fulmen/core/tensor_encoding.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// The names are in checkpoints.
constexpr std::pair<std::string_view, at::Layout> kCompressedLayouts[] = {{"csr", at::kSparseCsr},
                                                                          {"csc", at::kSparseCsc},
                                                                          {"bsr", at::kSparseBsr},
                                                                          {"bsc", at::kSparseBsc}};
constexpr std::pair<std::string_view, at::ScalarType> kTypesAsBytes[] = {
    {"complex32", at::kComplexHalf},       {"complex128", at::kComplexDouble},
    {"float8_e4m3fn", at::kFloat8_e4m3fn}, {"float8_e4m3fnuz", at::kFloat8_e4m3fnuz},
    {"float8_e5m2", at::kFloat8_e5m2},     {"float8_e5m2fnuz", at::kFloat8_e5m2fnuz}};

void add_encoded(State& state, const std::string& name, const at::Tensor& given) {
  const at::Tensor tensor = given.detach();
  std::string kind;
  State parts;
  if (tensor.is_sparse()) {
    kind = tensor.is_coalesced() ? "coo_coalesced" : "coo";
    parts.set_tensor("indices", tensor._indices());
    add_encoded(parts, "values", tensor._values());
  }
  for (const auto& [layout_name, layout] : kCompressedLayouts) {
    if (tensor.layout() != layout) continue;
    kind = layout_name;
    const bool by_rows = layout == at::kSparseCsr || layout == at::kSparseBsr;
    parts.set_tensor("offsets", by_rows ? tensor.crow_indices() : tensor.ccol_indices());
    parts.set_tensor("indices", by_rows ? tensor.col_indices() : tensor.row_indices());
    add_encoded(parts, "values", tensor.values());
  }
  if (!kind.empty()) parts.set_tensor("size", at::tensor(tensor.sizes(), at::kLong));
  for (const auto& [type_name, type] : kTypesAsBytes) {
    if (!kind.empty() || tensor.scalar_type() != type) continue;
    kind = type_name;
    parts.set_tensor("bytes", as_stored(tensor).unsqueeze(-1).view(at::kByte));
  }
  if (kind.empty()) {
    state.set_tensor(name, given);
    return;
  }
  parts.set_text("fulmen_kind", kind);
  state.set_part(std::string(kEncodedPrefix) + name, parts);
}

at::Tensor rebuilt(const State& encoded_parts) {
  const State parts = decoded(encoded_parts);
  const std::string& kind = parts.text("fulmen_kind");
  for (const auto& [type_name, type] : kTypesAsBytes) {
    if (kind == type_name) return parts.tensor("bytes").view(type).squeeze(-1);
  }
  const at::Tensor listed = parts.tensor("size").contiguous();
  const at::IntArrayRef size(listed.const_data_ptr<int64_t>(), listed.numel());
  const at::Tensor& indices = parts.tensor("indices");
  const at::Tensor& values = parts.tensor("values");
  for (const auto& [layout_name, layout] : kCompressedLayouts) {
    if (kind != layout_name) continue;
    const at::Tensor& offsets = parts.tensor("offsets");
    at::_validate_sparse_compressed_tensor_args(offsets, indices, values, size, layout);
    return at::sparse_compressed_tensor(offsets, indices, values, size,
                                        values.options().layout(layout));
  }
  const bool is_coalesced = kind == "coo_coalesced";
  at::_validate_sparse_coo_tensor_args(indices, values, size, is_coalesced);
  return at::sparse_coo_tensor(indices, values, size, values.options().layout(at::kSparse),
                               is_coalesced);
}

}  // namespace

State encoded(const State& state) {
  State plain;
  for (const auto& [name, text] : state.texts()) plain.set_text(name, text);
  for (const auto& [name, tensor] : state.tensors()) add_encoded(plain, name, tensor);
  return plain;
}

State decoded(State state) {
  constexpr std::string_view kKindSuffix = ".fulmen_kind";
  const std::string top(kEncodedPrefix.substr(0, kEncodedPrefix.size() - 1));
  const State all = state.part(top);
  if (all.empty()) return state;
  state.erase_part(top);
  for (const auto& [key, kind] : all.texts()) {
    // The values of a sparse tensor may be encoded in turn, and are rebuilt with it.
    if (!key.ends_with(kKindSuffix) || key.find(kEncodedPrefix) != std::string::npos) continue;
    const std::string name = key.substr(0, key.size() - kKindSuffix.size());
    try {
      state.set_tensor(name, rebuilt(all.part(name)));
    } catch (const c10::Error&) {
      throw InputError("the parts of '" + name + "' make no tensor");
    }
  }
  return state;
}

at::Tensor as_stored(const at::Tensor& tensor) {
  return tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  std::array<State, 2> both;
  add_encoded(both[0], "", a);
  add_encoded(both[1], "", b);
  return both[0].texts() == both[1].texts() &&
         std::ranges::equal(both[0].tensors(), both[1].tensors(), [](const auto& x, const auto& y) {
           return x.second.dtype() == y.second.dtype() && x.second.sizes() == y.second.sizes() &&
                  bytes_of(as_stored(x.second)) == bytes_of(as_stored(y.second));
         });
}

void copy_into(at::Tensor target, at::Tensor source) {
  const c10::AutoGradMode no_grad(false);
  if (source.layout() != target.layout()) source = source.to_dense();
  if (target.is_sparse()) {
    if (!source.is_sparse()) source = source.to_sparse(target.sparse_dim());
  } else if (at::sparse_csr::is_sparse_compressed(target)) {
    if (source.layout() == at::kStrided) source = source.to_sparse(target.layout());
    target.resize_as_sparse_(source.to(target.device()));
  } else if (target.layout() == at::kStrided && target.numel() > 0) {
    for (int64_t dim = 0; dim < target.dim(); ++dim) {
      if (target.stride(dim) != 0) continue;
      target = target.narrow(dim, 0, 1);
      source = source.narrow(dim, 0, 1);
    }
  }
  target.copy_(source);
}

}  // namespace fulmen::detail
