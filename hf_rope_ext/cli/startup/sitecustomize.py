"""`hf-rope-ext run` puts this directory on PYTHONPATH, so that every child Python process imports the plugin."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _import_plugin() -> None:
    startup_directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != startup_directory]
    # Python imports only the first `sitecustomize` on the path, so also run the one that this module shadows.
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    try:
        if spec is not None and spec.loader is not None:
            sys.modules[__name__] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[__name__])
    finally:
        if importlib.util.find_spec("hf_rope_ext") is None:
            print(f"hf-rope-ext is not installed for {sys.executable}, which runs without it.", file=sys.stderr)
        else:
            importlib.import_module("hf_rope_ext")


if __name__ == "sitecustomize":
    _import_plugin()
