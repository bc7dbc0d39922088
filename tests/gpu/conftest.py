"""The cases under `kernels/` need a GPU or Triton's interpreter, which a process cannot switch off again.

With neither, they are left out here, and `test_interpreted.py` runs them in a process of their own.
"""

from importlib.util import find_spec

from matloom.gpu.devices import interpreting, list_devices

collect_ignore = [] if find_spec("triton") and (interpreting() or list_devices()) else ["kernels"]
