/* Runs a table of instructions. All its state is in the workspace, so it can return at any of them
   and go on later: that is how it calls torch, and how Ctrl-C gets through. */
struct instruction { i64 code, argument, operands, work, may_pause; };
struct operand { i64 base, offset; };
struct machine {
  i64 next, steps_left, rows_logged, running;
  const struct instruction *program;
  const struct operand *operands;
  i64 operand_count;
  void **addresses; /* of the operands */
  char *bases[];    /* the workspace, then the program's parameters */
};

/* Returns the number of a callback to run, or a negative code. `steps` < 0 resumes. */
i64 advance(struct machine *m, i64 steps) {
  const struct instruction *program = m->program;
  if (m->next == 0)
    for (i64 i = 0; i < m->operand_count; i++)
      m->addresses[i] = m->bases[m->operands[i].base] + m->operands[i].offset;
  if (steps >= 0) m->steps_left = steps;
  i64 fuel = FUEL;
  for (const struct instruction *next = program + m->next;;) {
    const struct instruction *now = next++;
    if ((fuel -= now->work) < 0 && now->may_pause) {
      m->next = now - program;
      return OUT_OF_FUEL;
    }
    void **p = m->addresses + now->operands;
    if (now->code == KERNEL) {
      kernels[now->argument].run(p, kernels[now->argument].sizes);
    } else if (now->code == JUMP_UNLESS) {
      if (!*(u8 *)p[0]) next = program + now->argument;
    } else if (now->code == JUMP) {
      next = program + now->argument;
    } else if (now->code == LOG) {
      __builtin_memcpy((char *)p[1] + m->rows_logged++ * now->argument, p[0], now->argument);
    } else if (now->code == CALL) {
      m->next = next - program;
      return now->argument;
    } else if (!(m->running = *(u8 *)p[0]) || m->steps_left-- == 0) { /* STEP */
      m->next = now - program;
      return PAUSED;
    }
  }
}
