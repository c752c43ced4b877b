"""Configures JAX for small float64 solves, by default on a CPU. Import it before making arrays."""

import os

import jax

# XLA then emits a loop as one kernel where it can, which halves rayleigh's time. The setting is
# read once, when the back end starts, and jax.jit's compiler_options cannot carry it.
_WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
os.environ.setdefault("XLA_FLAGS", _WHOLE_LOOPS)

jax.config.update("jax_platforms", os.environ.get("BENCHMARK_JAX_PLATFORMS", "cpu"))
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)  # Spares each call a change of thread.
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.devices()  # Starting the back end counts as part of the import, not of the first answer.
