"""Detecting changes to a model since it was loaded or saved, so that saving never loses one silently."""

import dataclasses
import uuid
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.errors import InputError
from zoo.lora.adapter import Adapter
from zoo.lora.terms import Term
from zoo.models.network import Network
from zoo.models.revision import edit_count, sample_of

_MARK = "_zoo_stored"
_SAMPLES = 16


def refuse_attachments(root: nn.Module, network: Network) -> None:
    """Raises if the model has parameters outside its network, such as a classifier, since no save includes them."""
    inside = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}
    for name, tensor in root.state_dict(keep_vars=True).items():
        if not name.startswith("network.") and id(tensor) not in inside:
            if not isinstance(tensor, nn.Parameter):  # Such as the class weights of a loss, which nothing trains.
                warnings.warn(f"the buffer model.{name} is not saved", stacklevel=1)
                continue
            attribute = name.partition(".")[0]
            raise InputError(
                f"model.{name} has no place in a checkpoint or an adapter, and would be lost; store model.{attribute} "
                f"with torch.save, and take it off the model (`del model.{attribute}`) before saving"
            )


def _parameters(network: Network) -> dict[str, Tensor]:
    """Returns the parameters by their `state_dict` names, which leave out the prefixes of PyTorch's wrappers."""
    state = network.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, nn.Parameter)}


def _sample(parameter: Tensor) -> Tensor | None:
    view = sample_of(parameter, _SAMPLES)
    return None if view is None else view.to("cpu", copy=True)


def _settings(network: Network) -> dict[str, object]:
    """Returns the attributes that layers took from the config, such as a norm's `eps`.

    Only the config is saved, so a change to one of these would be lost.
    """
    return {
        f"{path}.{key}": value
        for path, module in network.named_modules()
        if not isinstance(module, Term)
        for key, value in vars(module).items()
        if not key.startswith("_") and key not in ("training", "config", "kernels")
        if isinstance(value, (int, float, str)) or dataclasses.is_dataclass(value)
    }


class Snapshot:
    """Records which parameters and settings a network has, and each parameter's count of in-place edits.

    Parameters are marked with an attribute, and not held by reference. A strong reference would keep replaced weights
    in memory, and PyTorch refuses to convert some tensors that have weak references.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._token = uuid.uuid4().hex
        self._names = {*_parameters(network), HEAD}  # An adapter may untie the head.
        self._settings = _settings(network)
        self._samples: dict[str, Tensor | None] | None = None
        self._trained_unseen: set[str] = set()  # parameters that may have been trained before they were sampled
        self.accept_replacements()

    def __getstate__(self) -> dict[str, Any]:
        """Adds each parameter's edits to the state, because a copied parameter loses its mark and its edit count."""
        return vars(self) | {"edits": [(tensor, self._edits_of(tensor)) for tensor in self._network.parameters()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for parameter, edits in vars(self).pop("edits"):
            if edits is not None:
                self._mark(parameter, edits)

    def _mark(self, parameter: Tensor, edits: int) -> None:
        vars(parameter)[_MARK] = self._token, edit_count(parameter) - edits

    def _edits_of(self, parameter: Tensor) -> int | None:
        """Returns how often the parameter was edited since the snapshot, or None if it is not in the snapshot."""
        token, count = vars(parameter).get(_MARK, (None, 0))
        return edit_count(parameter) - count if token == self._token else None

    def accept_replacements(self) -> None:
        """Take the parameters that now have the known names as the stored ones, as after merging an adapter."""
        parameters = _parameters(self._network)
        self._names &= {*parameters, HEAD}
        for name in self._names & parameters.keys():
            self._mark(parameters[name], 0)
        self._samples = None
        self._trained_unseen = set()

    def take_samples(self, *, as_stored: bool) -> None:
        """Records a few values of each parameter, to detect edits that PyTorch does not count.

        Those are a fused optimizer's steps and edits through `.data`. Sampling would slow every load, so it is done
        only when a model gets an adapter or is saved. Unless the weights are known to be `as_stored`, the trainable
        ones are assumed to have changed already.
        """
        if self._samples is None:
            parameters = _parameters(self._network)
            self._samples = {name: _sample(parameter) for name, parameter in parameters.items()}
            self._trained_unseen = {name for name, x in parameters.items() if x.requires_grad and not as_stored}

    def _has_other_values(self, name: str, parameter: Tensor) -> bool:
        before, now = (self._samples or {}).get(name), _sample(parameter)
        differs = before is not None and now is not None and not torch.equal(before.to(now.dtype), now)
        return differs or name in self._trained_unseen

    def changed_settings(self) -> list[str]:
        return [name for name, value in _settings(self._network).items() if self._settings.get(name, value) != value]

    def edited_beside(self, adapter: Adapter) -> list[str]:
        """Returns the names of the settings and parameters outside the adapter that have changed or are trainable.

        Raises if a parameter was added or replaced.
        """
        adapter_ids = set(map(id, adapter.parameters()))
        present = _parameters(self._network)
        base = {name: tensor for name, tensor in present.items() if id(tensor) not in adapter_ids}
        # FSDP2, some moves between devices and load_state_dict(assign=True) make new objects of the same parameters.
        all_renewed = all(self._edits_of(tensor) is None for tensor in base.values())
        removed = (name for name in sorted(self._names - present.keys()) if not _may_be_removed(name))
        edited = [*self.changed_settings(), *removed]
        for name, tensor in base.items():
            edits = self._edits_of(tensor)
            if edits is None and not (name in self._names and (all_renewed or hasattr(tensor, "full_tensor"))):
                advice = "use save(), or train it with modules_to_save" if name in self._names else "store it by itself"
                raise InputError(
                    f"{name} was {'replaced' if name in self._names else 'added'} and is no part of the adapter, "
                    f"so it would be lost; {advice}"
                )
            if (edits or 0) > 0 or tensor.requires_grad or self._has_other_values(name, tensor):
                edited.append(name)
        return edited


def _may_be_removed(name: str) -> bool:
    """Whether this is a weight that users delete to save memory, without changing what the other layers compute."""
    return bare(name) in (EMBEDDING, HEAD) or bare(name).startswith("visual.")
