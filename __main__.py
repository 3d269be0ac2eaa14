"""`python -m comfyui_amd_kernels COMMAND`, or `python path/to/the/clone COMMAND` under any folder name."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    # On the path, our `nodes` and `kernels` would shadow ComfyUI's and Hugging Face's.
    sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != root]
    package = runpy.run_path(str(root / "__init__.py"))["load_package"]()
    sys.exit(importlib.import_module(".cli.main", package.__name__).main(sys.argv[1:]))
