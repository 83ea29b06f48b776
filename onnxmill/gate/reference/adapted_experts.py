"""LoRA on the stacked experts of one layer, in PyTorch and apart from the builder's merge."""

import re
from collections.abc import Callable

import torch

from onnxmill.gate.reference.scaled import Scaled, Tensors

_DOWN = re.compile(r"\.(experts\.(\d+\.)?(down_proj|w2)|output_linear)(\.weight)?$")
_GATE_UP = re.compile(
    r"\.(experts\.(\d+\.)?((gate_up|gate|up)_proj|w[13])|input_linear)(\.weight)?$"
)
_ONE_EXPERT = re.compile(r"\.experts\.(\d+)\.(?P<second_half>up_proj|w3)?")


class AdaptedExperts:
    """`stored` are the layer's tensors, and `keys` name the `lora_A` of each adapted parameter."""

    def __init__(
        self,
        base: Scaled,
        stored: list[str],
        adapter: Tensors,
        keys: list[str],
        scaling: Callable[[str, int], float],
    ) -> None:
        self._base, self._adapter, self._scaling = base, adapter, scaling
        down, gate_up = (list(filter(kind.search, stored)) for kind in (_DOWN, _GATE_UP))
        *stacked, rows, columns = base.shape(down[0])
        self._experts = stacked[0] if stacked else len(down)
        *_, up_rows, up_columns = base.shape(gate_up[0])
        up_rows *= len(gate_up) // len(down)

        # A stored tensor -> its parameter, and that one's `lora_A`
        self.targets: dict[str, tuple[str, str]] = {}
        self._flipped = False
        for key in keys:
            product = [adapter.shape(key.replace("lora_A", "lora_B"))[0], adapter.shape(key)[1]]
            is_down = sorted(product) == sorted([rows, columns])
            self._flipped |= product != ([rows, columns] if is_down else [up_rows, up_columns])
            target = ("down_proj" if is_down else "gate_up_proj", key)
            self.targets |= dict.fromkeys(down if is_down else gate_up, target)

    def read(self, name: str, rows: slice) -> torch.Tensor:
        if one := _ONE_EXPERT.search(name):
            weight, delta = self._base.read(name), self._delta(name, int(one[1]))
            weight += delta[-len(weight) :] if one["second_half"] else delta[: len(weight)]
            return weight[rows]
        weights = self._base.read(name, rows)
        for weight, expert in zip(weights, range(self._experts)[rows], strict=True):
            weight += self._delta(name, expert)
        return weights

    def _delta(self, name: str, expert: int) -> torch.Tensor:
        parameter, key = self.targets[name]
        a = self._adapter.read(key).unflatten(0, (self._experts, -1))[expert]
        b = self._adapter.read(key.replace("lora_A", "lora_B"))
        b = b.unflatten(1, (-1, self._experts))[..., expert]
        module = key.partition(".lora_A")[0].replace(".base_layer", "")
        delta = self._scaling(f"{module}.{parameter}", len(a)) * b.float() @ a.float().clone()
        return delta.T if self._flipped else delta
