/* Functions on vectors of one real type. The source holds this text once for each type, after
   macros for the scalar S, the vector V, its integer twin I, NAME, LIBM and BITS. */
#define LANES (int)(sizeof(V) / sizeof(S))
#define PER_TYPE(wide, narrow) ((S)(BITS == 64 ? (wide) : (narrow)))
#define MANTISSA (BITS == 64 ? 52 : 23)
#define BIAS (BITS == 64 ? 1023 : 127)
#define ALL(x) SPLAT(V, (S)(x))
#define IF(mask, a, b) BLEND(V, mask, a, b)
#define SIGN ((I)ALL(-0.0))
#define INF __builtin_inf()
/* Adding this rounds to an integer, which then stands in the low bits. */
#define ROUNDER PER_TYPE(0x1.8p52, 0x1.8p23)
/* The high part is short, so that its product with an exponent is exact. */
#define LN2_HIGH PER_TYPE(0x1.62e42feep-1, 0x1.62e4p-1)
#define LN2_LOW PER_TYPE(0x1.a39ef35793c76p-33, 0x1.7f7d1cp-20)
#define INLINE static inline __attribute__((always_inline))
#define SHARED static __attribute__((noinline, unused))

#define BY_LANES(name, libm) \
  SHARED V name(V x) { for (int i = 0; i < LANES; i++) x[i] = libm(x[i]); return x; }
#define BY_LANES_2(name, libm) \
  SHARED V name(V x, V y) { for (int i = 0; i < LANES; i++) x[i] = libm(x[i], y[i]); return x; }
#define UNARY(f) BY_LANES(NAME(f), LIBM(f))
#define BINARY(f) BY_LANES_2(NAME(f), LIBM(f))
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh)
UNARY(atanh) UNARY(erfc) UNARY(exp2) UNARY(log2) UNARY(log10)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) BINARY(atan2) BINARY(hypot) BINARY(fmod)
BY_LANES(NAME(slow_erf), LIBM(erf))
BY_LANES(NAME(slow_sin), LIBM(sin))
BY_LANES(NAME(slow_cos), LIBM(cos))
BY_LANES_2(NAME(slow_pow), LIBM(pow))

/* The extension has no square root, but the compiler makes one instruction of this. */
INLINE V NAME(sqrt)(V x) {
  union { V vector; S lanes[sizeof(V) / sizeof(S)]; } u = {x};
#pragma omp simd
  for (int i = 0; i < LANES; i++) u.lanes[i] = LIBM(sqrt)(u.lanes[i]);
  return u.vector;
}

INLINE V NAME(fabs)(V x) { return (V)((I)x & ~SIGN); }
INLINE V NAME(copysign)(V x, V y) { return (V)(((I)x & ~SIGN) | ((I)y & SIGN)); }
INLINE V NAME(two_to)(I k) { return (V)((k + BIAS) << MANTISSA); }

/* The sums of neighbouring lanes: those of a, then those of b. */
INLINE V NAME(fold)(V a, V b) { return SHUFFLE(I, a, b, EVEN_LANES) + SHUFFLE(I, a, b, ODD_LANES); }

INLINE int NAME(any)(I mask) {
  int found = 0;
  for (int i = 0; i < LANES; i++) found |= mask[i];
  return found;
}

/* Gives p, where exp(x) = 2^(j + k) (1 + p), by Taylor's series on |r| <= ln(2) / 2. The power comes
   in two halves, since it may be out of range when the result is not. Only the low bits of j and k
   count. A caller waits for each step in turn, so the terms are summed as a tree. */
INLINE V NAME(split_exp)(V x, I *j, I *k) {
  V rounded = x * (S)0x1.71547652b82fep0 + ROUNDER, n = rounded - ROUNDER;
  *j = (I)(x * (S)0x1.71547652b82fep-1 + ROUNDER), *k = (I)rounded - *j;
  V r = x - n * LN2_HIGH - n * LN2_LOW, r2 = r * r, r4 = r2 * r2;
  V p = ((S)(1. / 24) + r * (S)(1. / 120)) + r2 * ((S)(1. / 720) + r * (S)(1. / 5040));
  if (BITS == 64)
    p += r4 * (((S)(1. / 40320) + r * (S)(1. / 362880)) +
               r2 * ((S)(1. / 3628800) + r * (S)(1. / 39916800)) +
               r4 * ((S)(1. / 479001600) + r * (S)(1. / 6227020800)));
  return r + r2 * (((S)0.5 + r * (S)(1. / 6)) + r2 * p);
}

/* There `split_exp` fails. To mend the result takes less time than to clamp x first. */
#define IS_EXTREME(x) (NAME(fabs)(x) > PER_TYPE(750, 105))

SHARED V NAME(exp)(V x) {
  I j, k;
  V p = NAME(split_exp)(x, &j, &k), half = NAME(two_to)(j);
  return IF(IS_EXTREME(x), KEEP(V, x > 0, ALL(INF)), (half + half * p) * NAME(two_to)(k));
}

SHARED V NAME(expm1)(V x) {
  I j, k;
  V p = NAME(split_exp)(x, &j, &k), half = NAME(two_to)(j);
  V y = (half * p + (half - NAME(two_to)(-k))) * NAME(two_to)(k);
  return NAME(copysign)(IF(IS_EXTREME(x), IF(x > 0, ALL(INF), ALL(1)), y), x);
}

SHARED V NAME(tanh)(V x) {
  V t = NAME(expm1)(-2 * NAME(fabs)(x));
  return NAME(copysign)(t / (t + 2), x);
}

/* For GELU in float32. The polynomials are fits of erf(x) / x below 1, and of log erfc(x) up to 4. */
SHARED V NAME(erf)(V x) {
  if (BITS == 64) return NAME(slow_erf)(x);
  V a = NAME(fabs)(x), z = a * a;
  a = IF(a > 4, ALL(4), a);
  V p = (S)-0.026854212 + z * ((S)0.00518908743 + z * ((S)-0.00080168643 + z * (S)7.87587511e-5));
  p = (S)1.12837917 + z * ((S)-0.376126267 + z * ((S)0.112835947 + z * p));
  V q = (S)0.024724492 + a * ((S)-0.00403984144 + a * ((S)4.10908344e-4 + a * (S)-1.93347334e-5));
  q = (S)8.21179202e-5 + a * ((S)-1.12911771 + a * ((S)-0.634060254 + a * ((S)-0.107585899 + a * q)));
  return NAME(copysign)(IF(a < 1, a * p, 1 - NAME(exp)(q)), x);
}

/* x = 2^e (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(f / (2 + f)). */
SHARED V NAME(log)(V x) {
  I subnormal = (I)(x < PER_TYPE(0x1p-1022, 0x1p-126));
  I bits = (I)IF(subnormal, x * PER_TYPE(0x1p52, 0x1p23), x);
  I k = (bits - (I)ALL(0x1.6a09e667f3bcdp-1)) >> MANTISSA;
  V e = (V)(k - (subnormal & MANTISSA) + (I)ALL(ROUNDER)) - ROUNDER;
  V f = (V)(bits - (k << MANTISSA)) - 1, s = f / (2 + f), z = s * s;
  V p = ALL(2. / 11);
  if (BITS == 64)
    p += z * ((S)(2. / 13) + z * ((S)(2. / 15) + z * ((S)(2. / 17) +
         z * ((S)(2. / 19) + z * (S)(2. / 21)))));
  p = z * ((S)(2. / 3) + z * ((S)(2. / 5) + z * ((S)(2. / 7) + z * ((S)(2. / 9) + z * p))));
  V y = e * LN2_HIGH + (f - (s * (f - p) - e * LN2_LOW));
  y = IF(x < (S)INF, y, x);
  return IF(x <= 0, IF(x == 0, ALL(-INF), ALL(__builtin_nan(""))), y);
}

/* The correction restores what rounding 1 + x has lost. */
SHARED V NAME(log1p)(V x) {
  V u = 1 + x;
  return NAME(copysign)(NAME(log)(u) + KEEP(V, (u > 0) & (u < (S)INF), (x - (u - 1)) / u), x);
}

/* sin(x + turns pi/2). pi/2 is subtracted in short pieces, whose multiples are exact. */
INLINE V NAME(turned_sin)(V x, int turns) {
  V rounded = x * (S)0x1.45f306dc9c883p-1 + ROUNDER, n = rounded - ROUNDER;
  I quadrant = (I)rounded + turns;
  V r = x - n * PER_TYPE(0x1.921fb544p0, 0x1.92p0) - n * PER_TYPE(0x1.0b4611a6p-34, 0x1.fb4p-12);
  r = r - n * PER_TYPE(0x1.3198a2ep-69, 0x1.444p-24);
  r = r - n * PER_TYPE(0x1.b839a252049c1p-104, 0x1.68c234p-39);
  V z = r * r, s = ALL(1), c = ALL(1);
  UNROLLED for (int i = BITS == 64 ? 16 : 10; i > 0; i -= 2) {
    s = 1 - z * (S)(1. / (i * (i + 1))) * s;
    c = 1 - z * (S)(1. / (i * (i - 1))) * c;
  }
  V y = IF((quadrant & 1) == 0, r * s, c);
  return IF((quadrant & 2) == 0, y, -y);
}

#define TOO_FAR(x) NAME(any)((I)(NAME(fabs)(x) > PER_TYPE(1e5, 2e3)))
SHARED V NAME(sin)(V x) {
  return TOO_FAR(x) ? NAME(slow_sin)(x) : IF(x == 0, x, NAME(turned_sin)(x, 0));
}
SHARED V NAME(cos)(V x) { return TOO_FAR(x) ? NAME(slow_cos)(x) : NAME(turned_sin)(x, 1); }

/* Exponents are run-time values, so the small multiples of a half are recognised here. */
SHARED V NAME(pow)(V x, V y) {
  S size = LIBM(fabs)(y[0]);
  int halves = size >= 1 && size <= 8 ? (int)(2 * size) : 0;
  if (halves != 2 * size || NAME(any)((I)(y != y[0]))) return NAME(slow_pow)(x, y);
  if (halves & 1) x = IF(x == (S)-INF, -x, x + 0);
  if (y[0] < 0) x = 1 / x;
  V result = halves & 1 ? NAME(sqrt)(x) : ALL(1);
  for (int n = halves / 2; n; n /= 2, x *= x)
    if (n & 1) result *= x;
  return result;
}
