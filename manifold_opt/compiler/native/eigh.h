/* Small symmetric eigenproblems by Jacobi's rotations, one matrix in each lane. Like real.h, whose
   macros it uses, it stands in the source once for each type. */
#define EPS PER_TYPE(0x1p-52, 0x1p-23)
#define LOWER(i, j) a[(i) > (j) ? (i) * n + (j) : (j) * n + (i)]

/* Zeroes entry (q, p). */
INLINE void NAME(rotate)(int n, V *a, V *v, int p, int q) {
  V off = LOWER(q, p), gap = LOWER(q, q) - LOWER(p, p), size = NAME(fabs)(off);
  V tangent = 2 * off / (gap + NAME(copysign)(NAME(sqrt)(gap * gap + 4 * off * off), gap));
  tangent = KEEP(V, size > EPS * EPS, tangent); /* whose square may have underflowed */
  V c = 1 / NAME(sqrt)(1 + tangent * tangent), s = tangent * c;
  for (int k = 0; k < n; k++) {
    V x = v[p * n + k], y = v[q * n + k];
    v[p * n + k] = c * x - s * y, v[q * n + k] = s * x + c * y;
    if (k == p || k == q) continue;
    x = LOWER(k, p), y = LOWER(k, q);
    LOWER(k, p) = c * x - s * y, LOWER(k, q) = s * x + c * y;
  }
  LOWER(p, p) -= tangent * off, LOWER(q, q) += tangent * off, LOWER(q, p) = ALL(0);
}

INLINE void NAME(diagonalise)(int n, V *a, V *v) {
  for (int i = 0; i < n * n; i++) v[i] = ALL(i % (n + 1) == 0);
  for (int sweep = 0; sweep < 40; sweep++) {
    I is_far = {0};
    for (int p = 1; p < n; p++)
      for (int q = 0; q < p; q++) is_far |= (I)(NAME(fabs)(LOWER(p, q)) > EPS / 4);
    if (!NAME(any)(is_far)) return;
    /* Pairs with one sum are disjoint, so the processor can overlap their square roots. */
    for (int sum = 1; sum <= 2 * n - 3; sum++)
      for (int p = sum < n ? 0 : sum - n + 1; 2 * p < sum; p++) NAME(rotate)(n, a, v, p, sum - p);
  }
}

/* Of the lower triangles of `count` matrices, in rising order; NaN for one that is not finite.
   Each array comes with its strides, the first from one matrix to the next. */
INLINE void NAME(eigh)(int n, long count, S *from, const long *fs, S *values, const long *ws,
                       S *vectors, const long *vs) {
  V a[n * n], v[n * n];
  for (long first = 0; first < count; first += LANES) {
    int lanes = count - first < LANES ? count - first : LANES;
    V largest = ALL(PER_TYPE(0x1p-1022, 0x1p-126)), poison = ALL(0);
    for (int i = 0; i < n; i++)
      for (int j = 0; j <= i; j++) {
        V x = ALL(0);
        for (int l = 0; l < lanes; l++) x[l] = from[(first + l) * fs[0] + i * fs[1] + j * fs[2]];
        largest = IF(NAME(fabs)(x) > largest, NAME(fabs)(x), largest);
        LOWER(i, j) = x, poison += 0 * x;
      }
    V unit = (V)((I)largest & (I)ALL(INF)); /* a power of two, which rounds nothing */
    for (int i = 0; i < n; i++)
      for (int j = 0; j <= i; j++) LOWER(i, j) = LOWER(i, j) / unit + poison;
    NAME(diagonalise)(n, a, v);
    for (int i = 0; i < n; i++) {
      I rank = {0};
      V own = LOWER(i, i);
      for (int j = 0; j < n; j++) rank -= j < i ? ~(I)(LOWER(j, j) > own) : (I)(LOWER(j, j) < own);
      for (int l = 0; l < lanes; l++) {
        values[(first + l) * ws[0] + rank[l] * ws[1]] = own[l] * unit[l];
        S *column = vectors + (first + l) * vs[0] + rank[l] * vs[2];
        for (int k = 0; k < n; k++) column[k * vs[1]] = v[i * n + k][l] + poison[l];
      }
    }
  }
}
