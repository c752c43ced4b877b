// What a kernel's library and scheduler.cpp know of each other. Each is built with this first.
struct uint3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned long long emulator_block_serial;  // differs for each block that ever runs

void emulator_block_barrier(int line);
void emulator_warp_barrier(unsigned mask);
unsigned long long emulator_shuffle(unsigned mask, unsigned long long bits, unsigned lane,
                                    int line);
void emulator_fence();
void emulator_before_atomic();
void emulator_after_atomic(void *address);
void emulator_first_use_of_shared(void *address, unsigned long bytes);
void cudaGraphSetConditional(unsigned long long handle, unsigned value);
}
#pragma GCC visibility pop
