// Tells a conditional node whether to run its body. One thread runs this before each entry to
// the node, and at the end of a loop's body.
typedef unsigned long long Handle;
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(Handle, unsigned int);

extern "C" __global__ void set_condition(
    Handle handle, const bool *flag, int wanted, int is_entry, long long *trips, long long cap,
    long long *halt, long long overrun) {
  bool go_on = *flag == (wanted != 0) && *halt == 0;
  *trips = is_entry ? 0 : *trips + 1;
  // The host cannot interrupt a graph, so no loop may be endless.
  if (go_on && *trips >= cap) {
    *halt = overrun;
    go_on = false;
  }
  cudaGraphSetConditional(handle, go_on);
}
