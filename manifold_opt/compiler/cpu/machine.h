/* Runs a table of instructions. All its state is in the workspace, so it can return at any of them
   and go on later: that is how it calls torch, and how Ctrl-C gets through. */
struct instruction { i64 code, argument, operands, work, may_pause, parts; };
struct operand { i64 base, offset; };
struct machine {
  i64 next, steps_left, rows_logged, running, work;
  const struct instruction *program;
  const struct operand *operands;
  i64 operand_count;
  void **addresses; /* of the operands */
  struct threads threads;
  char *bases[]; /* the workspace, then the program's parameters */
};

/* Returns the number of a callback to run, or a negative code. `steps` < 0 resumes. */
static i64 run(struct machine *m, i64 steps) {
  const struct instruction *program = m->program;
  if (m->next == 0)
    for (i64 i = 0; i < m->operand_count; i++)
      m->addresses[i] = m->bases[m->operands[i].base] + m->operands[i].offset;
  if (steps >= 0) m->steps_left = steps;
  i64 work = m->work;
  for (const struct instruction *next = program + m->next;;) {
    const struct instruction *now = next++;
    if ((work += now->work) > FUEL && now->may_pause) {
      m->next = now - program, m->work = 0;
      return OUT_OF_FUEL;
    }
    void **p = m->addresses + now->operands;
    if (now->code == KERNEL) {
      const struct kernel *kernel = kernels + now->argument;
      if (now->parts == 1) kernel->run(p, kernel->sizes, 0);
      else if (now->parts == 0) kernel->run(p, kernel->sizes, (i64)&m->threads);
      else run_parts(&m->threads, kernel, p, now->parts, now->work);
    } else if (now->code == JUMP_UNLESS) {
      if (!*(u8 *)p[0]) next = program + now->argument;
    } else if (now->code == JUMP) {
      next = program + now->argument;
    } else if (now->code == ENTER) {
      *(i64 *)p[0] = next - program, next = program + now->argument;
    } else if (now->code == RETURN) {
      next = program + *(i64 *)p[0];
    } else if (now->code == LOG) {
      __builtin_memcpy((char *)p[1] + m->rows_logged++ * now->argument, p[0], now->argument);
    } else if (now->code == CALL) {
      m->next = next - program;
      return now->argument;
    } else if (!(m->running = *(u8 *)p[0]) || m->steps_left-- == 0) { /* STEP */
      m->next = now - program, m->work = work;
      return PAUSED;
    }
  }
}

/* Only for Python: a call from here would find the C library's own `advance` first. */
i64 advance(struct machine *m, i64 steps) { return run(m, steps); }

/* Independent solves, of which one workspace takes those from `instance` to `end` in turn. Between
   advances each is only its state, so `init` runs again to restore what was hoisted into it. */
struct parameter { char *first; i64 stride; };
struct batch {
  i64 instance, end, stage, steps;
  i64 state_bytes, parameter_count, log_offset, row_bytes, log_stride;
  const struct parameter *parameters;
  char *states; /* each begins with its flag */
  u8 *has_begun;
  i64 *rows_logged;
  char *logs;
};
enum { NOT_BOUND, AT_INIT, STEPPING };

/* Returns as `advance` does, and is resumed by being called again. */
i64 advance_batch(struct machine *m, struct batch *b) {
  for (i64 i, code; (i = b->instance) < b->end; b->instance++, b->stage = NOT_BOUND) {
    char *state = b->states + i * b->state_bytes, *workspace = m->bases[0];
    if (b->stage == NOT_BOUND) {
      if (b->has_begun[i] && !(*state && b->steps)) continue;
      for (i64 k = 0; k < b->parameter_count; k++)
        m->bases[1 + k] = b->parameters[k].first + i * b->parameters[k].stride;
      m->next = m->steps_left = m->rows_logged = 0, b->stage = AT_INIT;
    }
    if (b->stage == AT_INIT) {
      if ((code = run(m, -1)) != PAUSED) return code;
      if (b->has_begun[i]) __builtin_memcpy(workspace, state, b->state_bytes), m->rows_logged = 0;
      m->steps_left = b->steps, b->stage = STEPPING;
    }
    if ((code = run(m, -1)) != PAUSED) return code;
    __builtin_memcpy(state, workspace, b->state_bytes);
    b->has_begun[i] = 1, b->rows_logged[i] = m->rows_logged;
    if (b->log_stride)
      __builtin_memcpy(b->logs + i * b->log_stride, workspace + b->log_offset,
                       m->rows_logged * b->row_bytes);
  }
  return PAUSED;
}
