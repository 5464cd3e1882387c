import gc
import os

# Set before torch is imported. Tests run side by side, and an OpenMP thread that spins while its
# partner waits for a core makes them many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Only profilers read it, and it takes a sixth of the time of Triton's compiler.
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
# torch and transformers make so many objects that collections would take a tenth of the time.
gc.set_threshold(50_000)
