// Runs a kernel's grid on one CPU thread, with a fiber for each CUDA thread. kernels.py calls it.
//
// A few blocks are resident at once, each in a slot with its own stacks and its own copy of the
// kernel's library, and so its own shared memory. A warp runs as far ahead as barriers let it. An
// atomic passes the turn on, so that work taken from a counter spreads over threads and blocks.
//
// This file is never instrumented. It tells TSan what orders memory on a card: barriers, atomics
// with fences, and the ends of kernels. Blocks that follow each other in a slot look ordered too.
#include <sys/mman.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>

using u64 = unsigned long long;

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
u64 emulator_block_serial;

#define WEAK __attribute__((weak, visibility("default")))
WEAK void *__tsan_get_current_fiber();
WEAK void *__tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void *fiber, unsigned flags);
WEAK void __tsan_acquire(void *clock);
WEAK void __tsan_release(void *clock);
WEAK void __asan_unpoison_memory_region(void *address, size_t bytes);

// swapcontext would make a system call for the signal mask each time. The resumed thread gets
// `result`. It is reached by a jump: the processor would predict a return to the wrong place.
__attribute__((visibility("hidden"))) u64 switch_stack(void **save, void *resume, u64 result);
asm(R"(
  .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  mov %rdx, %rax
  pop %rcx
  jmp *%rcx
)");
}

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_SLOTS = 4, MAX_CONDITIONS = 256;
constexpr size_t MAX_SHARED_BYTES = 48 << 10;
// A card allows 512 KiB. Stacks lie an odd number of pages apart, to spread over the TLB's sets.
constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 33 << 12;
constexpr u64 GARBAGE = 0x7ff8dead7ff8dead;  // NaN as one double and as two floats

// What a thread waits for: one of these, plus KINDS times the line of the source.
enum { READY, EXITED, PAUSED, BLOCK_BARRIER, WARP_BARRIER, SHUFFLE, KINDS = 8 };

struct Warp {
  u64 values[2][WARP];  // two rounds, since a lane may start the next before all have read
  unsigned rounds;
  u64 clocks[2];
};

struct Thread {
  void *stack_pointer;
  Thread *next;  // runs after this one
  Warp *warp;
  const u64 *shuffled;  // where the result of its last shuffle lies
  unsigned index, wait;
  void *fiber;
  char *stack;
  bool has_fenced;
  void *last_atomic;
};

struct Block {
  Thread threads[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP];
  void (*entry)(const char *);
  bool is_resident;
  unsigned index, barriers;
  u64 serial;
  size_t shared_bytes;
  u64 clocks[2], start_clock, end_clock;  // only their addresses matter
};

struct Outcome {  // shared with kernels.py
  char error[256];
  u64 handles[MAX_CONDITIONS], values[MAX_CONDITIONS];
};

Block slots[MAX_SLOTS], *block;
Thread scheduler, *thread;
const char *parameters;
Outcome outcome;
int conditions;
u64 random_state, blocks_started, card_clock;

#ifdef THREAD_SANITIZER
constexpr bool TSAN = true;
#else
constexpr bool TSAN = false;
#endif

void release(void *clock) { if (TSAN) __tsan_release(clock); }
void acquire(void *clock) { if (TSAN) __tsan_acquire(clock); }

unsigned random_below(unsigned bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX
  return (random_state >> 32) * bound >> 32;
}

// Visits 0 to count - 1 from a random start, forwards or backwards.
struct Order {
  unsigned count, start = random_below(count), is_backwards = random_below(2);

  unsigned operator[](unsigned turn) const {
    unsigned at = start + (is_backwards ? count - turn : turn);
    return at >= count ? at - count : at;
  }
};

inline u64 switch_to(Thread *next) {
  Thread *previous = thread;
  thread = next;
  threadIdx.x = next->index;
  if (TSAN) __tsan_switch_to_fiber(next->fiber, /* without ordering memory */ 1);
  return switch_stack(&previous->stack_pointer, next->stack_pointer, *next->shuffled);
}

inline u64 wait_for(unsigned kind, unsigned line = 0) {
  thread->wait = kind + KINDS * line;
  return switch_to(thread->next);
}

// Ends the launch. A thread that calls this is never resumed.
void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(outcome.error, sizeof outcome.error, format, values);
  va_end(values);
  if (thread != &scheduler) switch_to(&scheduler);
}

[[noreturn]] void thread_main() {
  for (;;) {
    acquire(&block->start_clock);
    block->entry(parameters);
    release(&block->end_clock);
    wait_for(EXITED);
  }
}

void prepare_fiber(Thread &fresh) {
  if (!fresh.stack) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *region = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (region == MAP_FAILED) return fail("there is no memory for a thread's stack");
    mprotect(region, GUARD_BYTES, PROT_NONE);
    fresh.stack = static_cast<char *>(region) + GUARD_BYTES;
    fresh.shuffled = &GARBAGE;
    if (TSAN) fresh.fiber = __tsan_create_fiber(0);
  } else if (__asan_unpoison_memory_region) {
    __asan_unpoison_memory_region(fresh.stack, STACK_BYTES);  // a failed launch left frames
  }
  // Stacks are staggered, or their tops would all compete for the same sets of the cache.
  auto **top = reinterpret_cast<void **>(fresh.stack + STACK_BYTES - fresh.index * 320 % 4096);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void *>(thread_main);
  fresh.stack_pointer = top - 8;  // beneath the six registers that switch_stack pops
}

unsigned warp_count() { return (blockDim.x + WARP - 1) / WARP; }

void start_block(Block &slot, unsigned index) {
  slot.is_resident = true;
  slot.index = index;
  slot.serial = ++blocks_started;
  slot.shared_bytes = 0;
  for (unsigned i = 0; i < blockDim.x; i++) {
    Thread &fresh = slot.threads[i];
    fresh.index = i, fresh.warp = &slot.warps[i / WARP], fresh.wait = READY;
    if (TSAN) fresh.has_fenced = false, fresh.last_atomic = nullptr;
    if (!fresh.stack_pointer) prepare_fiber(fresh);
  }
  for (unsigned lane = blockDim.x % WARP; lane && lane < WARP; lane++)
    for (auto &round : slot.warps[blockDim.x / WARP].values) round[lane] = GARBAGE;
}

void fail_for_divergence(const Thread &one, const Thread &other) {
  const char *names[] = {"", "has exited", "", "is at __syncthreads", "is at __syncwarp",
                         "is at a shuffle"};
  char places[2][64];
  for (int i = 0; i < 2; i++) {
    unsigned wait = (i ? other : one).wait;
    snprintf(places[i], 64, wait / KINDS ? "%s on line %u" : "%s", names[wait % KINDS],
             wait / KINDS);
  }
  fail("divergence in block %u: thread %u %s, but thread %u %s", block->index, one.index,
       places[0], other.index, places[1]);
}

// Returns false if a lane has paused, and true once all have exited or reached __syncthreads.
bool run_warp(unsigned number) {
  Thread *lanes = block->threads + number * WARP;
  unsigned count = blockDim.x - number * WARP < WARP ? blockDim.x - number * WARP : WARP;
  Order order{count};
  Thread *first = &scheduler;
  for (unsigned turn = 0; turn < count; turn++) {
    Thread &lane = lanes[order[turn]];
    if (lane.wait == READY || lane.wait == PAUSED) lane.next = first, first = &lane;
  }
  if (first == &scheduler) return true;
  for (bool all_are_chained = false;; all_are_chained = true) {
    switch_to(first);
    if (outcome.error[0]) return false;
    unsigned wait = lanes[0].wait, differences = 0;
    for (unsigned i = 1; i < count; i++) differences |= lanes[i].wait ^ wait;
    if (differences) {
      for (unsigned i = 0; i < count; i++)
        if (lanes[i].wait == PAUSED) return false;
      Thread *other = lanes + 1;
      while (other->wait == wait) other++;
      return fail_for_divergence(lanes[0], *other), false;
    }
    if (wait % KINDS < WARP_BARRIER) return wait != PAUSED;
    lanes->warp->rounds++;
    if (all_are_chained) continue;
    first = &scheduler;
    for (unsigned turn = 0; turn < count; turn++)
      lanes[order[turn]].next = first, first = &lanes[order[turn]];
  }
}

// Runs until the block ends, or until a thread of it has paused.
void run_block(Block &slot) {
  block = &slot;
  blockIdx.x = slot.index;
  emulator_block_serial = slot.serial;
  for (;;) {
    Order order{warp_count()};
    bool all_wait = true;
    for (unsigned turn = 0; turn < order.count && !outcome.error[0]; turn++)
      all_wait &= run_warp(order[turn]);
    if (!all_wait) return;
    for (unsigned i = WARP; i < blockDim.x; i += WARP)
      if (slot.threads[i].wait != slot.threads[0].wait)
        return fail_for_divergence(slot.threads[0], slot.threads[i]);
    if (slot.threads[0].wait == EXITED) break;
    slot.barriers++;
    for (unsigned i = 0; i < blockDim.x; i++) slot.threads[i].wait = READY;
  }
  slot.is_resident = false;
}

// Lets the slot's next block see what the last one did, since it gets the same shared memory.
// A fiber of the slot carries that across: through the scheduler, all slots would learn of it.
void order_slot(Block &slot) {
  if (!TSAN) return;
  __tsan_switch_to_fiber(slot.threads[0].fiber, 1);
  acquire(&slot.end_clock);
  release(&slot.start_clock);
  __tsan_switch_to_fiber(scheduler.fiber, 1);
}

void run_grid(unsigned slot_count) {
  Order order{gridDim.x};
  for (unsigned started = 0, ended = 0; ended < gridDim.x;) {
    for (unsigned i = 0; i < slot_count; i++) {
      Block &slot = slots[i];
      if (!slot.is_resident && started < gridDim.x) start_block(slot, order[started++]);
      if (slot.is_resident && !outcome.error[0]) {
        run_block(slot);
        if (!slot.is_resident) ended++, order_slot(slot);
      }
      if (outcome.error[0]) return;
    }
  }
}

void require_full(unsigned mask) {
  if (mask != ~0u) fail("only the full mask is emulated, not %#x", mask);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void emulator_block_barrier(int line) {
  void *clock = &block->clocks[block->barriers & 1];
  release(clock);
  wait_for(BLOCK_BARRIER, line);
  acquire(clock);
}

void emulator_warp_barrier(unsigned mask) {
  require_full(mask);
  void *clock = &thread->warp->clocks[thread->warp->rounds & 1];
  release(clock);
  wait_for(WARP_BARRIER);
  acquire(clock);
}

u64 emulator_shuffle(unsigned mask, u64 bits, unsigned lane, int line) {
  require_full(mask);
  u64 *values = thread->warp->values[thread->warp->rounds & 1];
  values[thread->index % WARP] = bits;
  thread->shuffled = values + lane;
  return wait_for(SHUFFLE, line);
}

// A fence before an atomic publishes this thread's past, and one after it takes in others'.
void emulator_fence() {
  thread->has_fenced = true;
  if (thread->last_atomic) acquire(thread->last_atomic);
}

void emulator_before_atomic() { wait_for(PAUSED); }

void emulator_after_atomic(void *address) {
  thread->last_atomic = address;
  if (thread->has_fenced) release(address);
}

void emulator_first_use_of_shared(void *address, unsigned long bytes) {
  if ((block->shared_bytes += bytes) > MAX_SHARED_BYTES)
    fail("a block may have %zu bytes of static shared memory", MAX_SHARED_BYTES);
  auto *data = static_cast<char *>(address);
  size_t at = 0;
  for (; at + 8 <= bytes; at += 8) memcpy(data + at, &GARBAGE, 8);
  memcpy(data + at, &GARBAGE, bytes - at);
}

void cudaGraphSetConditional(u64 handle, unsigned value) {
  if (conditions == MAX_CONDITIONS) fail("the kernel sets too many conditions");
  outcome.handles[conditions] = handle;
  outcome.values[conditions++] = value;
}

Outcome *emulator_start(u64 seed) {
  random_state = seed;
  return &outcome;
}

// Returns how many conditions the kernel set, or -1 if it broke a rule. Not re-entrant.
int emulator_launch(void (**entries)(const char *), unsigned slot_count, unsigned blocks,
                    unsigned threads, const char *buffer) {
  gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
  parameters = buffer, conditions = 0, outcome.error[0] = 0;
  thread = &scheduler, scheduler.shuffled = &GARBAGE;
  if (TSAN) scheduler.fiber = __tsan_get_current_fiber();
  acquire(&card_clock);  // the last launch may have come from another thread of the host
  for (unsigned i = 0; i < slot_count; i++) {
    slots[i].entry = entries[i];
    release(&slots[i].start_clock);
  }
  run_grid(slot_count);
  for (unsigned i = 0; i < slot_count; i++) acquire(&slots[i].end_clock);
  release(&card_clock);
  if (!outcome.error[0]) return conditions;
  for (Block &slot : slots) {
    slot.is_resident = false;
    for (Thread &abandoned : slot.threads) abandoned.stack_pointer = nullptr;
  }
  return -1;
}

}  // extern "C"
#pragma GCC visibility pop
