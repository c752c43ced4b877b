/* The sparse Cholesky factorisation of J'J, by supernodes and looking left (Ng and Peyton, 1993).

   A node is a block of variables. A clique is a run of rows of J, and the nodes that they touch.
   A supernode is a run of nodes whose columns of L share their rows, and lie as one dense panel,
   column by column. Lists of lists are two arrays: where each list begins, and all their items. */

/* The graph in which two nodes are adjacent if a clique holds both. Without `adjacent` it counts. */
void find_graph(i64 nodes, const i64 *at_node, const i64 *cliques, const i64 *at_clique,
                const i64 *members, i64 *seen, i64 *begins, i64 *adjacent) {
  i64 count = 0;
  for (i64 a = 0; a < nodes; a++) seen[a] = -1;
  for (i64 a = 0; a < nodes; a++) {
    begins[a] = count, seen[a] = a;
    for (i64 p = at_node[a]; p < at_node[a + 1]; p++)
      for (i64 q = at_clique[cliques[p]]; q < at_clique[cliques[p] + 1]; q++) {
        i64 b = members[q];
        if (seen[b] == a) continue;
        seen[b] = a;
        if (adjacent) adjacent[count] = b;
        count++;
      }
  }
  begins[nodes] = count;
}

/* Gives each node a run of colours, one for each variable, that no neighbour has. */
i64 colour(i64 nodes, const i64 *begins, const i64 *adjacent, const i64 *sizes, i64 limit,
           i64 *taken, i64 *first) {
  i64 count = 0;
  for (i64 a = 0; a < nodes; a++) {
    for (i64 p = begins[a]; p < begins[a + 1]; p++)
      for (i64 b = adjacent[p], k = 0; b < a && k < sizes[b]; k++) taken[first[b] + k] = a + 1;
    i64 end = 0;
    for (i64 run = 0; run < sizes[a]; end++) {
      if (end == limit) return -1;
      run = taken[end] == a + 1 ? 0 : run + 1;
    }
    first[a] = end - sizes[a];
    if (end > count) count = end;
  }
  return count;
}

/* The elimination tree, and how many rows of L lie below each node. 0 if L has too many entries. */
i64 eliminate(i64 nodes, const i64 *begins, const i64 *adjacent, const i64 *sizes, i64 limit,
              i64 *seen, i64 *parent, i64 *below) {
  i64 entries = 0;
  for (i64 a = 0; a < nodes; a++) {
    parent[a] = -1, seen[a] = a, below[a] = 0;
    for (i64 p = begins[a]; p < begins[a + 1]; p++)
      for (i64 b = adjacent[p]; b < a && seen[b] != a; b = parent[b]) {
        if (parent[b] < 0) parent[b] = a;
        seen[b] = a, below[b] += sizes[a], entries += sizes[a] * sizes[b];
      }
    if (entries > limit) return 0;
  }
  return 1;
}

/* Places that put each subtree just before its root, and the last child last. */
void postorder(i64 nodes, const i64 *parent, i64 *extent, i64 *end, i64 *place) {
  for (i64 a = 0; a < nodes; a++) {
    extent[a]++;
    if (parent[a] >= 0) extent[parent[a]] += extent[a];
  }
  for (i64 a = nodes - 1, of_roots = nodes; a >= 0; a--) {
    i64 *room = parent[a] < 0 ? &of_roots : end + parent[a];
    end[a] = place[a] = *room - 1;
    *room -= extent[a];
  }
}

/* A node joins the supernode of its last child, unless that would store many zeros. */
void find_supernodes(i64 nodes, const i64 *parent, const i64 *below, const i64 *sizes, i64 *owner) {
  for (i64 a = 0, width = 0, zeros = 0, current = -1; a < nodes; a++) {
    i64 height = sizes[a] + below[a], is_child = a && parent[a - 1] == a;
    i64 more = is_child ? width * (height - below[a - 1]) : 0;
    if (is_child && (!more || zeros + more <= 64 + (width + sizes[a]) * (width + height) / 16))
      zeros += more;
    else
      current++, width = zeros = 0;
    owner[a] = current, width += sizes[a];
  }
}

struct factor {
  i64 supernodes, cliques;
  const i64 *first_column; /* of each supernode */
  const i64 *at_rows, *at_panel;
  i64 *rows;           /* of each panel, its own columns first */
  const i64 *owner;    /* the supernode of each node */
  const i64 *of_column; /* and of each column */
  const i64 *columns;  /* the first of each node */
  const i64 *colours;  /* of each column */
  const i64 *at_clique, *members, *first_row, *last_row;
  i64 *places; /* for each pair in a clique: where its block begins in the panels */
  f64 *panels, *diagonal, *scratch;
  i64 *position, *relative, *waiting, *next, *done;
};

static i64 place_of(const struct factor *f, i64 row, i64 node) {
  i64 s = f->owner[node], low = f->at_rows[s], high = f->at_rows[s + 1], height = high - low;
  while (high - low > 1) {
    i64 middle = (low + high) / 2;
    *(f->rows[middle] <= row ? &low : &high) = middle;
  }
  return f->at_panel[s] + (f->columns[node] - f->first_column[s]) * height + low - f->at_rows[s];
}

void find_rows(struct factor *f, i64 nodes, const i64 *begins, const i64 *adjacent,
               const i64 *parent /* of each supernode */) {
  i64 *seen = f->waiting, *end = f->done, *place = f->places;
  for (i64 s = 0; s < f->supernodes; s++) {
    end[s] = f->at_rows[s], seen[s] = -1;
    for (i64 j = f->first_column[s]; j < f->first_column[s + 1]; j++) f->rows[end[s]++] = j;
  }
  for (i64 a = 0; a < nodes; a++)
    for (i64 p = begins[a]; p < begins[a + 1]; p++)
      for (i64 s = f->owner[adjacent[p]]; s < f->owner[a] && seen[s] != a; s = parent[s]) {
        seen[s] = a;
        for (i64 j = f->columns[a]; j < f->columns[a + 1]; j++) f->rows[end[s]++] = j;
      }
  for (i64 c = 0; c < f->cliques; c++)
    for (i64 p = f->at_clique[c]; p < f->at_clique[c + 1]; p++)
      for (i64 q = p; q < f->at_clique[c + 1]; q++)
        *place++ = place_of(f, f->columns[f->members[q]], f->members[p]);
}

enum { LANES = VECTOR_BYTES / 8, TALL = 2 * LANES, WIDE = 6, ROWS_AT_ONCE = 8 };
#define UNROLLED _Pragma("GCC unroll 8")

/* Adds one clique's rows to J'J. `products` holds J times the variables of each colour. */
static void add_rows(const struct factor *f, i64 c, i64 first, i64 count, const f64 *products,
                     i64 stride, const i64 *place) {
  const i64 *begin = f->members + f->at_clique[c], *end = f->members + f->at_clique[c + 1];
  f64 *block = f->scratch; /* column by column */
  i64 width = 0;
  for (const i64 *a = begin; a < end; a++) width += f->columns[*a + 1] - f->columns[*a];
  i64 pitch = width + LANES, k = 0;
  f64 *sums = block + ROWS_AT_ONCE * pitch;
  for (const i64 *a = begin; a < end; a++)
    for (i64 j = f->columns[*a]; j < f->columns[*a + 1]; j++, k++)
      for (i64 r = 0; r < count; r++)
        block[r * pitch + k] = products[f->colours[j] * stride + first + r];
  k = 0;
  for (const i64 *a = begin; a < end; place += end - a, a++) {
    i64 s = f->owner[*a], height = f->at_rows[s + 1] - f->at_rows[s], own = k;
    for (i64 j = 0; j < f->columns[*a + 1] - f->columns[*a]; j++, k++) {
      for (i64 i = own; i < width; i += LANES) {
        f64v sum = {0};
        for (i64 r = 0; r < count; r++)
          sum += block[r * pitch + k] * LOAD(f64v, block + r * pitch + i);
        STORE(f64v, sums + i, sum);
      }
      const f64 *from = sums + own;
      for (const i64 *b = a; b < end; b++) {
        f64 *to = f->panels + place[b - a] + j * height;
        for (i64 i = f->columns[*b + 1] - f->columns[*b]; i--;) *to++ += *from++;
      }
    }
  }
}

/* The diagonal grows by the share `shift` and by `damping`. Where no row reaches it, it is 1. */
static void assemble(const struct factor *f, const f64 *products, i64 stride, f64 shift,
                     const f64 *damping) {
  __builtin_memset(f->panels, 0, 8 * f->at_panel[f->supernodes]);
  const i64 *place = f->places;
  for (i64 c = 0; c < f->cliques; c++) {
    i64 size = f->at_clique[c + 1] - f->at_clique[c], last = f->last_row[c];
    for (i64 r = f->first_row[c]; r < last; r += ROWS_AT_ONCE)
      add_rows(f, c, r, last - r < ROWS_AT_ONCE ? last - r : ROWS_AT_ONCE, products, stride, place);
    place += size * (size + 1) / 2;
  }
  for (i64 s = 0; s < f->supernodes; s++) {
    f64 *entry = f->panels + f->at_panel[s];
    for (i64 j = f->first_column[s]; j < f->first_column[s + 1]; j++) {
      f->diagonal[j] = *entry;
      *entry = *entry == 0 ? 1 : *entry * (1 + shift) + damping[j];
      entry += f->at_rows[s + 1] - f->at_rows[s] + 1;
    }
  }
}

/* Subtracts A B' from `target`, where A is m by k and B its first n rows. Row i goes to `at[i]`. */
static void update(const f64 *a, i64 stride, i64 m, i64 n, i64 k, f64 *target, i64 height,
                   const i64 *at) {
  for (i64 j = 0; j < n; j += WIDE)
    for (i64 i = j, wide = n - j < WIDE ? n - j : WIDE; i < m; i += TALL) {
      f64v upper[WIDE] = {0}, lower[WIDE] = {0};
      for (const f64 *column = a; column < a + k * stride; column += stride) {
        f64v top = LOAD(f64v, column + i), bottom = LOAD(f64v, column + i + LANES);
        UNROLLED for (int c = 0; c < WIDE; c++)
          upper[c] += top * column[j + c], lower[c] += bottom * column[j + c];
      }
      f64 tile[WIDE][TALL] ALIGNED;
      UNROLLED for (int c = 0; c < WIDE; c++)
        STORE(f64v, tile[c], upper[c]), STORE(f64v, tile[c] + LANES, lower[c]);
      for (i64 r = 0; r < TALL && i + r < m; r += LANES) {
        const i64 *row = at + i + r, count = m - i - r < LANES ? m - i - r : LANES;
        int is_run = count == LANES && row[LANES - 1] - row[0] == LANES - 1;
        for (i64 c = 0; c < wide; c++) {
          f64 *to = target + at[j + c] * height;
          if (is_run)
            STORE(f64v, to + *row, LOAD(f64v, to + *row) - LOAD(f64v, tile[c] + r));
          else
            for (i64 l = 0; l < count; l++) to[row[l]] -= tile[c][r + l];
        }
      }
    }
}

static void subtract_multiple(f64 *to, f64 factor, const f64 *from, i64 count) {
  i64 i = 0;
  for (; i + LANES <= count; i += LANES)
    STORE(f64v, to + i, LOAD(f64v, to + i) - factor * LOAD(f64v, from + i));
  for (; i < count; i++) to[i] -= factor * from[i];
}

/* Supernode s waits for the one that owns its row number `done`. */
static void enqueue(const struct factor *f, i64 s, i64 done) {
  if (f->at_rows[s] + (f->done[s] = done) == f->at_rows[s + 1]) return;
  i64 *first = f->waiting + f->of_column[f->rows[f->at_rows[s] + done]];
  f->next[s] = *first, *first = s;
}

/* Leaves the least pivot, as a share of its diagonal entry, in `least`. 0 if one is not positive. */
i64 factorise(const struct factor *f, const f64 *products, i64 stride, f64 shift,
              const f64 *damping, f64 *least) {
  assemble(f, products, stride, shift, damping);
  *least = 1;
  for (i64 s = 0; s < f->supernodes; s++) f->waiting[s] = -1;
  for (i64 s = 0; s < f->supernodes; s++) {
    const i64 *rows = f->rows + f->at_rows[s], first = f->first_column[s];
    i64 height = f->at_rows[s + 1] - f->at_rows[s], width = f->first_column[s + 1] - first;
    f64 *panel = f->panels + f->at_panel[s];
    for (i64 i = 0; i < height; i++) f->position[rows[i]] = i;
    for (i64 d = f->waiting[s], later; d >= 0; d = later) {
      const i64 *theirs = f->rows + f->at_rows[d] + f->done[d];
      i64 stride = f->at_rows[d + 1] - f->at_rows[d], m = stride - f->done[d], n = 0;
      for (i64 i = 0; i < m; i++) n += (f->relative[i] = f->position[theirs[i]]) < width;
      update(f->panels + f->at_panel[d] + f->done[d], stride, m, n,
             f->first_column[d + 1] - f->first_column[d], panel, height, f->relative);
      later = f->next[d];
      enqueue(f, d, f->done[d] + n);
    }
    for (i64 i = 0; i < height; i++) f->relative[i] = i;
    for (i64 j = 0; j < width; j++) {
      f64 *column = panel + j * height;
      if (j && j % WIDE == 0)
        update(panel + j, height, height - j, width - j < WIDE ? width - j : WIDE, j, panel, height,
               f->relative + j);
      for (const f64 *left = column - j % WIDE * height; left < column; left += height)
        subtract_multiple(column + j, left[j], left + j, height - j);
      if (!(column[j] > 0)) return 0;
      if (column[j] < *least * f->diagonal[first + j]) *least = column[j] / f->diagonal[first + j];
      f64 inverse = 1 / __builtin_sqrt(column[j]);
#pragma omp simd
      for (i64 i = j; i < height; i++) column[i] *= inverse;
    }
    enqueue(f, s, width);
  }
  return 1;
}

/* Overwrites x by the solution y of LL'y = x. */
void solve(const struct factor *f, f64 *x) {
  for (i64 pass = 0; pass < 2 * f->supernodes; pass++) {
    i64 is_forward = pass < f->supernodes, s = is_forward ? pass : 2 * f->supernodes - 1 - pass;
    const i64 *rows = f->rows + f->at_rows[s], height = f->at_rows[s + 1] - f->at_rows[s];
    i64 width = f->first_column[s + 1] - f->first_column[s];
    f64 *panel = f->panels + f->at_panel[s], *y = f->scratch;
    for (i64 i = 0; i < height; i++) y[i] = x[rows[i]];
    for (i64 j = 0; is_forward && j < width; j++) {
      const f64 *column = panel + j * height;
      y[j] /= column[j];
      subtract_multiple(y + j + 1, y[j], column + j + 1, height - j - 1);
    }
    for (i64 j = width - 1; !is_forward && j >= 0; j--) {
      const f64 *column = panel + j * height;
      f64 sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 i = j + 1; i < height; i++) sum += column[i] * y[i];
      y[j] = (y[j] - sum) / column[j];
    }
    for (i64 i = 0; i < (is_forward ? height : width); i++) x[rows[i]] = y[i];
  }
}
