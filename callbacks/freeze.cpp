#include <fulmen/callbacks/freeze.h>
#include <fulmen/precision/named_tensors.h>
#include <fulmen/trainer/module.h>

#include <unordered_set>

namespace fulmen {

void FreezeOptions::describe(Schema& schema) {
  schema.field("names", names, "Patterns of the parameters or modules to freeze").required();
  schema.field("except", except, "Patterns of those among them that are trained all the same");
}

Freeze::Freeze(const Options& options) : options_(checked(options, "Freeze")) {}

void Freeze::setup(Context& context, Stage stage) {
  if (stage != Stage::fit) return;
  const Module& module = context.module();
  std::unordered_set<const void*> trained;
  for (const at::Tensor& tensor : detail::tensors_named_by(module, options_.except, "Freeze.except",
                                                           detail::BatchNorms::apart))
    trained.insert(tensor.unsafeGetTensorImpl());
  for (const at::Tensor& tensor : detail::tensors_named_by(module, options_.names, "Freeze.names",
                                                           detail::BatchNorms::apart)) {
    if (!trained.contains(tensor.unsafeGetTensorImpl())) tensor.set_requires_grad(false);
  }
  if (std::ranges::none_of(module.parameters(), &at::Tensor::requires_grad))
    throw InputError("Freeze leaves no parameter to train. List some under its 'except'.");
}

}  // namespace fulmen
