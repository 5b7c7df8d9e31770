"""Stand-ins for outside libraries, with their signatures, layouts, conventions and faults. They compute real attention.

Each is a back end's name, and a function that gives the contents of each of its modules.
"""

import sys
from types import SimpleNamespace

import torch

from . import flash, gaudi, others

STAND_INS = {
    "flash-attn": ("fa", flash.second),
    "fa3": ("fa3", flash.third),
    "fa3-fwd": ("fa3", flash.third_forward_only),
    "fa4": ("fa4", flash.fourth),
    "aiter": ("aiter", flash.aiter),
    "hpu": ("hpu", gaudi.modules),
    "flashinfer": ("flashinfer", others.flashinfer),
    "sage": ("sage_auto", others.sage),
    "sage 1": ("sage_auto", others.first_sage),
}


def put_in_place(monkeypatch, name):
    """Returns the name of the back end that will use it."""
    backend, modules = STAND_INS[name]
    monkeypatch.setattr("attnkit.backend.outside.libraries._failures", {})
    for module, contents in modules().items():
        made = SimpleNamespace(__name__=module, __spec__=None, **contents)
        if module.startswith("torch.ops."):
            monkeypatch.setattr(torch.ops, module.removeprefix("torch.ops."), made)
        else:
            monkeypatch.setitem(sys.modules, module, made)
    return backend
