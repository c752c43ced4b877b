// What torch needs to believe in cuda:0: an allocator, a device guard, generators and hooks.
// Only torch_ops.cpp includes this; one translation unit parses torch's headers once.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace emulator {

const c10::Device CARD(c10::kCUDA, 0);

// As a float or a double this is NaN, and as an integer it is no valid index.
inline void fill_with_garbage(void *data, size_t bytes) {
  static const auto page = [] {
    std::array<uint32_t, 1024> words;
    words.fill(0x7ff8dead);
    return words;
  }();
  for (size_t at = 0; at < bytes; at += sizeof page)
    std::memcpy(static_cast<char *>(data) + at, &page, std::min(sizeof page, bytes - at));
}

struct Memory {  // shared with torch_backend.py
  std::atomic<int64_t> allocated{0}, peak{0}, limit{INT64_MAX};
} memory;

struct Allocation {
  void *data = nullptr;
  int64_t bytes;

  explicit Allocation(int64_t bytes) : bytes(bytes) {
    // The size is not rounded up, so that AddressSanitizer sees the first byte beyond it.
    if (bytes > memory.limit - memory.allocated || posix_memalign(&data, 256, bytes))
      C10_THROW_ERROR(OutOfMemoryError,
                      c10::str("CUDA out of memory. Tried to allocate ", bytes, " bytes."));
    fill_with_garbage(data, bytes);
    memory.peak = std::max<int64_t>(memory.peak, memory.allocated += bytes);
  }
  ~Allocation() {
    fill_with_garbage(data, bytes);  // for kernels that still hold the address
    std::free(data);
    memory.allocated -= bytes;
  }
};

using Owner = std::shared_ptr<Allocation>;
using Pool = std::vector<Owner>;  // keeps what was allocated during a capture

thread_local int64_t current_stream = 0;  // a stream's id is its handle
Pool *capture_pool = nullptr;
int64_t capture_stream = 0;

struct Allocator : c10::Allocator {
  static void release(void *owner) { delete static_cast<Owner *>(owner); }

  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, CARD};
    auto owner = std::make_shared<Allocation>(bytes);
    if (capture_pool && current_stream == capture_stream) capture_pool->push_back(owner);
    return {owner->data, new Owner(owner), &release, CARD};
  }
  void copy_data(void *to, const void *from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} allocator;

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream stream(int64_t id) { return Stream(Stream::UNSAFE, CARD, id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return CARD; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device device) const override { return setDevice(device), CARD; }
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  // Work is done by the time that its launch returns, so there is nothing to wait for.
  void record(void **, const Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void *, const Stream &) const override {}
  bool queryEvent(void *) const override { return true; }
  bool queryStream(const Stream &) const override { return true; }
  void synchronizeStream(const Stream &) const override {}
  void synchronizeEvent(void *) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// A CPU generator within. A card draws other numbers than a CPU from one seed, and so does this.
struct Generator : c10::GeneratorImpl {
  static constexpr uint64_t SALT = 0x5bd1e995;
  at::Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ SALT);

  Generator() : GeneratorImpl(CARD, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return host.current_seed() ^ SALT; }
  uint64_t seed() override { return host.seed() ^ SALT; }
  void set_offset(uint64_t) override { TORCH_CHECK(false, "offsets are not emulated"); }
  uint64_t get_offset() const override { TORCH_CHECK(false, "offsets are not emulated"); }
  void set_state(const c10::TensorImpl &state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator *clone_impl() const override {
    auto *copy = new Generator;
    copy->host = host.clone();
    return copy;
  }
};

at::Generator &default_generator = *new at::Generator;  // never destroyed: Python shares it

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void *) const override { return CARD; }
  c10::Allocator *getCUDADeviceAllocator() const override { return &allocator; }
  c10::Allocator *getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator &getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
  std::string showConfig() const override { return "  - CUDA is emulated\n"; }
};

inline void install_device() {
  c10::SetAllocator(c10::kCUDA, &allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  // torch looks its hooks up once, and has done so by now, so they are replaced where they lie.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface *>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace emulator
