// A torch device whose memory is the host's and whose kernels are the CPU's.
// stand_in/device.py builds this file, and registers it as `hpu` or as PrivateUse1.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>

// Its header includes every operator, which doubles the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType);
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stream;
using torch::jit::Stack;

c10::DeviceType kind;
DispatchKey backend_key, autocast_key;

Device the_device() { return {kind, 0}; }

void check_index(DeviceIndex index) {
  TORCH_CHECK(index <= 0, Device(kind, index), " does not exist: a process drives one device, whose index is 0");
}

// Claiming

constexpr size_t kMessageBytes = 1024;
void (*on_claim)(char* refusal, size_t capacity);
std::atomic<bool> claimed;

void claim() {
  if (claimed) return;
  char refusal[kMessageBytes] = "";
  on_claim(refusal, kMessageBytes);
  TORCH_CHECK(!refusal[0], refusal);
  claimed = true;
}

// Memory

struct Usage {
  int64_t limit = int64_t{16} << 30, in_use = 0, peak = 0, largest = 0, allocations = 0, frees = 0;
} usage;
std::mutex usage_lock;

struct Block {
  void* data;
  int64_t bytes;
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  c10::free_cpu(block->data);
  std::lock_guard lock(usage_lock);
  usage.in_use -= block->bytes;
  usage.frees++;
}

struct CountingAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    claim();
    auto* block = new Block{c10::alloc_cpu(bytes), static_cast<int64_t>(bytes)};
    std::lock_guard lock(usage_lock);
    usage.in_use += block->bytes;
    usage.peak = std::max(usage.peak, usage.in_use);
    usage.largest = std::max(usage.largest, block->bytes);
    usage.allocations++;
    return {block->data, block, release, the_device()};
  }

  // Only the entries that TorchTPU fills.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    check_index(index);
    claim();
    std::lock_guard lock(usage_lock);
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      (*bytes)[0].current = usage.in_use;
      (*bytes)[0].peak = usage.peak;
    }
    stats.allocation[0].current = usage.allocations - usage.frees;
    return stats;
  }

  // Not marked as an override, because torch 2.9 has no such method.
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) {
    check_index(index);
    claim();
    std::lock_guard lock(usage_lock);
    return {usage.limit - usage.in_use, usage.limit};
  }

  void resetPeakStats(DeviceIndex index) override {
    check_index(index);
    std::lock_guard lock(usage_lock);
    usage.peak = usage.in_use;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
};

// Never freed, because tensors outlive static destructors.
auto* const allocator = new CountingAllocator;

// The operators that compute or copy, and among them the copies from and to the host.
struct Work {
  int64_t operators = 0, uploads = 0, downloads = 0;
} work;

// Random numbers

struct DeviceGenerator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  DeviceGenerator() : GeneratorImpl(the_device(), c10::DispatchKeySet(backend_key)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator;
    copy->host = host.clone();
    return copy;
  }
};

auto* const default_generator = new at::Generator;

// Some kernels take no generator, so the device's state is lent to the CPU's generator for the call.
void swap_with_cpu(const at::Generator& generator) {
  at::Generator cpu = at::detail::getDefaultCPUGenerator(), host = generator.get<DeviceGenerator>()->host;
  Tensor state = cpu.get_state();
  cpu.set_state(host.get_state());
  host.set_state(state);
}

// What torch asks of a device

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kind; }

  Device getDevice() const override {
    if (kind == c10::kHPU) claim();
    return the_device();
  }

  Device exchangeDevice(Device device) const override {
    setDevice(device);
    return getDevice();
  }

  void setDevice(Device device) const override {
    check_index(device.index());
    // Autograd's own thread selects the device too, where an exception would end the process.
    try_claim_tpu();
  }

  // Autograd asks this in every first backward pass, so one on the CPU claims a TPU too.
  DeviceIndex deviceCount() const noexcept override {
    try_claim_tpu();
    return 1;
  }

  void synchronizeDevice(DeviceIndex index) const override {
    check_index(index);
    claim();
  }

  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, the_device()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}

  static void try_claim_tpu() noexcept {
    try {
      if (kind != c10::kHPU) claim();
    } catch (const c10::Error&) {
      // The first allocation reports the refusal.
    }
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return claimed; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Device getDeviceFromPtr(void*) const override { return the_device(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return *default_generator; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<DeviceGenerator>(); }
};

struct GaudiHooks final : Hooks<at::HPUHooksInterface> {
  bool hasHPU() const override { return true; }
};

struct TPUHooks final : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr data = allocator->allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

// torch keeps the first hooks object that it looks up, so the only way to change one is in place.
template <class New, class Old>
void overwrite(const Old& hooks) {
  static_assert(sizeof(New) == sizeof(Old));
  new (const_cast<Old*>(&hooks)) New;
}

// Kernels

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  check_index(device.value_or(the_device()).index());
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(backend_key), c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  check_index(device.value_or(the_device()).index());
  return at::detail::empty_strided_generic(sizes, strides, allocator, c10::DispatchKeySet(backend_key),
                                           c10::dtype_or_default(dtype));
}

// A CPU tensor over the same bytes. Unlike a copy, it keeps undeclared writes such as batch norm's statistics.
Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::DataPtr bytes(tensor.storage().mutable_data(), Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(bytes), c10::GetCPUAllocator(), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// The reverse, which keeps the CPU tensor alive.
Tensor device_view(const Tensor& tensor) {
  auto forget = [](void* owner) { delete static_cast<Tensor*>(owner); };
  c10::DataPtr bytes(tensor.storage().mutable_data(), new Tensor(tensor), forget, the_device());
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(bytes), allocator, /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend_key),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

template <Tensor (*view)(const Tensor&)>
std::vector<Tensor> each(std::vector<Tensor> tensors) {
  for (auto& tensor : tensors) tensor = view(tensor);
  return tensors;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  work.operators++;
  work.uploads += source.is_cpu();
  work.downloads += target.is_cpu();
  host_view(target).copy_(host_view(source));
  return target;
}

void copy_each(at::TensorList targets, at::TensorList sources, bool) {
  TORCH_CHECK(targets.size() == sources.size(), "Tensor lists must have the same number of tensors");
  work.operators++;
  auto is_plain = [](const Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); };
  for (size_t i = 0; i < targets.size(); i++) {
    const Tensor &target = targets[i], &source = sources[i];
    TORCH_CHECK(target.device() == source.device(), "Expected all tensors to be on the same device");
    if (target.sizes() == source.sizes() && target.dtype() == source.dtype() && is_plain(target) && is_plain(source)) {
      if (target.numel()) std::memmove(target.mutable_data_ptr(), source.const_data_ptr(), target.nbytes());
    } else {
      host_view(target).copy_(host_view(source));
    }
  }
}

// For kernels that only edit a tensor's description, and so work on any device.
void run_unchanged(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  work.operators++;
  const auto& schema = op.schema();
  std::vector<std::pair<Tensor, Tensor>> views;
  at::Generator generator = *default_generator;

  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool indexes = value->isList() && argument.name() == "indices";
    if (value->isDevice()) *value = Device(c10::kCPU);
    if (value->isGenerator()) {
      generator = value->toGenerator();
      TORCH_CHECK(generator.device().type() == kind, "Expected a '", kind, "' device type for generator but found '",
                  generator.device().type(), "'");
      *value = IValue();
    }
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      if (tensor.device().type() == kind) return views.emplace_back(tensor, host_view(tensor)).second;
      TORCH_CHECK(indexes || (tensor.dim() == 0 && !written), "Expected all tensors to be on the same device, but ",
                  schema.name(), " got ", argument.name(), " on ", tensor.device(), " and others on ", the_device());
      return tensor;
    });
    ++value;
  }

  {
    bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) swap_with_cpu(generator);
    auto restore = c10::make_scope_exit([&] {
      if (draws) swap_with_cpu(generator);
    });
    run_unchanged(op, stack);
  }

  // A kernel may resize its `out` argument, which parts the view from the tensor.
  for (const auto& [tensor, view] : views) {
    bool same_layout = view.sizes() == tensor.sizes() && view.strides() == tensor.strides();
    if (same_layout && view.storage().data() == tensor.storage().data()) continue;
    Tensor result = view.clone();
    copy_from(result, tensor.resize_(result.sizes()), false);
  }

  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& result) {
      for (const auto& [tensor, view] : views) {
        if (view.is_same(result)) return tensor;
      }
      Tensor tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
      if (result.numel()) std::memcpy(tensor.data_ptr(), result.const_data_ptr(), tensor.storage().nbytes());
      return tensor;
    });
  }
}

template <bool lower>
void autocast(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(autocast_key);
  auto dtype = lower ? at::autocast::get_autocast_dtype(kind) : at::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      bool eligible = tensor.device().type() == kind && tensor.is_floating_point();
      return eligible && tensor.scalar_type() != at::kDouble ? tensor.to(dtype) : tensor;
    });
  }
  op.callBoxed(stack);
}

torch::Library& library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void implement(DispatchKey key, std::initializer_list<const char*> names) {
  auto& aten = library("aten", key);
  for (const char* name : names) aten.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

void register_kernels() {
  library("aten", backend_key)
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("_copy_from", copy_from);
  implement<run_unchanged>(backend_key, {"as_strided", "view", "unfold", "_reshape_alias", "view_as_real",
                                         "view_as_complex", "resize_", "is_set_to", "set_.source_Storage",
                                         "set_.source_Storage_storage_offset", "set_.source_Tensor"});
  // These have a generic kernel that outranks the fallback, and either raises or rounds unlike the CPU's.
  implement<run_on_host>(backend_key,
                         {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"});
  // TorchTPU has a kernel for it. On Gaudi it is a copy for each tensor.
  if (kind != c10::kHPU) library("aten", backend_key).impl("_foreach_copy_", copy_each);
  library("_", backend_key).fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  (new torch::Library(torch::Library::DEF, "stand_in", {}, __FILE__, __LINE__))
      ->def("host_views", each<host_view>)
      .def("device_views", each<device_view>);

  implement<autocast<true>>(autocast_key, {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d",
                                           "conv3d", "conv_transpose1d", "conv_transpose2d.input",
                                           "conv_transpose3d.input", "scaled_dot_product_attention"});
  implement<autocast<false>>(autocast_key, {"cross_entropy_loss", "nll_loss", "mse_loss", "l1_loss", "kl_div",
                                            "binary_cross_entropy", "binary_cross_entropy_with_logits"});
  library("_", autocast_key).fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

extern "C" {

void register_device(bool gaudi, decltype(on_claim) callback) {
  kind = gaudi ? c10::kHPU : c10::kPrivateUse1;
  backend_key = gaudi ? DispatchKey::HPU : DispatchKey::PrivateUse1;
  autocast_key = gaudi ? DispatchKey::AutocastHPU : DispatchKey::AutocastPrivateUse1;
  on_claim = callback;
  if (gaudi) {
    // A CUDA wheel refuses a second built-in accelerator, so it is made to look like a CPU wheel.
    overwrite<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
    overwrite<GaudiHooks>(at::detail::getHPUHooks());
  } else {
    at::RegisterPrivateUse1HooksInterface(new TPUHooks);
  }
  c10::SetAllocator(kind, allocator);
  c10::impl::DeviceGuardImplRegistrar(kind, new Guard);
  register_kernels();
}

void set_default_generator(c10::GeneratorImpl* generator) {
  *default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

Usage* memory_usage() { return &usage; }

Work* work_done() { return &work; }
}
