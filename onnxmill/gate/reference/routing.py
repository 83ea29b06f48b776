"""Watches one row's routers for near-ties, and breaks given ones the other way."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from onnxmill.gate.passes import NEAR_TIE, Tie


class Routing(TorchFunctionMode):  # type: ignore[misc]
    """Every family routes with `topk` over [tokens, experts], so that is all this relies on."""

    def __init__(self, overruled: Sequence[Tie] = ()) -> None:
        super().__init__()
        self._overruled = overruled
        self._layer = 0
        self._by_layer: dict[int, list[Tie]] = {}  # A layer may route the same row twice.

    @property
    def ties(self) -> list[Tie]:
        """Those met so far, other than the ones that were overruled."""
        return [tie for ties in self._by_layer.values() for tie in ties]

    def in_layer(self, layer: int) -> Self:
        self._layer = layer
        return self

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk) or result[0].shape == args[0].shape:
            return result
        chosen = self._choose(args[0], result[1])
        return args[0].gather(1, chosen), chosen

    def _choose(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """`chosen` is [tokens, active], best first."""
        are_chances = scores.min() >= 0 and torch.allclose(scores.sum(1), torch.ones(1))
        logits = scores.log() if are_chances else scores
        last = logits.gather(1, chosen[:, -1:])[:, 0]
        best_left, runners_up = logits.scatter(1, chosen, -torch.inf).max(1)
        margins = last - best_left
        others = torch.cat([chosen[:, :-1], runners_up[:, None]], 1)
        ties = {
            at: Tie(self._layer, at, float(margins[at]), tuple(others[at].tolist()))
            for at in (margins < NEAR_TIE).nonzero()[:, 0].tolist()
        }

        for tie in self._overruled:
            # Another tie's outcome may have ended this one, and then the router must be obeyed.
            still = ties.pop(tie.position, None) if tie.layer == self._layer else None
            if still and set(still.experts) == set(tie.experts):
                chosen[tie.position] = torch.tensor(still.experts)
        self._by_layer[self._layer] = list(ties.values())
        return chosen
