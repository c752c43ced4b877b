// Hand-written kernels for the emulator's own tests. Each is right unless `fault` plants one.
typedef double f64;
typedef long long i64;
typedef unsigned long long u64;
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64, unsigned int);

enum { NO_BARRIER = 1, WARP_BARRIER_ONLY, NO_FENCE_BEFORE, NO_FENCE_AFTER };

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

template <class T>
__device__ __noinline__ T block_sum(T value, i64 fault) {
  __shared__ T of_warps[32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  if (fault == WARP_BARRIER_ONLY) __syncwarp();
  else if (fault != NO_BARRIER) __syncthreads();
  T sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) sum += of_warps[warp];
  __syncthreads();
  return sum;
}

// The last block to arrive adds up what all blocks found.
extern "C" __global__ void __launch_bounds__(256) total(
    const f64 *values, i64 count, f64 *partials, unsigned *arrivals, f64 *result, i64 fault) {
  __shared__ bool is_last;
  auto strided_sum = [](const f64 *from, i64 first, i64 end, i64 stride) {
    f64 sum = 0;
    for (i64 i = first; i < end; i += stride) sum += from[i];
    return sum;
  };
  i64 first = blockIdx.x * blockDim.x + threadIdx.x;
  f64 sum = block_sum(strided_sum(values, first, count, gridDim.x * blockDim.x), fault);
  if (threadIdx.x == 32) partials[blockIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    if (fault != NO_FENCE_BEFORE) __threadfence();
    is_last = atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1;
    if (fault != NO_FENCE_AFTER) __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  sum = block_sum(strided_sum(partials, threadIdx.x, gridDim.x, blockDim.x), fault);
  if (threadIdx.x == 0) *result = sum, *arrivals = 0;
}

extern "C" __global__ void shuffles(f64 *out) {
  int lane = threadIdx.x % 32;
  out += 4 * threadIdx.x;
  out[0] = __shfl_sync(~0u, (int)threadIdx.x, 5);
  out[1] = __shfl_sync(~0u, (1ll << 40) + threadIdx.x, lane + 1);
  out[2] = __shfl_xor_sync(~0u, threadIdx.x + 0.5f, 3);
  out[3] = __shfl_sync(~0u, (f64)threadIdx.x, 1, 8);
}

// Lanes swap values through shared memory. A shuffle makes them meet, but orders no memory.
extern "C" __global__ void swap_lanes(f64 *out, i64 fault) {
  __shared__ f64 values[32];
  values[threadIdx.x] = threadIdx.x;
  if (fault) warp_sum(1);
  else __syncwarp();
  out[threadIdx.x] = values[threadIdx.x ^ 1];
}

extern "C" __global__ void atomics(int *out) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(out, 2);
  atomicMax(out + 1, index);
  if (atomicCAS(out + 2, 0, index + 1) == 0) atomicAdd(out + 3, 1);
  atomicAdd(out + 5, atomicExch(out + 4, 1));
}

// Threads take instances from a counter, and work on each in a large local array.
extern "C" __global__ void persistent(u64 *next, i64 count, i64 *sums, i64 *owners) {
  for (i64 instance; (instance = atomicAdd(next, 1ull)) < count;) {
    i64 sums_so_far[5000] = {instance};
    for (int i = 1; i < 5000; i++) sums_so_far[i] = sums_so_far[i - 1] + 1;
    sums[instance] = sums_so_far[instance % 5000];
    owners[instance] = blockIdx.x * blockDim.x + threadIdx.x;
  }
}

extern "C" __global__ void read_fresh_shared(f64 *out) {
  if (threadIdx.x) goto end;  // CUDA lets a jump pass the declaration
  __shared__ f64 first[2], second[3][2];
  out[blockIdx.x] = blockIdx.x % 2 ? first[1] : second[2][1];
  first[1] = second[2][1] = 1;
end:;
}

extern "C" __global__ void arithmetic(f64 *out, i64 largest) {
  out[0] = largest + 1 < largest;
  out[1] = sizeof sqrt(2.0f) + sizeof rsqrt(2.0);
  out[2] = hypot(3.0, 4.0) + copysign(rint(2.5), -1.0) + fmod(7.0f, 4.0f) + max(1, 2);
  out[3] = __longlong_as_double(__double_as_longlong(1.0) + (1ll << 52)) * __int_as_float(3 << 29);
}

extern "C" __global__ void diverge(i64 fault) {
  if (fault == 1 && threadIdx.x >= 32) return;
  if (fault == 2 && threadIdx.x == 7) return;
  warp_sum(1);
  if (fault == 3 && threadIdx.x < 32)
    __syncthreads();
  else
    __syncthreads();
}

enum { GLOBAL = 1, SHARED, LOCAL };

extern "C" __global__ void fill(f64 *out, i64 count, i64 fault) {
  __shared__ f64 shared[32];
  f64 local[32];
  i64 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count + (fault == GLOBAL)) return;
  shared[threadIdx.x + (fault == SHARED)] = local[threadIdx.x + (fault == LOCAL)] = index;
  out[index] = fault ? index : shared[threadIdx.x] + local[threadIdx.x];
}

extern "C" __global__ void write_first(f64 *out, i64 fault) { out[fault ? 0 : blockIdx.x] = 1; }

extern "C" __global__ void count_down(i64 *left, u64 handle) {
  cudaGraphSetConditional(handle, (*left)-- > 0);
}
