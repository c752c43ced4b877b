/* Types, and moves between memory and vectors, in the vector extension of gcc and clang. */

/* These passes cost gcc a fifth of its time on fused loops, and do not make them faster. One loop
   over many arrays can spare some more, which strips need. Before version 12, to name options here
   would drop those of the command line. */
#if __GNUC__ >= 12 && !defined __clang__
#pragma GCC optimize("no-tree-bit-ccp")
#define SPARED "no-tree-bit-ccp", "ira-region=one", "no-tree-sink", "no-tree-slsr", "no-dse", \
  "no-tree-reassoc", "no-ipa-modref", "no-shrink-wrap", "no-tree-dominator-opts", "no-tree-ccp", \
  "no-thread-jumps", "no-ipa-pure-const", "no-if-conversion2", "no-cprop-registers", \
  "no-tree-copy-prop", "no-ssa-backprop", "no-tree-phiprop", "no-split-wide-types"
#define FEW_PASSES __attribute__((optimize(SPARED)))
#define FEWEST_PASSES __attribute__((optimize(SPARED, "no-ivopts", "no-tree-pta", "no-tree-dse", \
  "no-tree-sra")))
#else
#define FEW_PASSES
#define FEWEST_PASSES
#endif

typedef double f64;
typedef float f32;
typedef __INT64_TYPE__ i64; /* `long` has 32 bits on Windows */
typedef int i32;
typedef unsigned char u8;

/* Each type has a twin for memory, where it need not be aligned. */
#define VECTOR_TYPE(name, scalar, bytes) \
  typedef scalar name __attribute__((vector_size(bytes))); \
  typedef scalar name##_memory __attribute__((vector_size(bytes), aligned(1), may_alias));
VECTOR_TYPE(f64v, f64, VECTOR_BYTES)
VECTOR_TYPE(f32v, f32, VECTOR_BYTES)
VECTOR_TYPE(f64v_half, f64, VECTOR_BYTES / 2)
VECTOR_TYPE(f32v_half, f32, VECTOR_BYTES / 2)
VECTOR_TYPE(i64v, i64, VECTOR_BYTES)
VECTOR_TYPE(i32v, i32, VECTOR_BYTES)
VECTOR_TYPE(i64v_bytes, signed char, VECTOR_BYTES / 8)
VECTOR_TYPE(i32v_bytes, signed char, VECTOR_BYTES / 4)

#ifdef _WIN32
#define HIDDEN
#else
#define HIDDEN __attribute__((visibility("hidden")))
#endif

typedef void kernel_function(void **p, const int *sizes, i64 part);
struct kernel { kernel_function *run; const int *sizes; };

/* The source may be compiled in several UNITS at once. Each takes its stretch of every thousand. */
#ifndef UNITS
#define IS_IN_UNIT(place) 1
#else
#define IS_IN_UNIT(place) ((place) * UNITS / 1000 == UNIT)
#endif

#define UNROLLED _Pragma("GCC unroll 8")
#define ALIGNED __attribute__((aligned(VECTOR_BYTES)))
#define IN_MEMORY(T) T##_memory /* apart, so that T may be a macro */
#define LOAD(T, at) ((T)*(IN_MEMORY(T) *)(at))
#define STORE(T, at, x) *(IN_MEMORY(T) *)(at) = (x)
#define ADD_INTO(T, at, from) STORE(T, at, LOAD(T, at) + LOAD(T, from))
#define STORE_PART(T, at, x, n) { T part = x; __builtin_memcpy(at, &part, n * sizeof part[0]); }
#define LOAD_MASK(T, at) -__builtin_convertvector(LOAD(T##_bytes, at), T)
#define STORE_MASK(T, at, x) STORE(T##_bytes, at, __builtin_convertvector(-(x), T##_bytes))

/* Where a part of `count` things begins. */
#define SHARE(part, parts, count) ((i64)(part) * (count) / (parts))
#define FOR_PART(i, count, step, parts) \
  for (i64 i##_trips = (count + step - 1) / step, i = SHARE(part, parts, i##_trips) * step; \
       i < SHARE(part + 1, parts, i##_trips) * step; i += step)

/* Subtracting zero, unlike adding it, keeps the sign of -0. */
#define SPLAT(T, x) ((x) - (T){0})
#define CHOOSE(T, mask, a, b) ((mask) ? (a) : (b))
#define KEEP(T, mask, x) ((T)((mask) & (__typeof__(mask))(x)))
#define BLEND(T, mask, a, b) \
  ((T)(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))

#ifdef __clang__
#define SHUFFLE(I, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(I, a, b, ...) __builtin_shuffle(a, b, (I){__VA_ARGS__})
#endif
