// Every op of torch on cuda:0: CUDA's rules are checked, then the CPU kernel runs on the same
// memory, or is kept for later during a capture. torch_backend.py loads this, and decides what
// syncs and what is captured.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "torch_tensors.h"

namespace emulator {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Op = c10::OperatorHandle;
using Stack = torch::jit::Stack;
using Names = std::set<std::string>;

// These only handle shapes and storage, so their CPU kernels serve any device, as views' do.
const Names METADATA = {"resize_", "set_", "is_set_to"};
const Names SPARSE_METADATA = {
    "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_", "empty",
    "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_",
    "sparse_resize_", "sparse_resize_and_clear_", "_sparse_coo_tensor_with_dims",
    "_sparse_coo_tensor_with_dims_and_tensors"};
// Besides pointwise ops, these take a CPU tensor with no dimensions as a number.
const Names TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_",
                                "where", "floor_divide", "floor_divide_", "complex", "rsub"};
// Their CUDA kernels read the value to fill with on the host.
const Names READ_THEIR_VALUE = {"masked_fill_", "index_fill_"};
// cuBLAS has no integers.
const Names PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addmv", "addmv_", "dot"};

std::string name_of(const Op &op) { return op.schema().name().substr(sizeof "aten::" - 1); }

// Beneath this, no dispatch mode, autograd or profiler sees the CPU ops that do the card's work.
struct Unobserved {
  c10::impl::ForceDispatchKeyGuard keys{
      DispatchKeySet(DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
          c10::python_ks};
  at::DisableRecordFunctionGuard profiler;
};

// Calls Python, which may raise. For a "launch", it returns whether a capture takes the op.
bool report(const char *event, const std::string &text, int64_t number = 0) {
  static auto hook = c10::Dispatcher::singleton().findSchemaOrThrow("emulator::report", "");
  Stack stack{event, text, number};
  hook.callBoxed(stack);
  return stack[0].toBool();
}

void check_devices(const Op &op, const std::string &name, const Stack &arguments) {
  bool takes_scalars = op.hasTag(at::Tag::pointwise) || TAKE_CPU_SCALARS.count(name);
  for (size_t i = 0; i < arguments.size(); i++) {
    auto &formal = op.schema().arguments()[i];
    bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
    bool is_index = formal.name() == "indices" && arguments[i].isOptionalTensorList();
    for (auto &tensor : tensors_in(arguments[i])) {
      if (is_index && !tensor.is_cuda()) {
        report("to_device", name);
      } else if (is_index) {
        if (tensor.scalar_type() == c10::kBool) report("sync", name);  // it calls nonzero
      } else if (tensor.is_cuda()) {
        if (formal.name() == "value" && READ_THEIR_VALUE.count(name)) report("to_host", name);
      } else if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        TORCH_CHECK(name == "copy_" || (tensor.dim() == 0 && takes_scalars && !is_written),
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, cuda:0 and cpu! (argument ", formal.name(), " of ", name, ")");
      }
    }
  }
}

Stack host_arguments(const Op &op, const Stack &arguments, const Convert &convert) {
  Stack made;
  for (size_t i = 0; i < arguments.size(); i++) {
    auto &value = arguments[i];
    if (value.isDevice()) {
      made.emplace_back(c10::Device(c10::kCPU));
    } else if (op.schema().arguments()[i].name() == "generator") {
      auto generator = value.isNone() ? default_generator : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      made.emplace_back(generator.get<Generator>()->host);
    } else {
      made.push_back(map_tensors(value, [&](const Tensor &tensor) {
        return tensor.is_cuda() ? map_parts(tensor, convert) : tensor;
      }));
    }
  }
  return made;
}

Stack call_on_host(const Op &op, Stack stack) {
  // The CPU's log_sigmoid keeps a buffer for its derivative, and CUDA's does not.
  if (op.schema().name() == "aten::log_sigmoid_backward")
    stack[2] = stack[1].toTensor().abs().neg().exp();
  op.callBoxed(stack);
  if (op.schema().name() == "aten::log_sigmoid_forward" && op.schema().overload_name().empty())
    stack[1] = stack[1].toTensor().new_empty({0});
  return stack;
}

// A card finds a bad index only in the kernel, and is of no further use to the process.
bool is_device_assert(const std::string &message) {
  auto has = [&](const char *words) { return message.find(words) != message.npos; };
  return (has("out of bounds") || has("out of range") || has("out of DATA bounds")) &&
         !has("imension out of range") && !has("storage of size") && !has("selected index k");
}

// Gives the op's results to the card. A CPU kernel may have resized or replaced what it wrote to.
Stack card_results(const Op &op, const Stack &arguments, const Stack &host, Stack results,
                   bool with_values) {
  auto on_device = tensors_in(arguments), on_host = tensors_in(host);
  Convert upload = with_values ? copy_on_card : garbage_on_card;
  for (size_t i = 0; i < arguments.size(); i++) {
    auto *alias = op.schema().arguments()[i].alias_info();
    if (!alias || !alias->isWrite()) continue;
    auto targets = tensors_in(arguments[i]), written = tensors_in(host[i]);
    for (size_t k = 0; k < targets.size(); k++) {
      auto &target = targets[k], &source = written[k];
      if (!target.is_cuda()) continue;
      if (target.layout() != c10::kStrided) {
        if (with_values)
          target.unsafeGetTensorImpl()->shallow_copy_from(
              map_parts(source, upload).getIntrusivePtr());
        continue;
      }
      if (target.sizes() != source.sizes() || target.strides() != source.strides()) {
        target.resize_(source.sizes());
        target.as_strided_(source.sizes(), source.strides());
      }
      if (with_values && target.storage().data() != source.storage().data())
        host_view(target).copy_(source);
    }
  }
  for (auto &result : results)
    result = map_tensors(result, [&](const Tensor &tensor) {
      for (size_t i = 0; i < on_host.size(); i++)
        if (tensor.is_same(on_host[i])) return on_device[i];
      return map_parts(tensor, upload);
    });
  return results;
}

// An op as a graph holds it: addresses, numbers and the generator's state are fixed.
struct CapturedOp {
  Op op;
  Stack arguments, results;
  std::vector<std::weak_ptr<Allocation>> operands;

  Tensor fix(const Tensor &dense) {
    auto &data = dense.storage().data_ptr();
    if (auto *owner = data.cast_context<Owner>(&Allocator::release)) operands.push_back(*owner);
    return host_view(dense);
  }

  void run() const {
    for (auto &operand : operands)
      TORCH_CHECK(!operand.expired(), "its memory was freed after the capture");
    auto made = tensors_in(call_on_host(op, with_generators_cloned(arguments)));
    auto fixed = tensors_in(results);
    for (size_t i = 0; i < made.size(); i++) {
      auto from = parts(made[i]), to = parts(fixed[i]);
      for (size_t k = 0; k < from.size(); k++)
        if (to[k].storage().data() != from[k].storage().data()) to[k].copy_(from[k]);
    }
  }

  static Stack with_generators_cloned(Stack stack) {
    for (auto &value : stack)
      if (value.isGenerator()) value = value.toGenerator().clone();
    return stack;
  }
};

Stack capture(const Op &op, const Stack &arguments) {
  // The operands hold nothing yet, so the results' shapes come from a run on dummies. Zeros suit
  // indices, and ones suit divisors.
  auto rehearse = [&](int value) {
    auto host = host_arguments(op, arguments, [&](auto &part) { return host_dummy(part, value); });
    return card_results(op, arguments, host, call_on_host(op, host), false);
  };
  Stack results;
  try {
    results = rehearse(0);
  } catch (const c10::OutOfMemoryError &) {
    throw;
  } catch (const std::exception &) {
    results = rehearse(1);
  }
  auto *node = new CapturedOp{op};
  Convert fix = [&](const Tensor &part) { return node->fix(part); };
  Stack frozen = arguments;
  for (auto &value : frozen)
    value = map_tensors(value, [](const Tensor &tensor) {
      bool is_fixed = tensor.is_cuda() || tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return is_fixed ? tensor : tensor.clone();
    });
  node->arguments = CapturedOp::with_generators_cloned(host_arguments(op, frozen, fix));
  for (auto &tensor : tensors_in(results))
    node->results.emplace_back(tensor.is_cuda() ? map_parts(tensor, fix) : tensor);
  report("captured", name_of(op), reinterpret_cast<int64_t>(node));
  return results;
}

Stack execute(const Op &op, const Stack &arguments) {
  auto host = host_arguments(op, arguments, host_view);
  Stack results;
  try {
    results = call_on_host(op, host);
  } catch (const c10::Error &error) {
    if (is_device_assert(error.msg()))
      report("broken", "device-side assert in " + name_of(op) + ": " + error.msg());
    throw;
  }
  return card_results(op, arguments, host, results, true);
}

void launch(const Op &op, Stack *stack) {
  Unobserved unobserved;
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  auto name = name_of(op);
  check_devices(op, name, arguments);
  TORCH_CHECK_NOT_IMPLEMENTED(
      !PRODUCTS.count(name) || !c10::isIntegralType(arguments[0].toTensor().scalar_type(), true),
      name, " is not implemented for integers on CUDA");
  if (name == "copy_") {
    auto &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (to.is_cuda() != from.is_cuda() && to.numel())
      report(to.is_cuda() ? "to_device" : "to_host", name, arguments[2].toBool());
  }
  auto results = report("launch", name) ? capture(op, arguments) : execute(op, arguments);
  stack->insert(stack->end(), results.begin(), results.end());
}

template <DispatchKey key>
void use_cpu_kernel(const Op &op, Stack *stack) {
  op.redispatchBoxed(DispatchKeySet(key), stack);
}

using Dtype = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Device = std::optional<c10::Device>;
using Pinned = std::optional<bool>;
const DispatchKeySet DENSE(DispatchKey::CUDA);

Tensor empty(c10::IntArrayRef sizes, Dtype dtype, Layout, Device device, Pinned,
             std::optional<c10::MemoryFormat> format) {
  Guard().setDevice(device.value_or(CARD));
  return at::detail::empty_generic(sizes, &allocator, DENSE, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Dtype dtype, Layout,
                     Device device, Pinned) {
  Guard().setDevice(device.value_or(CARD));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, DENSE,
                                           c10::dtype_or_default(dtype));
}

Tensor zero_tensor(c10::IntArrayRef sizes, Dtype dtype, Layout, Device, Pinned) {
  static struct : Allocator {
    c10::DataPtr allocate(size_t) override { return {nullptr, CARD}; }
  } no_memory;
  return at::detail::empty_generic(sizes, &no_memory, DENSE.add(DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

bool is_view(const Op &op) {
  auto &results = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) ||
         (!results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite());
}

// Gives `card` a kernel for each op that has one for `host`, and none yet.
template <DispatchKey host>
void mirror(torch::Library &library, DispatchKey card) {
  auto &dispatcher = c10::Dispatcher::singleton();
  for (auto &full : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full);
    if (!op || full.getNamespace() != "aten" || !op->hasKernelForDispatchKey(host) ||
        op->hasKernelForDispatchKey(card))
      continue;
    auto name = name_of(*op);
    bool is_shared = is_view(*op) || METADATA.count(name) ||
                     (host != DispatchKey::CPU && SPARSE_METADATA.count(name));
    library.impl(c10::toString(full).c_str(),
                 torch::dispatch(card, is_shared
                     ? torch::CppFunction::makeFromBoxedFunction<&use_cpu_kernel<host>>()
                     : torch::CppFunction::makeFromBoxedFunction<&launch>()));
  }
}

void set_default_generator(const Op &, Stack *stack) {
  default_generator = torch::jit::pop(*stack).toGenerator();
}

extern "C" {

Memory *emulator_install() {
  using torch::CppFunction;
  using torch::Library;
  install_device();
  auto &own = *new Library(Library::FRAGMENT, "emulator", std::nullopt, __FILE__, __LINE__);
  own.def("set_default_generator(Generator generator) -> ()",
          CppFunction::makeFromBoxedFunction<&set_default_generator>());
  auto &aten = *new Library(Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  aten.impl("empty.memory_format", torch::dispatch(DispatchKey::CUDA, empty));
  aten.impl("empty_strided", torch::dispatch(DispatchKey::CUDA, empty_strided));
  aten.impl("_efficientzerotensor", torch::dispatch(DispatchKey::CUDA, zero_tensor));
  // These are composites that would reach for a CUDA kernel without the dispatcher.
  for (auto name : {"copy_", "_foreach_copy_", "convolution", "convolution_backward"})
    aten.impl(name,
              torch::dispatch(DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<&launch>()));
  mirror<DispatchKey::CPU>(aten, DispatchKey::CUDA);
  mirror<DispatchKey::SparseCPU>(aten, DispatchKey::SparseCUDA);
  mirror<DispatchKey::SparseCsrCPU>(aten, DispatchKey::SparseCsrCUDA);
  return &memory;
}

int64_t emulator_get_stream() { return current_stream; }
void emulator_set_stream(int64_t stream) { current_stream = stream; }

Pool *emulator_new_pool() { return new Pool; }
void emulator_free_pool(Pool *pool) { delete pool; }
void emulator_allocate_to(Pool *pool) { capture_pool = pool, capture_stream = current_stream; }

void emulator_free_op(CapturedOp *op) { delete op; }

// Returns what went wrong, if anything.
const char *emulator_run_op(const CapturedOp *op) {
  static thread_local std::string message;
  try {
    Unobserved unobserved;
    op->run();
    return nullptr;
  } catch (const c10::Error &error) {
    message = error.msg();
  } catch (const std::exception &error) {
    message = error.what();
  }
  return message.c_str();
}

}  // extern "C"
}  // namespace emulator
