"""warmroute. Every module in this package is internal and may change in any release."""

import os

# NumPy only copies token ids here, but would start a thread and a buffer for each of a node's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
