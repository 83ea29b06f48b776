"""What `onnxmill.system.garbage` does, for the many Prefect commands that the tests start."""

import atexit
import gc

gc.set_threshold(700, 10, 200)
atexit.register(gc.freeze)
