"""Python runs this in each child process of a test. The garbage collector otherwise takes a third of a short one."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
