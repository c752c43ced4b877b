/* The sparse Cholesky factorisation of J'J, by supernodes and looking left (Ng and Peyton, 1993).

   elimination.h has the terms. The columns of a supernode lie as one dense panel, each padded to
   whole vectors. J'J lies node by node, with the blocks of the node and of its later neighbours
   below each other, each padded to whole quads.

   Each entry gets its terms from one thread, in a fixed order. So any number of threads give the
   same bits. */

enum { LANES = VECTOR_BYTES / 8, TALL = LANES == 8 ? 4 : 2, WIDE = 6, QUAD = 4, ROWS_AT_ONCE = 8 };
enum { TERMS_PER_WORK = 32 }; /* threads that share small blocks gain less than those of a loop */
VECTOR_TYPE(quad, f64, 8 * QUAD)
VECTOR_TYPE(two, f64, 16)
typedef f64 f64_memory;
#define PADDED(n, unit) (((n) + (unit) - 1) & -(unit))

/* A program calls these through the struct. Its address comes first, then inputs and outputs. */
typedef void routine(void **p, struct threads *threads);

struct factor {
  routine *const *routines;
  /* What elimination.py has found. */
  i64 variables, supernodes, cliques, residuals, colour_count, repeat_count, turns, operations;
  i64 most_threads, room; /* `scratch` and `position` have that much more for each thread */
  const i64 *column;  /* of each variable */
  const i64 *colours, *repeats; /* as find_colours gives them */
  const i64 *columns; /* the first of each node */
  const i64 *first_node, *at_rows, *rows, *at_panel; /* of each supernode */
  const i64 *owner;                                  /* the supernode of each column */
  const i64 *at_later, *later, *offsets;             /* the blocks of J'J, counted in rows */
  const i64 *at_gram;                                /* of each node */
  const i64 *at_clique, *members, *first_row, *pairs;
  const i64 *gram_work;           /* of all nodes before each */
  const i64 *at_update, *updates; /* as find_updates gives them */
  const i64 *order, *at_turn;     /* the supernodes by level, of which a thread takes some at once */
  /* The numbers. */
  f64 *products; /* J times the sum of the variables of each colour, and then zeros */
  f64 *gram, *panels, *diagonal, *pivots, *inverses /* of L's diagonal */, *vector, *scratch;
  i64 *position, *is_done;
  i64 key, stored, is_assembled, is_undamped;
  f64 least, shift, first_shift;
};

static i64 size_of(const struct factor *f, i64 a) { return f->columns[a + 1] - f->columns[a]; }

static i64 pitch_of(const struct factor *f, i64 a) {
  return f->offsets[f->at_later[a + 1]] - f->offsets[f->at_later[a]];
}

struct panel { f64 *entries; const i64 *rows; i64 first, width, height, pitch; };

static inline struct panel panel_of(const struct factor *f, i64 s) {
  i64 first = f->columns[f->first_node[s]], height = f->at_rows[s + 1] - f->at_rows[s];
  return (struct panel){f->panels + f->at_panel[s], f->rows + f->at_rows[s], first,
                        f->columns[f->first_node[s + 1]] - first, height, PADDED(height, LANES)};
}

/* What the threads of one routine share. */
struct team {
  struct factor *f;
  i64 size;
  const f64 *damping;
  i64 next_turn, has_failed;
};

static void run_team(struct threads *threads, kernel_function *member, struct team *team, i64 work) {
  i64 most = team->f->most_threads;
  team->size = !threads_pay(threads, work) ? 1 : threads->count < most ? threads->count : most;
  run_parts(threads, &(struct kernel){member}, (void **)team, team->size, work);
}

/* Adds some rows of one clique to the columns of J'J that belong to the nodes `low` to `high`. */
static void add_rows(const struct factor *f, i64 c, i64 first, i64 count, const i64 *pair,
                     const i64 *colours, i64 low, i64 high, f64 *scratch) {
  const i64 *begin = f->members + f->at_clique[c], *end = f->members + f->at_clique[c + 1];
  for (; *begin < low; begin++) pair += end - begin, colours += size_of(f, *begin);
  f64 *block = scratch; /* quad by quad, and in each row by row */
  for (const i64 *a = begin; a < end; colours += size_of(f, *a++))
    for (i64 j = 0, last = size_of(f, *a) - 1; j <= last; j += QUAD) {
      const f64 *from[QUAD];
      UNROLLED for (int l = 0; l < QUAD; l++)
        from[l] = f->products + colours[j + l < last ? j + l : last] * f->residuals + first;
      for (i64 r = 0; r < count; r++, block += QUAD)
        STORE(quad, block, ((quad){from[0][r], from[1][r], from[2][r], from[3][r]}));
    }
  block = scratch;
  for (const i64 *a = begin; a < end && *a < high; pair += end - a, a++) {
    i64 size = size_of(f, *a), pitch = pitch_of(f, *a), top = f->offsets[f->at_later[*a]];
    for (i64 j = 0; j < size; j += QUAD) {
      const f64 *left = block + j * count, *right = left;
      for (const i64 *b = a; b < end; b++) {
        f64 *to = f->gram + f->at_gram[*a] + j * pitch + f->offsets[pair[b - a]] - top;
        for (i64 i = b == a ? j : 0; i < size_of(f, *b); i += QUAD, right += QUAD * count) {
          quad sums[QUAD] = {0};
          for (i64 r = 0; r < QUAD * count; r += QUAD)
            UNROLLED for (int l = 0; l < QUAD; l++) sums[l] += left[r + l] * LOAD(quad, right + r);
          UNROLLED for (int l = 0; l < QUAD; l++)
            if (j + l < size) STORE(quad, to + l * pitch + i, LOAD(quad, to + l * pitch + i) + sums[l]);
        }
      }
    }
    block += PADDED(size, QUAD) * count;
  }
}

/* The first node of a thread's share of J'J. */
static i64 first_of_share(const struct team *team, i64 own) {
  const i64 *work = team->f->gram_work;
  i64 low = 0, high = team->f->first_node[team->f->supernodes];
  if (own == team->size) return high;
  for (i64 wanted = SHARE(own, team->size, work[high]); low < high;) {
    i64 middle = (low + high) / 2;
    if (work[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

static void find_share_of_gram(void **p, const int *sizes, i64 own) {
  const struct team *team = (struct team *)p;
  const struct factor *f = team->f;
  i64 low = first_of_share(team, own), high = first_of_share(team, own + 1);
  __builtin_memset(f->gram + f->at_gram[low], 0, 8 * (f->at_gram[high] - f->at_gram[low]));
  const i64 *pair = f->pairs, *colours = f->colours;
  for (i64 c = 0; c < f->cliques; c++) {
    i64 size = f->at_clique[c + 1] - f->at_clique[c], last = f->first_row[c + 1];
    i64 is_own = 0, width = 0;
    EACH(q, f->at_clique, c)
      is_own |= low <= f->members[q] && f->members[q] < high, width += size_of(f, f->members[q]);
    for (i64 r = f->first_row[c]; is_own && r < last; r += ROWS_AT_ONCE)
      add_rows(f, c, r, last - r < ROWS_AT_ONCE ? last - r : ROWS_AT_ONCE, pair, colours, low, high,
               f->scratch + own * f->room);
    pair += size * (size + 1) / 2, colours += width;
  }
}

static void find_gram(struct factor *f, struct threads *threads) {
  for (const i64 *repeat = f->repeats; repeat < f->repeats + 3 * f->repeat_count; repeat += 3)
    EACH(r, f->first_row, *repeat)
      f->products[repeat[1] * f->residuals + r] += f->products[repeat[2] * f->residuals + r];
  i64 work = f->gram_work[f->first_node[f->supernodes]] / TERMS_PER_WORK;
  run_team(threads, find_share_of_gram, &(struct team){f}, work);
}

/* Subtracts a tile of A B' from `target`, where B is rows j.. of A. Row i goes to `at[i]`. */
static inline __attribute__((always_inline)) void
update_tile(int tall, const f64 *a, i64 stride, i64 m, i64 n, i64 k, i64 i, i64 j, f64 *target,
            i64 pitch, const i64 *at) {
  f64v sums[TALL][WIDE];
  UNROLLED for (int v = 0; v < tall; v++) UNROLLED for (int c = 0; c < WIDE; c++) sums[v][c] = (f64v){0};
  for (const f64 *column = a; column < a + k * stride; column += stride) {
    f64v left[TALL];
    UNROLLED for (int v = 0; v < tall; v++) left[v] = LOAD(f64v, column + i + v * LANES);
    UNROLLED for (int c = 0; c < WIDE; c++)
      UNROLLED for (int v = 0; v < tall; v++) sums[v][c] += left[v] * column[j + c];
  }
  f64 tile[WIDE][TALL * LANES] ALIGNED;
  UNROLLED for (int v = 0; v < tall; v++)
    UNROLLED for (int c = 0; c < WIDE; c++) STORE(f64v, tile[c] + v * LANES, sums[v][c]);
  f64 *to[WIDE];
  i64 wide = n - j < WIDE ? n - j : WIDE, count = m - i < tall * LANES ? m - i : tall * LANES;
  UNROLLED for (int c = 0; c < WIDE; c++) to[c] = target + at[c < wide ? j + c : j] * pitch;
  for (i64 r = 0; r < count;) {
    i64 row = at[i + r];
#define SUBTRACT(T, lanes) \
  if (r + lanes <= count && at[i + r + lanes - 1] == row + lanes - 1) { \
    UNROLLED for (int c = 0; c < WIDE; c++) \
      if (c < wide) STORE(T, to[c] + row, LOAD(T, to[c] + row) - LOAD(T, tile[c] + r)); \
    r += lanes; \
    continue; \
  }
    SUBTRACT(f64v, LANES) SUBTRACT(quad, QUAD) SUBTRACT(two, 2) SUBTRACT(f64, 1)
  }
}

/* Subtracts the lower part of A B' from `target`, where A is m by k and B its first n rows. */
static void update(const f64 *a, i64 stride, i64 m, i64 n, i64 k, f64 *target, i64 pitch,
                   const i64 *at) {
  for (i64 i = 0, tall; i < m; i += tall * LANES) {
    tall = m - i > (TALL - 1) * LANES ? TALL : m - i > LANES ? 2 : 1;
    for (i64 j = 0; j < n && j < i + tall * LANES; j += WIDE)
      if (tall == TALL) update_tile(TALL, a, stride, m, n, k, i, j, target, pitch, at);
      else if (tall == 2) update_tile(2, a, stride, m, n, k, i, j, target, pitch, at);
      else update_tile(1, a, stride, m, n, k, i, j, target, pitch, at);
  }
}

/* The diagonal grows by the share `shift` and by `damping`. Where no row reaches it, it is 1. */
static void fill_panel(const struct factor *f, i64 s, const f64 *damping, i64 *position) {
  struct panel p = panel_of(f, s);
  __builtin_memset(p.entries, 0, 8 * p.pitch * p.width);
  for (i64 i = 0; i < p.height; i++) position[p.rows[i]] = i;
  EACH(a, f->first_node, s) {
    const f64 *from = f->gram + f->at_gram[a];
    EACH(j, f->columns, a) {
      f64 *to = p.entries + (j - p.first) * p.pitch, own = f->diagonal[j];
      EACH(q, f->at_later, a) {
        i64 size = size_of(f, f->later[q]), row = position[f->columns[f->later[q]]];
        for (i64 i = 0; i < size; i++) to[row + i] = from[i];
        from += PADDED(size, QUAD);
      }
      to[j - p.first] = own == 0 ? 1 : own * (1 + f->shift) + damping[j];
    }
  }
}

#define ACQUIRED(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define RELEASE(x) __atomic_store_n(&(x), 1, __ATOMIC_RELEASE)

/* It waits for each supernode that updates it. 0 if a pivot is not positive, here or elsewhere. */
static int factorise_panel(struct team *team, i64 s, i64 *position) {
  const struct factor *f = team->f;
  struct panel p = panel_of(f, s);
  i64 *relative = position + f->variables;
  fill_panel(f, s, team->damping, position);
  EACH(u, f->at_update, s) {
    i64 d = f->updates[2 * u], done = f->updates[2 * u + 1];
    while (!ACQUIRED(f->is_done[d]))
      if (ACQUIRED(team->has_failed)) return 0;
    struct panel earlier = panel_of(f, d);
    i64 m = earlier.height - done, n = 0;
    for (i64 i = 0; i < m; i++) n += (relative[i] = position[earlier.rows[done + i]]) < p.width;
    update(earlier.entries + done, earlier.pitch, m, n, earlier.width, p.entries, p.pitch, relative);
  }
  for (i64 i = 0; p.width > WIDE && i < p.height; i++) relative[i] = i;
  for (i64 j = 0; j < p.width; j++) {
    f64 *column = p.entries + j * p.pitch, *block = column - j % WIDE * p.pitch;
    if (j && j % WIDE == 0)
      update(p.entries + j, p.pitch, p.height - j, p.width - j < WIDE ? p.width - j : WIDE, j,
             p.entries, p.pitch, relative + j);
    f64 pivot = column[j];
    for (const f64 *left = block; left < column; left += p.pitch) pivot -= left[j] * left[j];
    if (!(pivot > 0)) return 0;
    f->pivots[p.first + j] = pivot;
    f64 inverse = f->inverses[p.first + j] = 1 / __builtin_sqrt(pivot);
    for (i64 i = j & -LANES; i < p.pitch; i += LANES) {
      f64v sum = LOAD(f64v, column + i);
      for (const f64 *left = block; left < column; left += p.pitch)
        sum -= left[j] * LOAD(f64v, left + i);
      STORE(f64v, column + i, sum * inverse);
    }
    for (i64 i = j & -LANES; i <= j; i++) column[i] = 0; /* so that a solve takes whole vectors */
  }
  RELEASE(f->is_done[s]);
  return 1;
}

/* Turns are taken in order, so whatever a thread waits for is in the hands of another. */
static void factorise_in_turns(void **p, const int *sizes, i64 own) {
  struct team *team = (struct team *)p;
  const struct factor *f = team->f;
  i64 *position = f->position + own * (f->variables + f->room);
  for (i64 turn; (turn = __atomic_fetch_add(&team->next_turn, 1, __ATOMIC_RELAXED)) < f->turns;)
    EACH(k, f->at_turn, turn) /* One thread goes subtree by subtree, which suits its cache. */
      if (!factorise_panel(team, team->size > 1 ? f->order[k] : k, position)) {
        RELEASE(team->has_failed);
        return;
      }
}

/* Leaves the least pivot, as a share of its diagonal entry. 0 if one is not positive. */
static int factorise_once(struct factor *f, const f64 *damping, struct threads *threads) {
  struct team team = {.f = f, .damping = damping};
  __builtin_memset(f->is_done, 0, 8 * f->supernodes);
  run_team(threads, factorise_in_turns, &team, f->operations / TERMS_PER_WORK);
  f->least = 1;
  for (i64 v = 0; v < f->variables; v++)
    if (f->pivots[v] < f->least * f->diagonal[v]) f->least = f->pivots[v] / f->diagonal[v];
  return !team.has_failed;
}

static inline f64 dot(const f64 *a, const f64 *b, i64 from, i64 end) {
  f64v sums = {0};
  for (i64 i = from & -LANES; i < end; i += LANES) sums += LOAD(f64v, a + i) * LOAD(f64v, b + i);
  f64v_half half = LOAD(f64v_half, &sums) + LOAD(f64v_half, (f64 *)&sums + LANES / 2);
  f64 sum = half[0];
  UNROLLED for (int l = 1; l < LANES / 2; l++) sum += half[l];
  return sum;
}

/* The panel's share of solving L y = b, from its column `from` on. */
static inline void forward(const struct factor *f, struct panel p, i64 from, f64 *y) {
  for (i64 j = from; j < p.width; j++) {
    const f64 *column = p.entries + j * p.pitch;
    f64 found = y[j] * f->inverses[p.first + j];
    for (i64 i = j & -LANES; i < p.pitch; i += LANES)
      STORE(f64v, y + i, LOAD(f64v, y + i) - found * LOAD(f64v, column + i));
  }
  for (i64 j = from; j < p.width; j++) y[j] *= f->inverses[p.first + j];
}

/* The routines. */

#define FACTOR struct factor *f = *(struct factor **)p[0]

/* How many products it needs for the Jacobian that a key stands for: none if it has them. */
static void begin(void **p, struct threads *threads) {
  FACTOR;
  i64 key = 0;
  for (i64 i = 0; i < *(i64 *)p[2]; i++) key += mixed(mixed(i + 1) ^ ((i64 *)p[1])[i]);
  if (key != f->key) f->key = key, f->stored = f->is_assembled = 0;
  *(i64 *)p[3] = f->stored == f->colour_count ? 0 : f->colour_count;
}

static void store(void **p, struct threads *threads) {
  FACTOR;
  __builtin_memcpy(f->products + *(i64 *)p[1] * f->residuals, p[2], 8 * f->residuals);
  *(i64 *)p[3] = f->stored = *(i64 *)p[1] + 1;
}

/* Gives the diagonal of J'J. */
static void assemble(void **p, struct threads *threads) {
  FACTOR;
  if (!f->is_assembled) {
    if (f->residuals) find_gram(f, threads);
    for (i64 a = 0; a < f->first_node[f->supernodes]; a++)
      EACH(j, f->columns, a)
        f->diagonal[j] = f->gram[f->at_gram[a] + (j - f->columns[a]) * (pitch_of(f, a) + 1)];
    f->is_assembled = 1, f->is_undamped = 0;
  }
  for (i64 v = 0; v < f->variables; v++) ((f64 *)p[2])[v] = f->diagonal[f->column[v]];
}

/* Takes a share of the diagonal, raised until it works, and a vector to add. Gives that share and
   the least pivot, which is 0 on failure. */
static void factorise(void **p, struct threads *threads) {
  FACTOR;
  i64 is_undamped = 1, is_finite = 1;
  for (i64 v = 0; v < f->variables; v++) {
    is_undamped &= (f->vector[f->column[v]] = ((f64 *)p[3])[v]) == 0;
    is_finite &= __builtin_isfinite(f->diagonal[v] + ((f64 *)p[3])[v]);
  }
  if (!(is_undamped && f->is_undamped && f->first_shift == *(f64 *)p[2]))
    for (f->shift = *(f64 *)p[2]; !(is_finite && factorise_once(f, f->vector, threads));
         f->shift *= 16)
      if (!is_finite || !(0 < f->shift && f->shift < 1)) {
        f->least = 0;
        break;
      }
  f->is_undamped = is_undamped, f->first_shift = *(f64 *)p[2];
  *(f64 *)p[4] = f->shift, *(f64 *)p[5] = f->least;
}

/* The x with LL'x = b, or NaN if the factorisation has failed. */
static void solve(void **p, struct threads *threads) {
  FACTOR;
  f64 *x = f->vector, *y = f->scratch;
  for (i64 v = 0; v < f->variables; v++) x[f->column[v]] = ((f64 *)p[2])[v];
  for (i64 pass = 0; f->least && pass < 2 * f->supernodes; pass++) {
    i64 is_forward = pass < f->supernodes;
    struct panel s = panel_of(f, is_forward ? pass : 2 * f->supernodes - 1 - pass);
    STORE(f64v, y + s.pitch - LANES, (f64v){0});
    for (i64 i = 0; i < s.height; i++) y[i] = x[s.rows[i]];
    if (is_forward) forward(f, s, 0, y);
    for (i64 j = s.width - 1; !is_forward && j >= 0; j--)
      y[j] = (y[j] - dot(s.entries + j * s.pitch, y, j, s.pitch)) * f->inverses[s.first + j];
    for (i64 i = 0; i < (is_forward ? s.height : s.width); i++) x[s.rows[i]] = y[i];
  }
  for (i64 v = 0; v < f->variables; v++)
    ((f64 *)p[3])[v] = f->least ? x[f->column[v]] : __builtin_nan("");
}

/* The sum of the squares of Jv, which is free of the roundoff in J'J. */
static void squares(void **p, struct threads *threads) {
  FACTOR;
  f64 *v = f->vector, total = 0;
  for (i64 i = 0; i < f->variables; i++) v[f->column[i]] = ((f64 *)p[2])[i];
  const i64 *colours = f->colours, *next;
  for (i64 c = 0; c < f->cliques; c++, colours = next) {
    i64 r = f->first_row[c];
    do {
      f64v sums = {0};
      next = colours;
      EACH(q, f->at_clique, c) EACH(j, f->columns, f->members[q])
        sums += v[j] * LOAD(f64v, f->products + *next++ * f->residuals + r);
      for (i64 l = 0; l < LANES && r + l < f->first_row[c + 1]; l++) total += sums[l] * sums[l];
    } while ((r += LANES) < f->first_row[c + 1]);
  }
  *(f64 *)p[3] = total;
}

static routine *const routines[] = {begin, store, assemble, factorise, solve, squares};

i64 words_of_factor(void) { return sizeof(struct factor) / 8; }

i64 routine_table(void) { return (i64)routines; }

void call_routine(i64 number, void **p) { routines[number](p, 0); }

/* Both of these overwrite the factor. */

/* Leaves those entries of the inverse of LL' that L has, in each supernode that `is_wanted` and in
   all above it (Takahashi, Fagan and Chin, 1973). `front` has room for the tallest one, squared. */
void invert(struct factor *f, u8 *is_wanted, f64 *front) {
  f->is_undamped = 0;
  for (i64 s = 0; s < f->supernodes; s++) {
    struct panel p = panel_of(f, s);
    if (is_wanted[s] && p.width < p.height) is_wanted[f->owner[p.rows[p.width]]] = 1;
  }
  for (i64 s = f->supernodes - 1; s >= 0; s--) {
    struct panel p = panel_of(f, s), above = {0};
    if (!is_wanted[s]) continue;
    __builtin_memset(front, 0, 8 * p.height * p.pitch);
    for (i64 j = p.width; j < p.height; j++) {
      if (p.rows[j] >= above.first + above.width) {
        above = panel_of(f, f->owner[p.rows[j]]);
        for (i64 i = 0; i < above.height; i++) f->position[above.rows[i]] = i;
      }
      const f64 *column = above.entries + (p.rows[j] - above.first) * above.pitch;
      for (i64 i = j; i < p.height; i++)
        front[j * p.pitch + i] = front[i * p.pitch + j] = column[f->position[p.rows[i]]];
    }
    for (i64 j = p.width - 1; j >= 0; j--) {
      f64 *column = p.entries + j * p.pitch, *z = front + j * p.pitch;
      f64 inverse = f->inverses[p.first + j];
      for (i64 i = j + 1; i < p.height; i++)
        z[i] = front[i * p.pitch + j] = -inverse * dot(front + i * p.pitch, column, j, p.pitch);
      z[j] = inverse * (inverse - dot(z, column, j, p.pitch));
      __builtin_memcpy(column + j, z + j, 8 * (p.height - j));
    }
  }
}

/* The entry of a panel at each row and column, where no row is above its column, or NaN. */
void entries_at(const struct factor *f, i64 count, const i64 *rows, const i64 *columns, f64 *found) {
  for (i64 k = 0; k < count; k++) {
    struct panel p = panel_of(f, f->owner[columns[k]]);
    i64 low = 0;
    for (i64 high = p.height; high - low > 1;) {
      i64 middle = (low + high) / 2;
      *(p.rows[middle] <= rows[k] ? &low : &high) = middle;
    }
    f64 entry = p.entries[(columns[k] - p.first) * p.pitch + low];
    found[k] = p.rows[low] == rows[k] ? entry : __builtin_nan("");
  }
}

/* Leaves in each panel the matrix by which its share of solving L y = b multiplies b. */
void invert_panels(struct factor *f) {
  f->is_undamped = 0;
  for (i64 s = 0; s < f->supernodes; s++) {
    struct panel p = panel_of(f, s);
    for (i64 j = 0; j < p.width; j++) {
      __builtin_memset(f->scratch, 0, 8 * p.pitch);
      f->scratch[j] = 1;
      forward(f, p, j, f->scratch);
      __builtin_memcpy(p.entries + j * p.pitch, f->scratch, 8 * p.pitch);
    }
  }
}
