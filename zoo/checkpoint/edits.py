"""What has been done to a model's parameters since they were stored, so that saving drops none of it unsaid."""

import uuid
from typing import Any

from torch import Tensor, nn

from zoo.checkpoint.selection import HEAD
from zoo.errors import InputError
from zoo.models.layers.decoder import Network
from zoo.transforms.adapter import Adapter

_MARK = "_zoo_stored"


def refuse_attachments(root: nn.Module, network: Network) -> None:
    """A module that is set on the model itself, such as a classifier, is part of neither checkpoint nor adapter."""
    inside = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}
    for name, tensor in root.state_dict(keep_vars=True).items():
        if not name.startswith("network.") and id(tensor) not in inside:
            attribute = name.partition(".")[0]
            raise InputError(
                f"model.{name} has no place in a checkpoint or an adapter, and would be lost; store model.{attribute} "
                f"with torch.save, and take it off the model (`del model.{attribute}`) before saving"
            )


def _parameters(network: Network) -> dict[str, Tensor]:
    """By their names in `state_dict`, which leaves out those of PyTorch's wrappers."""
    state = network.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, nn.Parameter)}


def _edit_count(parameter: Tensor) -> int:
    return 0 if parameter.is_inference() else parameter._version


class Snapshot:
    """Which parameters a network had, and how often each had been edited.

    Each parameter is marked with an attribute. A reference would keep replaced weights in memory, and PyTorch refuses
    to convert some tensors that have weak ones.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._token = network, uuid.uuid4().hex
        self._names = {*_parameters(network), HEAD}  # An adapter may untie the head.
        self.accept_replacements()

    def __getstate__(self) -> dict[str, Any]:
        """Copies of parameters lose their marks, and count their edits anew."""
        return vars(self) | {"edits": [(tensor, self._edits_of(tensor)) for tensor in self._network.parameters()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for parameter, edits in vars(self).pop("edits"):
            if edits is not None:
                self._mark(parameter, edits)

    def _mark(self, parameter: Tensor, edits: int) -> None:
        vars(parameter)[_MARK] = self._token, _edit_count(parameter) - edits

    def _edits_of(self, parameter: Tensor) -> int | None:
        """None for a parameter that the network did not have."""
        token, count = vars(parameter).get(_MARK, (None, 0))
        return _edit_count(parameter) - count if token == self._token else None

    def accept_replacements(self) -> None:
        """Take the parameters that now have the known names as the stored ones, as after merging an adapter."""
        for name, parameter in _parameters(self._network).items():
            if name in self._names:
                self._mark(parameter, 0)

    def edited_beside(self, adapter: Adapter) -> list[str]:
        """The base's parameters that were changed in place. One that was added or replaced raises."""
        adapters = set(map(id, adapter.parameters()))
        base = {name: tensor for name, tensor in _parameters(self._network).items() if id(tensor) not in adapters}
        # FSDP2, some moves between devices and load_state_dict(assign=True) make new objects of the same parameters.
        all_renewed = all(self._edits_of(tensor) is None for tensor in base.values())
        edited = []
        for name, tensor in base.items():
            if (edits := self._edits_of(tensor)) is not None:
                edited += [name] if edits > 0 else []
            elif name in self._names and (all_renewed or hasattr(tensor, "full_tensor")):
                edited += [name] if tensor.requires_grad else []
            else:
                cure = "use save(), or train it with modules_to_save" if name in self._names else "store it by itself"
                raise InputError(
                    f"{name} was {'replaced' if name in self._names else 'added'} and is no part of the adapter, "
                    f"so it would be lost; {cure}"
                )
        return edited
