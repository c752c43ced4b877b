/* A matrix beyond the cache times a few columns. Nothing is packed: the matrix is read once, along
   its lines in memory, and is fetched ahead of time. Like real.h, this stands once for each type.

   `x` and `y` lie column by column, and the product is added to `y`. The sizes of a tile must be
   constants, so that its sums stay in registers. The last tile overlaps its neighbour, and adds
   only what is new, so that edges need no code. */
#define IN_TILE UNROLLED for (int r = 0; r < tall; r++) UNROLLED for (int c = 0; c < wide; c++)
#define TILES ((columns + wide - 1) / wide)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define FIRST_COLUMN(tile) LEAST((tile) * wide, columns - wide)
#define RUN (int)(2048 / sizeof(S)) /* entries of each line of a tile, which stay in the cache */
#define DEPTH 16                    /* lines that are combined at once */

/* Each line is a row. A tile has `tall` lines. It needs that many, of at least LANES entries. */
INLINE void NAME(multiply_rows)(int tall, int wide, int columns, i64 lines, i64 length, S *matrix,
                                i64 pitch, S *x, i64 x_pitch, S *y, i64 y_pitch) {
  V kept[32][8], sums[8][8], left[8];
  i64 tail = length % LANES, whole = length - tail;
  I is_new = LANE_NUMBERS >= (i32)(LANES - tail);
  for (i64 done = 0; done < lines; done += tall) {
    i64 top = LEAST(done, lines - tall);
    S *a = matrix + top * pitch;
    for (int c = 0; c < columns; c++)
      for (int r = 0; r < tall; r++)
        kept[c][r] = KEEP(V, is_new, LOAD(V, a + r * pitch + length - LANES) *
                                         LOAD(V, x + c * x_pitch + length - LANES));
    for (i64 first = 0, end; first < whole; first = end) {
      end = LEAST(first + RUN, whole);
      S *ahead = end < whole ? a + end : a + tall * pitch;
      for (int tile = 0; tile < TILES; tile++) {
        i64 from = FIRST_COLUMN(tile);
        IN_TILE sums[r][c] = kept[from + c][r];
        for (i64 k = first; k < end; k += LANES) {
          UNROLLED for (int r = 0; r < (tall + TILES - 1) / TILES; r++)
            __builtin_prefetch(ahead + LEAST(r * TILES + tile, tall - 1) * pitch + k - first);
          UNROLLED for (int r = 0; r < tall; r++) left[r] = LOAD(V, a + r * pitch + k);
          UNROLLED for (int c = 0; c < wide; c++) {
            V right = LOAD(V, x + (from + c) * x_pitch + k);
            UNROLLED for (int r = 0; r < tall; r++) sums[r][c] += left[r] * right;
          }
        }
        IN_TILE if (from + c >= tile * wide) kept[from + c][r] = sums[r][c];
      }
    }
    for (int c = 0; c < columns; c++)
      for (i64 r = done - top; r < tall; r++) {
        V sum = kept[c][r];
        UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2) sum = NAME(fold)(sum, sum);
        y[c * y_pitch + top + r] += sum[0];
      }
  }
}

/* Each line is a column. A tile has `tall` vectors, which a line must be long enough to hold. If
   these lines are in the cache, it fetches as many after them. */
INLINE void NAME(combine_columns)(int tall, int wide, int columns, i64 lines, i64 length, S *matrix,
                                  i64 pitch, S *x, i64 x_pitch, S *y, i64 y_pitch, int are_cached) {
  V sums[8][8], left[8];
  for (i64 first = 0, end; first < lines; first = end) {
    end = LEAST(first + DEPTH, lines);
    for (i64 done = 0; done < length; done += tall * LANES) {
      i64 top = LEAST(done, length - tall * LANES);
      i64 ahead = done + RUN / 4 < length ? RUN / 4 : DEPTH * pitch + RUN / 4 - length;
      if (are_cached) ahead = lines * pitch;
      for (int tile = 0; tile < TILES; tile++) {
        i64 from = FIRST_COLUMN(tile);
        IN_TILE sums[r][c] = (V){0};
        for (i64 k = first; k < end; k++) {
          S *a = matrix + k * pitch + top;
          UNROLLED for (int r = 0; r < tall; r += 64 / VECTOR_BYTES)
            __builtin_prefetch(a + ahead + r * LANES);
          UNROLLED for (int r = 0; r < tall; r++) left[r] = LOAD(V, a + r * LANES);
          UNROLLED for (int c = 0; c < wide; c++) {
            V right = SPLAT(V, x[(from + c) * x_pitch + k]);
            UNROLLED for (int r = 0; r < tall; r++) sums[r][c] += left[r] * right;
          }
        }
        if (top < done)
          IN_TILE sums[r][c] = KEEP(V, LANE_NUMBERS >= (i32)(done - top - r * LANES), sums[r][c]);
        IN_TILE if (from + c >= tile * wide) {
          S *at = y + (from + c) * y_pitch + top + r * LANES;
          STORE(V, at, LOAD(V, at) + sums[r][c]);
        }
      }
    }
  }
}
