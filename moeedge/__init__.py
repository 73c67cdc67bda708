"""Quantise a Mixture-of-Experts model per expert, and run it fast on small machines.

`plan`, `quantize`, `build`, `export`, `push`, `ship` and `evaluate` do what the commands do, and `load` opens
a model to run. An error that the caller can fix is a `MoeEdgeError`. Messages go to the "moeedge" logger, so
only warnings appear by default. `logging.basicConfig(level=logging.INFO)` also shows progress.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moeedge.errors import MoeEdgeError

if TYPE_CHECKING:
    from moeedge.api.build import build, export
    from moeedge.api.evaluate import evaluate
    from moeedge.api.plan import plan
    from moeedge.api.push import push
    from moeedge.api.quantize import quantize
    from moeedge.api.ship import ship
    from moeedge.chat.answer import Answer
    from moeedge.chat.tools import ToolCall
    from moeedge.language_model import Model
    from moeedge.loading import load
    from moeedge.runtime.generation import Generation, Token

__all__ = [
    "Answer",
    "Generation",
    "Model",
    "MoeEdgeError",
    "Token",
    "ToolCall",
    "build",
    "evaluate",
    "export",
    "load",
    "plan",
    "push",
    "quantize",
    "ship",
]

# Each name is imported on first use, so that `moeedge --help` does not wait for NumPy.
_MODULES = {
    "plan": "api.plan",
    "quantize": "api.quantize",
    "export": "api.build",
    "build": "api.build",
    "evaluate": "api.evaluate",
    "push": "api.push",
    "ship": "api.ship",
    "load": "loading",
    "Answer": "chat.answer",
    "ToolCall": "chat.tools",
    "Generation": "runtime.generation",
    "Token": "runtime.generation",
    "Model": "language_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'moeedge' has no attribute '{name}'")
    return getattr(import_module(f"moeedge.{_MODULES[name]}"), name)
