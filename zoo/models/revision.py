"""Whether a network has changed. Recorded steps, remembered prefixes and recomputed blocks all ask here.

PyTorch reports no edit of a module, so this file compares its private attributes, and no other file does.
"""

import ctypes
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.hooks import RemovableHandle

_GLOBAL_HOOKS = (_global_forward_hooks, _global_forward_pre_hooks, _global_backward_hooks)
_SWITCHES = ("enabled", "scale", "dropout")  # of an adapter's terms
_METHODS = ("forward", "compute")  # What runs when a module is called. The second is that of a `Branch`.
_family_methods = weakref.WeakSet[Any]()


def is_intercepted(module: nn.Module) -> bool:
    """Whether this one module has a hook, or a method that was set on the instance."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__ or "compute" in module.__dict__


def is_untouched(module: nn.Module) -> bool:
    """Whether a kernel may do this module's work without calling it: its `forward` is zoo's, and nobody watches it."""
    return not (any(_GLOBAL_HOOKS) or is_intercepted(module)) and _is_zoos(type(module).forward)


def _module_of(function: Any) -> str:
    """From the function's globals, since `functools.wraps` gives a patch the `__module__` of the original."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_zoos(function: Any) -> bool:
    return _module_of(function).startswith("zoo.")


def _methods_of(kind: type) -> list[Any]:
    return [getattr(kind, name) for name in _METHODS if hasattr(kind, name)]


def trust_as_built(network: nn.Module) -> None:
    """Take the classes that a family has just built a network from as its own, so that they do not count as patches."""
    for kind in {base for module in network.modules() for base in type(module).__mro__}:
        for name in _METHODS:
            method = vars(kind).get(name)
            written_as = _module_of(method), getattr(getattr(method, "__code__", None), "co_qualname", None)
            if written_as == (kind.__module__, f"{kind.__qualname__}.{name}"):
                _family_methods.add(method)


def edit_count(tensor: Tensor) -> int:
    """PyTorch's count of changes in place. It misses edits through `.data` and the steps of fused optimizers."""
    return 0 if tensor.is_inference() else tensor._version


def sample_of(tensor: Tensor, count: int) -> Tensor | None:
    """A view of a few values, which show most of the edits that are not counted. None if they are not at hand."""
    if tensor.is_meta or hasattr(tensor, "full_tensor") or not tensor.is_contiguous():  # FSDP2 has only a shard.
        return None
    return tensor.detach().view(-1)[:: tensor.numel() // count + 1]


def is_under_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


class Survey:
    """One walk over a module's tree. Its methods then read the present state from flat lists, with no further walk."""

    def __init__(self, root: nn.Module, left_out: nn.Module | None = None, *, with_every_expert: bool = True) -> None:
        self._modules = modules = [root]
        for module in modules:
            children: Iterable[nn.Module | None] = module._modules.values()
            if not with_every_expert and getattr(type(module), "reads_children_on_demand", False):
                children = [module._modules.get("adapter")]
            modules += [child for child in children if child is not None and child is not left_out]
        self._attributes = list(map(vars, modules))
        self._switched = [attributes for attributes in self._attributes if not attributes.keys().isdisjoint(_SWITCHES)]
        # FSDP2 swaps the parameters of its modules itself, and puts them back in time.
        self._members = [module._parameters for module in modules if not is_under_fsdp(module)]
        self._members += self._dicts("_modules")
        self._hooks = self._dicts("_forward_hooks", "_forward_pre_hooks")
        self._other_hooks = [*self._dicts("_backward_hooks", "_backward_pre_hooks"), *_GLOBAL_HOOKS]
        self._buffers = self._dicts("_buffers")
        tensors = chain.from_iterable(map(dict.values, self._dicts("_parameters", "_buffers")))
        self._tensors = [tensor for tensor in tensors if tensor is not None]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]

    def _dicts(self, *names: str) -> list[Any]:
        return [attributes[name] for attributes in self._attributes for name in names]

    def wiring(self) -> list[object]:
        """Which modules, parameters and forward hooks there are, and how adapters are switched."""
        switches = [
            (attributes.get("enabled"), attributes.get("scale"), attributes.get("dropout") and attributes["training"])
            for attributes in self._switched
        ]
        return [_identities(self._members), _handles(self._hooks), switches]

    def structure(self) -> list[object]:
        """All that a recorded step depends on: the wiring, the code that runs, and where the tensors lie."""
        kinds: list[Any] = list(map(type, self._modules))
        return [
            self.wiring(),
            _identities(self._buffers),
            _handles(self._other_hooks),
            kinds,
            {kind: _methods_of(kind) for kind in set(kinds)},
            [list(map(operator.contains, self._attributes, repeat(name))) for name in _METHODS],
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(operator.attrgetter("dtype"), self._tensors)),
        ]

    def edit_counts(self) -> list[int]:
        return list(map(operator.attrgetter("_version"), self._counted))

    def is_repeatable(self) -> bool:
        """False if a hook, a patch, a foreign module or dropout could make two passes over the same tokens differ."""
        kinds: set[Any] = set(map(type, self._modules))
        called = {kind for kind in kinds if kind.forward is not nn.Module.forward}  # A container is not.
        methods = (method for kind in called for method in _methods_of(kind))
        if any(_GLOBAL_HOOKS) or not all(_is_zoos(method) or method in _family_methods for method in methods):
            return False
        if any(is_intercepted(module) for module in self._modules if type(module) in called):
            return False
        return not any(attributes.get("dropout") and attributes["training"] for attributes in self._switched)

    def samples(self) -> list[bytes]:
        """Four values of every tensor. The device does one gather for each dtype."""
        views = defaultdict(list)
        on_host: list[bytes] = []
        for tensor in self._tensors:
            if _is_plain_memory(tensor):
                start, size = tensor.data_ptr(), tensor.itemsize
                places = range(start, start + tensor.nbytes, (tensor.numel() // 4 + 1) * size)
                on_host += map(ctypes.string_at, places, repeat(size))
            elif (view := sample_of(tensor, 4)) is not None:
                views[view.device, view.itemsize == 1 or view.dtype].append(
                    view.view(torch.uint8) if view.itemsize == 1 else view  # `cat` has no float8.
                )
        return on_host + [torch.cat(alike).view(torch.uint8).numpy(force=True).tobytes() for alike in views.values()]


def _is_plain_memory(tensor: Tensor) -> bool:
    """Whether its values can be read at its address, which saves making views of it."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    return is_plain and tensor.untyped_storage().nbytes() > 0  # Offloading frees a storage, and keeps its tensors.


def _identities(dicts: list[Any]) -> list[int]:
    return list(map(id, chain.from_iterable(map(dict.values, filter(None, dicts)))))


def _handles(hooks: list[Any]) -> list[int]:
    """The numbers that hooks were registered under. Unlike the id of a function, none is ever used again."""
    return list(chain.from_iterable(filter(None, hooks)))


@dataclass(frozen=True)
class Revision:
    """What was computed from a network holds for as long as its revision stays equal."""

    number: int = 0  # rises with every change
    structure: int = 0  # rises only with those that a recorded step would miss; it reads edited weights anew
    can_record: bool = False
    can_reuse_prefixes: bool = False


class Watcher:
    """Keeps a network's revision. It looks only when somebody else may have touched the network."""

    def __init__(self, network: nn.Module, not_in_decode: nn.Module | None) -> None:
        self.revision = Revision()
        self._network = network
        self._not_in_decode = not_in_decode
        self._survey: Survey | None = None  # of what a decode step calls
        self._structure: object = None
        self._edit_counts: object = None
        self._everything: object = None
        self._hooks_made = -1

    def expect_change(self) -> None:
        """Have the next `look` compare, since the caller's code or an edit of zoo's own has run. From any thread."""
        self._hooks_made = -1

    @property
    def expects_change(self) -> bool:
        """Whether `expect_change` was called, or a hook was made anywhere, since the last `look`."""
        return self._hooks_made != RemovableHandle.next_id

    def raise_revision(self, *, structure: bool = True, **abilities: bool) -> None:
        old = self.revision
        self.revision = replace(old, number=old.number + 1, structure=old.structure + structure, **abilities)

    def look(self) -> None:
        """Before each step. It compares only if a change is expected, a hook was made, or another thread exists."""
        if not self.expects_change and threading.active_count() == 1:
            return
        self._hooks_made = RemovableHandle.next_id
        if self._survey is None or self._survey.structure() != self._structure:
            survey = Survey(self._network, self._not_in_decode, with_every_expert=False)
            self.raise_revision(can_record=survey.is_repeatable())
            self._survey, self._structure, self._edit_counts = survey, survey.structure(), survey.edit_counts()
        elif (edit_counts := self._survey.edit_counts()) != self._edit_counts:
            self.raise_revision(structure=False)
            self._edit_counts = edit_counts

    def look_closely(self) -> None:
        """Before a prefix is reused: also at the vision tower, at every expert, and at samples of the values."""
        survey = Survey(self._network)
        everything = None
        if survey.is_repeatable():
            samples = Survey(self._network, with_every_expert=False).samples()
            everything = survey.structure(), survey.edit_counts(), samples
        if everything != self._everything:
            self.raise_revision(structure=False, can_reuse_prefixes=everything is not None)
            self._everything = everything
