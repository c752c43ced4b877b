// CUDA C's built-in names, for g++. kernels.py puts this before the source that NVRTC was given.
// It includes nothing, which keeps builds quick and hides what NVRTC would not have.
#define __device__
#define __host__
#define __global__
#define __constant__
#define __cudart_builtin__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define EMULATOR_INLINE static inline __attribute__((always_inline))

typedef unsigned long size_t;
constexpr int warpSize = 32;

namespace emulator {

template <class To, class From>
EMULATOR_INLINE To bit_cast(From value) {
  union {
    unsigned long long whole;
    From from;
    To to;
  } bits = {0};
  bits.from = value;
  return bits.to;
}

// kernels.py calls this after each declaration of shared memory, with a `user` of its own.
// No barrier orders these calls, so TSan must not see them.
__attribute__((no_sanitize("thread"))) static inline void declare_shared(
    const volatile void *address, size_t bytes, unsigned long long &user) {
  if (user == emulator_block_serial) return;
  user = emulator_block_serial;
  emulator_first_use_of_shared(const_cast<void *>(address), bytes);
}

struct Kernel {  // shared with kernels.py
  void (*entry)(const char *parameters);
  long max_threads, parameter_count;
  const unsigned char *parameter_sizes;
};

template <auto kernel, class Signature = decltype(kernel)>
struct Entry;

// Each parameter has eight bytes of the buffer.
template <auto kernel, class... Parameters>
struct Entry<kernel, void (*)(Parameters...)> {
  static_assert(((sizeof(Parameters) <= 8) && ...), "only scalars and pointers are emulated");
  static constexpr unsigned char sizes[] = {sizeof(Parameters)..., 0};

  template <int... i>
  __attribute__((no_sanitize("thread", "address"))) static void call(const char *buffer) {
    kernel(*(const Parameters *)(buffer + 8 * i)...);
  }
  static constexpr Kernel describe(long max_threads, long = 0) {
    return {call<__integer_pack(int(sizeof...(Parameters)))...>, max_threads,
            sizeof...(Parameters), sizes};
  }
};

template <class T>
EMULATOR_INLINE T shuffle(int line, bool is_xor, unsigned mask, T value, int lane, int width = 32) {
  unsigned own = threadIdx.x % 32, group = own & -width;
  unsigned source = is_xor ? (own ^ lane) & 31 : group | (lane & (width - 1));
  if (source >= group + width) source = own;
  return bit_cast<T>(emulator_shuffle(mask, bit_cast<unsigned long long>(value), source, line));
}

}  // namespace emulator

#define __syncthreads() emulator_block_barrier(__LINE__)
#define __shfl_sync(...) emulator::shuffle(__LINE__, false, __VA_ARGS__)
#define __shfl_xor_sync(...) emulator::shuffle(__LINE__, true, __VA_ARGS__)
EMULATOR_INLINE void __syncwarp(unsigned mask = ~0u) { emulator_warp_barrier(mask); }
EMULATOR_INLINE void __threadfence() { emulator_fence(); }
template <class T>
EMULATOR_INLINE T __ldg(const T *address) { return *address; }

// Threads take turns, so nothing comes between the load and the store. They are atomic so that
// TSan tells them from plain accesses.
#define EMULATOR_ATOMIC(name, T, parameters, update)  \
  static inline T name parameters {                   \
    emulator_before_atomic();                         \
    T old;                                            \
    __atomic_load(address, &old, __ATOMIC_RELAXED);   \
    T next = update;                                  \
    __atomic_store(address, &next, __ATOMIC_RELAXED); \
    emulator_after_atomic(address);                   \
    return old;                                       \
  }
#define EMULATOR_UPDATE(name, T, update) EMULATOR_ATOMIC(name, T, (T * address, T value), update)
#define EMULATOR_EXTREMES(T)                               \
  EMULATOR_UPDATE(atomicMax, T, old > value ? old : value) \
  EMULATOR_UPDATE(atomicMin, T, old < value ? old : value)
#define EMULATOR_INTEGER_ATOMICS(T)          \
  EMULATOR_EXTREMES(T)                       \
  EMULATOR_UPDATE(atomicAdd, T, old + value) \
  EMULATOR_UPDATE(atomicAnd, T, old & value) \
  EMULATOR_UPDATE(atomicOr, T, old | value)  \
  EMULATOR_UPDATE(atomicExch, T, value)      \
  EMULATOR_ATOMIC(atomicCAS, T, (T * address, T expected, T value), old == expected ? value : old)
EMULATOR_INTEGER_ATOMICS(int)
EMULATOR_INTEGER_ATOMICS(unsigned)
EMULATOR_INTEGER_ATOMICS(unsigned long long)
EMULATOR_EXTREMES(long long)
EMULATOR_UPDATE(atomicAdd, float, old + value)
EMULATOR_UPDATE(atomicAdd, double, old + value)
EMULATOR_UPDATE(atomicInc, unsigned, old >= value ? 0 : old + 1)

#define EMULATOR_CAST(name, To, From) \
  EMULATOR_INLINE To name(From value) { return emulator::bit_cast<To>(value); }
EMULATOR_CAST(__longlong_as_double, double, long long)
EMULATOR_CAST(__double_as_longlong, long long, double)
EMULATOR_CAST(__int_as_float, float, int)
EMULATOR_CAST(__float_as_int, int, float)
EMULATOR_CAST(__uint_as_float, float, unsigned)
EMULATOR_CAST(__float_as_uint, unsigned, float)

// Each function comes for double, for float, with the suffix f, and for integers or mixed types.
#define EMULATOR_UNARY(name)                                                \
  EMULATOR_INLINE double name(double x) { return __builtin_##name(x); }     \
  EMULATOR_INLINE float name(float x) { return __builtin_##name##f(x); }    \
  EMULATOR_INLINE float name##f(float x) { return __builtin_##name##f(x); } \
  template <class T>                                                        \
  EMULATOR_INLINE double name(T x) { return __builtin_##name(x); }
#define EMULATOR_BINARY(name)                                                           \
  EMULATOR_INLINE double name(double x, double y) { return __builtin_##name(x, y); }    \
  EMULATOR_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  EMULATOR_INLINE float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  template <class S, class T>                                                           \
  EMULATOR_INLINE double name(S x, T y) { return __builtin_##name(x, y); }
EMULATOR_UNARY(sqrt) EMULATOR_UNARY(cbrt) EMULATOR_UNARY(fabs)
EMULATOR_UNARY(exp) EMULATOR_UNARY(exp2) EMULATOR_UNARY(exp10) EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log) EMULATOR_UNARY(log2) EMULATOR_UNARY(log10) EMULATOR_UNARY(log1p)
EMULATOR_UNARY(sin) EMULATOR_UNARY(cos) EMULATOR_UNARY(tan)
EMULATOR_UNARY(asin) EMULATOR_UNARY(acos) EMULATOR_UNARY(atan)
EMULATOR_UNARY(sinh) EMULATOR_UNARY(cosh) EMULATOR_UNARY(tanh)
EMULATOR_UNARY(asinh) EMULATOR_UNARY(acosh) EMULATOR_UNARY(atanh)
EMULATOR_UNARY(erf) EMULATOR_UNARY(erfc) EMULATOR_UNARY(lgamma) EMULATOR_UNARY(tgamma)
EMULATOR_UNARY(floor) EMULATOR_UNARY(ceil) EMULATOR_UNARY(trunc) EMULATOR_UNARY(round)
EMULATOR_UNARY(rint) EMULATOR_UNARY(nearbyint) EMULATOR_UNARY(logb)
EMULATOR_BINARY(pow) EMULATOR_BINARY(hypot) EMULATOR_BINARY(atan2) EMULATOR_BINARY(copysign)
EMULATOR_BINARY(fmod) EMULATOR_BINARY(remainder) EMULATOR_BINARY(nextafter)
EMULATOR_BINARY(fmin) EMULATOR_BINARY(fmax) EMULATOR_BINARY(fdim)

#define EMULATOR_REAL(T, suffix)                                                          \
  EMULATOR_INLINE T rsqrt(T x) { return 1 / sqrt(x); }                                    \
  EMULATOR_INLINE T abs(T x) { return fabs(x); }                                          \
  EMULATOR_INLINE T min(T x, T y) { return fmin(x, y); }                                  \
  EMULATOR_INLINE T max(T x, T y) { return fmax(x, y); }                                  \
  EMULATOR_INLINE T fma(T x, T y, T z) { return __builtin_fma##suffix(x, y, z); }         \
  EMULATOR_INLINE T ldexp(T x, int power) { return __builtin_ldexp##suffix(x, power); }   \
  EMULATOR_INLINE T scalbn(T x, int power) { return __builtin_scalbn##suffix(x, power); } \
  EMULATOR_INLINE T frexp(T x, int *power) { return __builtin_frexp##suffix(x, power); }  \
  EMULATOR_INLINE int ilogb(T x) { return __builtin_ilogb##suffix(x); }                   \
  EMULATOR_INLINE bool isnan(T x) { return __builtin_isnan(x); }                          \
  EMULATOR_INLINE bool isinf(T x) { return __builtin_isinf(x); }                          \
  EMULATOR_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }                    \
  EMULATOR_INLINE bool signbit(T x) { return __builtin_signbit(x); }
EMULATOR_REAL(double, )
EMULATOR_REAL(float, f)
EMULATOR_INLINE float rsqrtf(float x) { return rsqrt(x); }
EMULATOR_INLINE float fmaf(float x, float y, float z) { return fma(x, y, z); }
EMULATOR_INLINE long long llabs(long long x) { return x < 0 ? -x : x; }

template <class T>
EMULATOR_INLINE T abs(T x) { return x < 0 ? -x : x; }
template <class S, class T>
EMULATOR_INLINE auto min(S x, T y) -> decltype(x + y) { return y < x ? y : x; }
template <class S, class T>
EMULATOR_INLINE auto max(S x, T y) -> decltype(x + y) { return y > x ? y : x; }

EMULATOR_INLINE unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long)x * y >> 32; }
EMULATOR_INLINE unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}
extern "C" __attribute__((visibility("default"))) int printf(const char *, ...);
