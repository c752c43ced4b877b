// Factorisations of one matrix by LANES threads: a single one, a warp or a block.
#define ROLLED _Pragma("unroll 1")  // unrolling these would only slow the compiler down

template <class T> struct Matrix {
  T *first;
  i64 row_stride, column_stride;
  __device__ T &operator()(int i, int j) const { return first[i * row_stride + j * column_stride]; }
};

// As in LAPACK, `info` becomes the order of the first minor that is not positive, or 0.
template <int LANES, class T>
OUTLINE void cholesky(int lane, int n, Matrix<T> a, Matrix<T> low, Matrix<i32> info) {
  ROLLED for (int e = lane; e < n * n; e += LANES) low(e / n, e % n) = 0;
  BARRIER(LANES);
  int j = 0;
  for (; j < n; j++) {
    T pivot = a(j, j);
    for (int k = 0; k < j; k++) pivot -= low(j, k) * low(j, k);
    if (!(pivot > 0)) break;
    T root = sqrt(pivot);
    ROLLED for (int i = j + lane; i < n; i += LANES) {
      T rest = a(i, j);
      for (int k = 0; k < j; k++) rest -= low(i, k) * low(j, k);
      low(i, j) = i == j ? root : rest / root;
    }
    BARRIER(LANES);
  }
  if (lane == 0) info(0, 0) = j < n ? j + 1 : 0;
}

// Solves t x = b for one column.
template <int LANES, class T>
OUTLINE void substitute(
    int lane, int n, bool upper, bool has_unit_diagonal, Matrix<T> t, Matrix<T> b, Matrix<T> x) {
  ROLLED for (int i = lane; i < n; i += LANES) x(i, 0) = b(i, 0);
  BARRIER(LANES);
  ROLLED for (int done = 0; done < n; done++) {
    int k = upper ? n - 1 - done : done;
    T known = has_unit_diagonal ? x(k, 0) : x(k, 0) / t(k, k);
    ROLLED for (int i = (upper ? 0 : k + 1) + lane; i < (upper ? k : n); i += LANES)
      x(i, 0) -= t(i, k) * known;
    BARRIER(LANES);
  }
  if (!has_unit_diagonal)
    ROLLED for (int i = lane; i < n; i += LANES) x(i, 0) /= t(i, i);
}

// Jacobi's rotation that zeroes entry (p, q) of the symmetric `a`, applied to the columns of `v`.
template <int LANES, class T>
INLINE void rotate(int lane, int n, Matrix<T> a, Matrix<T> v, int p, int q) {
  T off = a(p, q), gap = a(q, q) - a(p, p);
  T t = 2 * off / (gap + copysign(sqrt(gap * gap + 4 * off * off), gap));
  T c = 1 / sqrt(1 + t * t), s = t * c;
  BARRIER(LANES);
  ROLLED for (int k = lane; k < n; k += LANES) {
    T x = v(k, p), y = v(k, q);
    v(k, p) = c * x - s * y, v(k, q) = s * x + c * y;
    if (k == p) a(p, p) -= t * off, a(q, q) += t * off, a(p, q) = a(q, p) = 0;
    if (k == p || k == q) continue;
    x = a(k, p), y = a(k, q);
    a(k, p) = a(p, k) = c * x - s * y, a(k, q) = a(q, k) = s * x + c * y;
  }
  BARRIER(LANES);
}

// Of the lower triangle of `from`, in rising order, and NaN unless it is finite. `a` and `v` are
// scratch.
template <int LANES, class T>
OUTLINE void eigh(int lane, int n, Matrix<T> from, Matrix<T> a, Matrix<T> v, Matrix<T> values,
                  Matrix<T> vectors) {
  const T eps = sizeof(T) == 8 ? 0x1p-52 : 0x1p-23;
  T largest = sizeof(T) == 8 ? 0x1p-1022 : 0x1p-126, poison = 0;
  ROLLED for (int i = 0; i < n; i++)
    ROLLED for (int j = 0; j <= i; j++) {
      T x = fabs(from(i, j));
      largest = x > largest ? x : largest, poison += 0 * x;
    }
  ROLLED for (int e = lane; e < n * n; e += LANES) {
    int i = e / n, j = e % n;
    a(i, j) = (i > j ? from(i, j) : from(j, i)) / largest + poison, v(i, j) = i == j;
  }
  BARRIER(LANES);
  ROLLED for (int sweep = 0; sweep < 40; sweep++) {
    bool is_far = false;
    ROLLED for (int q = 1; q < n; q++)
      ROLLED for (int p = 0; p < q; p++) is_far |= fabs(a(p, q)) > eps / 4;
    if (!is_far) break;
    ROLLED for (int q = 1; q < n; q++)
      ROLLED for (int p = 0; p < q; p++)
        if (fabs(a(p, q)) > eps * eps) rotate<LANES>(lane, n, a, v, p, q);  // or it may underflow
  }
  ROLLED for (int i = lane; i < n; i += LANES) {
    int place = 0;
    ROLLED for (int j = 0; j < n; j++)
      place += j < i ? !(a(j, j) > a(i, i)) : a(j, j) < a(i, i);
    values(place, 0) = a(i, i) * largest;
    ROLLED for (int k = 0; k < n; k++) vectors(k, place) = v(k, i) + poison;
  }
}
