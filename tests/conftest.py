import os
import tempfile

import torch

# Tests count compiler runs, so they must not find the libraries of an earlier run.
_cache = tempfile.TemporaryDirectory(prefix="manifold_opt_tests_")
os.environ["MANIFOLD_OPT_CACHE"] = _cache.name
torch.set_num_threads(1)
