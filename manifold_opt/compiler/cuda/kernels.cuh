// What every generated kernel shares. A team is a thread, a warp or a block, and `rank` counts its
// threads from 0. Nothing is const or restrict, since a kernel reads what it has itself written.
typedef double f64;
typedef float f32;
typedef long long i64;
typedef unsigned long long u64;
typedef int i32;
typedef unsigned u32;
typedef unsigned char u8;

#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
#define CHOOSE(T, mask, a, b) ((mask) ? (a) : (b))
#define WHOLE_WARP 0xffffffffu

extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64, unsigned int);

// Long functions are called, since a copy at each use would slow the compiler down.
#define UNARY(f) template <class T> OUTLINE T call_##f(T x) { return f(x); }
#define BINARY(f) template <class T> OUTLINE T call_##f(T x, T y) { return f(x, y); }
UNARY(exp) UNARY(expm1) UNARY(exp2) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10) UNARY(erf)
UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh)
UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod)

// A macro, so that a tool which finds divergent barriers can tell their lines apart.
#define BARRIER(THREADS) (THREADS > 32 ? __syncthreads() : THREADS > 1 ? __syncwarp() : (void)0)

template <class T> INLINE T exchange(T x, int distance) {
  return (T)__shfl_xor_sync(WHOLE_WARP, +x, distance);
}

// Combines the values of THREADS neighbours in a fixed order. A whole warp must call it together.
// If they are a warp or a block, all of them get the same bits.
template <int THREADS, class Op, class T> INLINE T reduce(T x) {
#pragma unroll
  for (int distance = (THREADS < 32 ? THREADS : 32) / 2; distance; distance /= 2)
    x = Op::of(x, exchange(x, distance));
  if constexpr (THREADS == 32) x = (T)__shfl_sync(WHOLE_WARP, +x, 0);
  if constexpr (THREADS > 32) {
    __shared__ T of_warps[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / 32; warp++) x = Op::of(x, of_warps[warp]);
    __syncthreads();
  }
  return x;
}

template <int THREADS, class Op, class T> OUTLINE T reduce_team(T x) {
  return reduce<THREADS, Op>(x);
}

// True in the block that gets here last, which then sees all that the others have written.
OUTLINE bool is_last_block(u32 *arrived) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;  // which leaves it at 0 again
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// The number of an instance that no team has taken yet, for all threads of the team.
template <int THREADS> INLINE i64 next_instance(i64 *taken, u32 rank) {
  i64 instance = rank == 0 ? (i64)atomicAdd((u64 *)taken, 1ULL) : 0;
  if constexpr (THREADS == 32) instance = __shfl_sync(WHOLE_WARP, instance, 0);
  if constexpr (THREADS > 32) {
    __shared__ i64 shared;
    if (rank == 0) shared = instance;
    __syncthreads();
    instance = shared;
    __syncthreads();
  }
  return instance;
}

template <int LENGTH, i64 A, i64 B, class T> INLINE T dot(T *a, T *b) {
  T sum = 0;
#pragma unroll 4
  for (int k = 0; k < LENGTH; k++) sum += a[k * A] * b[k * B];
  return sum;
}

// `csr` holds the addresses of the rows' starts, of the columns and of the values.
template <i64 STRIDE, class T> INLINE T sparse_dot(i64 *csr, i64 row, T *x) {
  i64 *starts = (i64 *)csr[0], *columns = (i64 *)csr[1];
  T *values = (T *)csr[2], sum = 0;
  for (i64 e = starts[row], end = starts[row + 1]; e < end; e++)
    sum += values[e] * x[columns[e] * STRIDE];
  return sum;
}

template <i64... STRIDES, class T, class... I> INLINE T gather(T *source, I... indices) {
  return source[((STRIDES * indices) + ...)];
}

// A scatter's entries are sorted by the key target * COUNT + entry. Each target then adds its own
// in order, which needs no atomics and gives the same bits in every run.
template <i64 COUNT> INLINE i64 first_entry(i64 *keys, i64 target) {
  i64 low = 0, high = COUNT;
  while (low < high) {
    i64 middle = (low + high) / 2;
    if (keys[middle] < target * COUNT) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <i64 COUNT, i64 STRIDE, class T>
INLINE T scatter_add(T base, i64 target, i64 *first, i64 *keys, T *values) {
  for (i64 e = first[0], end = first[1]; e < end; e++)
    base += values[(keys[e] - target * COUNT) * STRIDE];
  return base;
}

template <i64 COUNT, i64 STRIDE, class T>
INLINE T scatter_put(T base, i64 target, i64 *first, i64 *keys, T *values) {
  return first[0] == first[1] ? base : values[(keys[first[1] - 1] - target * COUNT) * STRIDE];
}

// Batcher's bitonic network, in the form whose comparisons all point one way, so that it takes any
// length.
template <int THREADS> OUTLINE void sort(u32 rank, i64 *keys, u32 count) {
  for (u32 run = 2; run / 2 < count; run *= 2)
    for (u32 distance = run / 2; distance; distance /= 2) {
      for (u32 i = rank; i < count; i += THREADS) {
        u32 j = i ^ (distance == run / 2 ? run - 1 : distance);
        if (i < j && j < count && keys[j] < keys[i]) {
          i64 key = keys[i];
          keys[i] = keys[j], keys[j] = key;
        }
      }
      BARRIER(THREADS);
    }
}
