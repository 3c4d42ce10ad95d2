#include <ATen/core/function_schema.h>
#include <fulmen/callbacks/tensor_reads.h>

namespace fulmen::detail {
namespace {

thread_local void (*see_read)(const at::Tensor&) = nullptr;
thread_local int operations_running = 0;

bool reads_values(const c10::FunctionSchema& schema) {
  const std::string_view name =
      std::string_view(schema.name()).substr(schema.name().rfind(':') + 1);
  const bool returns_new_tensor =
      !schema.returns().empty() && schema.returns().front().alias_info() == nullptr &&
      schema.returns().front().type()->kind() == c10::TypeKind::TensorType;
  return returns_new_tensor && !name.ends_with("_like") && !name.starts_with("new_") &&
         name != "type_as";
}

std::unique_ptr<at::ObserverContext> begin_operation(const at::RecordFunction& call) {
  if (!call.operator_name() || operations_running++ > 0 || see_read == nullptr ||
      !reads_values(call.operator_schema().value()))
    return nullptr;
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor()) see_read(input.toTensor());
    if (!input.isTensorList()) continue;
    for (const at::Tensor& item : input.toTensorVector()) see_read(item);
  }
  return nullptr;
}

void end_operation(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (call.operator_name()) --operations_running;
}

}  // namespace

TensorReads::TensorReads(void (*see)(const at::Tensor&))
    : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(begin_operation, end_operation)
                                             .needsInputs(true)
                                             .scopes({at::RecordScope::FUNCTION}))) {
  see_read = see;
}

TensorReads::~TensorReads() {
  at::removeCallback(handle_);
  see_read = nullptr;
}

}  // namespace fulmen::detail
