"""Adam in the eigenbasis of each matrix's gradients: SOAP (Vyas et al., 2024), on the hidden state's side.

Hidden states vary far more along some directions than others, which plain Adam is slow to see past.
torch's own Muon does the like, but always in bfloat16, which most processors have no instructions for.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_BETAS = 0.9, 0.98
_EPSILON = 1e-10
_WATCH_EVERY = 4  # steps, between updates of a covariance
_TURN_EVERY = 24  # and of its basis
_DECAY = 0.1


class Optimizer:
    def __init__(self, parameters: Iterable[Tensor], hidden: int, autocast: torch.autocast) -> None:
        self._hidden = hidden
        self._autocast = autocast
        self._parameters = list(parameters)
        self.steps = 0
        self.state: list[dict[str, Tensor]] = [{} for _ in self._parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Updates the parameters from their gradients, and clears those."""
        self.steps += 1
        for parameter, state in zip(self._parameters, self.state, strict=True):
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            if gradient.ndim == 1:
                parameter.sub_(self._adam(gradient, state), alpha=rate)
                continue
            parameter.mul_(1 - rate * _DECAY)
            if gradient.shape[1] != self._hidden:
                parameter, gradient = parameter.T, gradient.T
            self._follow(gradient, state)
            with self._autocast:
                change = self._adam((gradient @ state["basis"]).float(), state) @ state["basis"].T
            parameter.sub_(change, alpha=rate)

    def _adam(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        if "mean" not in state:
            state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
        first, second = _BETAS
        state["mean"].lerp_(gradient, 1 - first)
        state["square"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        correction: float = (1 - second**self.steps) ** 0.5 / (1 - first**self.steps)
        return state["square"].sqrt().add_(_EPSILON).reciprocal_().mul_(state["mean"]).mul_(correction)

    def _follow(self, gradient: Tensor, state: dict[str, Tensor]) -> None:
        if self.steps == 1:
            state["covariance"] = gradient.T @ gradient
            state["basis"] = _eigenvectors(state["covariance"])
        elif self.steps % _WATCH_EVERY == 0:
            state["covariance"].addmm_(gradient.T, gradient, beta=0.9)
        if self.steps % _TURN_EVERY == 0:
            old, state["basis"] = state["basis"], _eigenvectors(state["covariance"])
            turn = old.T @ state["basis"]
            state["mean"], state["square"] = state["mean"] @ turn, state["square"] @ turn.square()


def _eigenvectors(covariance: Tensor) -> Tensor:
    """Finds the eigenvectors, after scaling and damping for the solver, which Apple's GPUs lack."""
    scaled = covariance / (covariance.trace() + 1e-30) + 1e-8 * torch.eye(len(covariance)).to(covariance)
    vectors: Tensor = torch.linalg.eigh(scaled.cpu() if scaled.is_mps else scaled).eigenvectors
    return vectors.to(covariance.device).contiguous()
