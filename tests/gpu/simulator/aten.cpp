// Gives each of torch's CUDA kernels a body: the op's CPU kernel, run later by the stream on the device's memory.
//
// A job holds addresses and no reference to the tensors, as a real kernel does. So the caching allocator may reuse the
// memory before the job has run, and a missing wait or record_stream gives wrong values.
//
// The caller needs the results' shapes at once. A rehearsal of the op on made-up data gives them, and checks the
// arguments. Its outcome is kept for later calls with the same signature.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "simulator.h"

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream);
extern "C" __attribute__((weak)) void omp_set_num_threads(int);
extern "C" __attribute__((weak)) int MKL_Set_Num_Threads_Local(int);

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;
using Transform = c10::function_ref<Tensor(const Tensor&)>;

// Ops whose CUDA implementation launches no kernel, so that the real one can stay.
constexpr std::string_view kHostOnly[] = {
    "empty",     "empty_strided", "resize_",           "_resize_output_", "set_", "is_set_to", "record_stream",
    "is_pinned", "_pin_memory",   "_fused_sdp_choice", "_efficientzerotensor"};
// A GPU accumulates these in fp32. Some CPU kernels don't, and torch 2.7's bf16 `mm` with one column reads its output.
constexpr std::string_view kProducts[] = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addmv", "addmv_"};
// These must not go to oneDNN: its GELU of infinity is NaN, and the host may switch it on or off while a job waits.
constexpr std::string_view kGelus[] = {"gelu", "gelu_", "gelu_backward"};
constexpr std::string_view kIndexing[] = {"index", "_index_put_impl_"};

std::string_view name_of(const OperatorHandle& op) {
  return std::string_view(op.operator_name().name).substr(strlen("aten::"));
}

bool is_among(const OperatorHandle& op, const auto& names) {
  return std::ranges::find(names, name_of(op)) != std::end(names);
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Tensors among arguments and results.

IValue map_tensors(const IValue& value, Transform transform) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(transform(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, transform));
  return mapped;
}

Stack map_tensors(const Stack& values, Transform transform) {
  Stack mapped;
  mapped.reserve(values.size());
  for (const IValue& value : values) mapped.push_back(map_tensors(value, transform));
  return mapped;
}

void collect(const IValue& value, std::vector<Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) collect(item, tensors);
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) collect(value, tensors);
  return tensors;
}

std::vector<Tensor> written_tensors(const OperatorHandle& op, const Stack& arguments) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(op.schema().arguments()[i])) collect(arguments[i], tensors);
  }
  return tensors;
}

// The results that aren't arguments handed back.
std::vector<Tensor> new_tensors(const OperatorHandle& op, const Stack& results) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_written(op.schema().returns()[i])) collect(results[i], tensors);
  }
  return tensors;
}

// Device tensors as the CPU sees them.

size_t bytes_spanned(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Tensor with_flags_of(const Tensor& original, Tensor tensor) {
  tensor._set_conj(original.is_conj());
  tensor._set_neg(original.is_neg());
  if (original.unsafeGetTensorImpl()->is_wrapped_number()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

Tensor blank_like(const Tensor& tensor) {
  return with_flags_of(tensor, at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
}

Tensor snapshot(const Tensor& tensor) {
  Tensor copy = blank_like(tensor);
  if (tensor.numel()) memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), bytes_spanned(tensor));
  return copy;
}

// A tensor that is on the host already is a scalar, which a launch takes by value.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda() || !tensor.numel()) return snapshot(tensor);
  const size_t end = tensor.storage_offset() * tensor.itemsize() + bytes_spanned(tensor);
  TORCH_CHECK(end <= tensor.storage().nbytes(), "A kernel was given a tensor of shape ", tensor.sizes(),
              " whose storage has only ", tensor.storage().nbytes(), " bytes. On a GPU that is an illegal access.");
  void* data = const_cast<void*>(tensor.const_data_ptr());
  return with_flags_of(tensor, at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype())));
}

// Keeps the caller's autograd, autocast, dispatch modes and profiler away from the simulator's own ops.
struct Unobserved {
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
  at::DisableRecordFunctionGuard profiler;
};

// Running an op on the CPU.

Stack call_on_cpu(const OperatorHandle& op, Stack stack, uint64_t seed) {
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice()) stack[i] = c10::Device(c10::kCPU);
    if (op.schema().arguments()[i].name() == "generator") stack[i] = at::detail::createCPUGenerator(seed);
  }
  // Only CUDA's softmax changes the dtype on the way.
  const std::string_view name = name_of(op);
  std::optional<at::ScalarType> narrow_to;
  if ((name == "_softmax" || name == "_log_softmax") && stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(at::kFloat);
    stack[2] = false;
  } else if (name == "_softmax_backward_data" || name == "_log_softmax_backward_data") {
    narrow_to = stack[3].toScalarType();
    stack[3] = stack[0].toTensor().scalar_type();
  }
  op.callBoxed(stack);
  if (narrow_to) stack[0] = stack[0].toTensor().to(*narrow_to);
  return stack;
}

// With one thread for each stream, results don't depend on how many threads the program has set for its own work.
void use_one_thread() {
  at::internal::lazy_init_num_threads();
  if (omp_set_num_threads) omp_set_num_threads(1);
  if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(1);
}

Tensor widened(const Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

// oneDNN gets only contiguous tensors.
Tensor with_gaps(const Tensor& tensor) { return tensor.unsqueeze(-1).repeat_interleave(2, -1).select(-1, 0); }

void execute(const OperatorHandle& op, const Stack& arguments, const std::vector<Tensor>& outputs, uint64_t seed) try {
  use_one_thread();
  Unobserved unobserved;
  c10::InferenceMode inference;
  const std::vector<Tensor> targets = written_tensors(op, arguments);
  const Stack given = is_among(op, kProducts) ? map_tensors(arguments, widened)
                      : is_among(op, kGelus)  ? map_tensors(arguments, with_gaps)
                                              : arguments;
  const std::vector<Tensor> results = new_tensors(op, call_on_cpu(op, given, seed));
  const std::vector<Tensor> written = written_tensors(op, given);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!written[i].is_same(targets[i])) targets[i].copy_(written[i]);
  }
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(results.at(i));
} catch (const c10::Error& error) {
  sim::fail(c10::str(op.operator_name(), ": ", error.what_without_backtrace()));
}

// Rehearsals.

// An op's results, and its written arguments as it leaves them. All tensors are on the meta device.
struct Outcome {
  Stack results;
  std::vector<Tensor> written;
};

Tensor layout_of(const Tensor& tensor) {
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Outcome rehearse(const OperatorHandle& op, const Stack& arguments, Transform stand_in) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), op.operator_name(),
                              " has no CPU kernel. Give it a body in tests/gpu/simulator/aten.py.");
  c10::InferenceMode inference;
  const Stack given = map_tensors(arguments, [&](const Tensor& t) { return t.is_cuda() ? stand_in(t) : snapshot(t); });
  Outcome outcome{map_tensors(call_on_cpu(op, given, 0), layout_of)};
  for (const Tensor& tensor : written_tensors(op, given)) outcome.written.push_back(layout_of(tensor));
  return outcome;
}

// Zeros are valid as indices, and ones as divisors, probabilities and assertions.
Outcome rehearse_on_made_up_data(const OperatorHandle& op, const Stack& arguments) {
  try {
    return rehearse(op, arguments, [](const Tensor& tensor) { return blank_like(tensor).zero_(); });
  } catch (const c10::Error&) {
    return rehearse(op, arguments, [](const Tensor& tensor) { return blank_like(tensor).fill_(1); });
  }
}

void describe(const IValue& value, bool with_floats, std::string& signature) {
  auto append = [&](auto number) { signature.append(reinterpret_cast<const char*>(&number), sizeof(number)); };
  signature += value.tagKind();
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    append(tensor.scalar_type());
    append(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    append(tensor.dim());
    for (int64_t size : tensor.sizes()) append(size);
    for (int64_t stride : tensor.strides()) append(stride);
  } else if (value.isList()) {
    append(value.toListRef().size());
    for (const IValue& item : value.toListRef()) describe(item, with_floats, signature);
  } else if (value.isInt()) {
    append(value.toInt());
  } else if (value.isBool()) {
    append(value.toBool());
  } else if (value.isDouble() && with_floats) {
    append(value.toDouble());
  } else if (value.isString()) {
    signature += value.toStringRef();
  }
}

std::shared_ptr<const Outcome> expected_outcome(const OperatorHandle& op, const Stack& arguments) {
  constexpr size_t kMostKept = 100'000;
  static auto& mutex = *new std::mutex;
  static auto& kept = *new std::unordered_map<std::string, std::shared_ptr<const Outcome>>;

  std::string signature = op.operator_name().name + "." + op.operator_name().overload_name;
  // A float can decide a shape, as in `arange`, but not for an op in place, where it often changes with every step.
  for (const IValue& argument : arguments) describe(argument, !name_of(op).ends_with('_'), signature);
  std::unique_lock lock(mutex);
  if (const auto found = kept.find(signature); found != kept.end()) return found->second;
  lock.unlock();
  auto outcome = std::make_shared<const Outcome>(rehearse_on_made_up_data(op, arguments));
  lock.lock();
  if (kept.size() == kMostKept) kept.clear();
  return kept[signature] = outcome;
}

// Launching.

// The one device that the arguments are on, or nothing if CUDA's kernel would refuse them.
std::optional<c10::Device> common_device(const OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) device = arguments[i].toDevice();
    const bool may_be_scalar = arguments[i].isTensor() && !is_written(op.schema().arguments()[i]);
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      if (may_be_scalar && tensor.is_cpu() && !tensor.dim()) continue;
      if (!tensor.is_cuda() || (device && tensor.device() != *device)) return {};
      device = tensor.device();
    }
  }
  if (device && !device->has_index()) device->set_index(sim::current_device);
  return device;
}

bool waits_for_its_inputs(const OperatorHandle& op, const Stack& arguments) {
  if (!is_among(op, kIndexing)) {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  }
  const std::vector<Tensor> indices = tensors_in(arguments[1]);
  // `tensor[mask] = number` becomes masked_fill_. Any other mask goes through nonzero.
  if (name_of(op) != "index" && indices.size() == 1 && arguments[2].toTensor().is_cpu()) return false;
  return std::ranges::any_of(indices, [](const Tensor& t) { return t.dtype() == at::kBool || t.dtype() == at::kByte; });
}

// Like a real kernel, this advances the CUDA generator at the launch, and leaves the CPU's alone.
at::PhiloxCudaState draw_state(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  const std::optional<int> index = op.schema().argumentIndexWithName("generator");
  if (!index) return {0, 0};
  const IValue& given = arguments[*index];
  at::Generator generator = given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  std::lock_guard lock(generator.mutex());
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(4);
}

// In a graph, the state is on the device, where each replay finds another.
uint64_t seed_of(const at::PhiloxCudaState& state) {
  const uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
  const uint64_t offset = state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
  return std::mt19937_64(std::mt19937_64(seed)() + offset)();
}

// torch compiles a kernel for each dtype, and each is loaded by itself.
std::string kernel_name(const OperatorHandle& op, const Stack& arguments) {
  std::string name(name_of(op));
  for (const IValue& argument : arguments) {
    const std::vector<Tensor> tensors = tensors_in(argument);
    if (!tensors.empty() && tensors[0].is_cuda()) name += toString(tensors[0].scalar_type());
  }
  return name;
}

const IValue& argument_returned(const OperatorHandle& op, const Stack& arguments, const c10::Argument& result) {
  const auto& all = op.schema().arguments();
  const auto found = std::ranges::find_if(all, [&](const c10::Argument& argument) {
    return is_written(argument) && argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
  });
  return arguments.at(found - all.begin());
}

Stack launch(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  Unobserved unobserved;
  std::shared_ptr<const Outcome> outcome;
  if (waits_for_its_inputs(op, arguments)) {
    c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).synchronize();
    outcome = std::make_shared<const Outcome>(rehearse(op, arguments, snapshot));
  } else {
    outcome = expected_outcome(op, arguments);
  }

  const std::vector<Tensor> written = written_tensors(op, arguments);
  for (size_t i = 0; i < written.size(); ++i) {
    const Tensor& layout = outcome->written[i];
    if (written[i].sizes() != layout.sizes()) written[i].resize_(layout.sizes(), layout.suggest_memory_format());
  }
  auto allocate = [&](const Tensor& layout) {
    return at::empty_strided(layout.sizes(), layout.strides(), layout.options().device(device));
  };
  Stack results;
  for (const c10::Argument& result : op.schema().returns()) {
    results.push_back(is_written(result) ? argument_returned(op, arguments, result)
                                         : map_tensors(outcome->results[results.size()], allocate));
  }

  std::vector<Tensor> outputs = new_tensors(op, results);
  for (Tensor& output : outputs) output = on_host(output);
  void* stream;
  aoti_torch_get_current_cuda_stream(device.index(), &stream);
  auto job = [op, given = map_tensors(arguments, on_host), outputs = std::move(outputs),
              state = draw_state(op, arguments, device)] { execute(op, given, outputs, seed_of(state)); };
  sim::launch(sim::stream_of(stream, device.index()), kernel_name(op, arguments), std::move(job));
  return results;
}

// Whether torch's own copy_ gets by with cudaMemcpyAsync and with other ops.
bool is_plain_copy(const Tensor& target, const Tensor& source) {
  return target.device() != source.device() ||
         (target.dtype() == source.dtype() && target.sizes() == source.sizes() && target.is_contiguous() &&
          source.is_contiguous() && target.is_conj() == source.is_conj() && target.is_neg() == source.is_neg());
}

void cuda_kernel(const OperatorHandle& op, Stack* stack) {
  // For copy_ and the foreach ops, what is registered for the CPU serves every device.
  const c10::DispatchKeySet generic(c10::DispatchKey::CPU);
  const std::string_view name = name_of(op);
  const size_t count = op.schema().arguments().size();
  Stack arguments(stack->end() - count, stack->end());

  if (name == "copy_" && is_plain_copy(arguments[0].toTensor(), arguments[1].toTensor())) {
    sim::CopyScope one_copy;
    return op.redispatchBoxed(generic, stack);
  }
  if (name == "_local_scalar_dense") {
    Unobserved unobserved;
    stack->back() = arguments[0].toTensor().cpu().item();
    return;
  }
  if (is_among(op, kIndexing) && arguments[0].toTensor().is_cuda()) {
    arguments[1] = map_tensors(arguments[1], [&](const Tensor& t) { return t.to(arguments[0].toTensor().device()); });
  }
  const std::optional<c10::Device> device = common_device(op, arguments);
  if (!device && name.starts_with("_foreach_")) return op.redispatchBoxed(generic, stack);
  TORCH_CHECK(device, "Expected all tensors to be on the same device, in ", op.operator_name());

  const Stack results = launch(op, arguments, *device);
  stack->resize(stack->size() - count);
  stack->insert(stack->end(), results.begin(), results.end());
}

bool launches_kernels(const OperatorHandle& op) {
  if (!op.operator_name().name.starts_with("aten::") || !op.hasSchema()) return false;
  if (name_of(op) == "copy_") return true;
  const bool is_view = std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.alias_info() && !is_written(result);
  });
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !is_view && !op.hasTag(at::Tag::inplace_view) &&
         !is_among(op, kHostOnly);
}

}  // namespace

extern "C" void simulator_replace_kernels() {
  // torch warns when a kernel is overridden.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard guard(&silent);

  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (launches_kernels(*c10::Dispatcher::singleton().findOp(name))) {
      library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<cuda_kernel>());
    }
  }
}
