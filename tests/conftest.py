import os

# The tests share a GPU between several processes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
