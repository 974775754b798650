"""The head in torch. models/trained_head.py has the same maths, under the same names, for the engine."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional

from longstride.models.trained_head import EPSILON, HeadShape
from longstride.training.learning.batches import Batch

_RIDGE = 3000.0  # in rows
_SHRINKAGE = 0.8  # an uncertain guess of a state is shorter than the state


class Network(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        hidden, width = shape.hidden_size, shape.num_attention_heads * shape.head_dim
        self.token_norm, self.state_norm, self.attention_norm, self.mlp_norm, self.output_norm = (
            nn.RMSNorm(hidden, EPSILON) for _ in range(5)
        )
        self.fc = nn.Linear(2 * hidden, hidden)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias=False) for _ in range(3))
        self.o_proj = nn.Linear(width, hidden, bias=False)
        self.mlp = _Mlp(hidden, shape.intermediate_size)

    @torch.no_grad()
    def fit_linear_part(self, batches: Iterator[Batch]) -> None:
        """Starts from the best linear guess of the next state, which least squares finds in seconds.

        The norms make all columns of one size inside the head, and of the model's sizes outside.
        """
        first = next(batches)
        for norm, rows in ((self.token_norm, first.embedded), (self.state_norm, first.before)):
            norm.weight.copy_(1 / column_sizes(functional.rms_norm(rows, rows.shape[-1:], eps=EPSILON)))
        sizes, width = column_sizes(first.after), self.fc.in_features + 1
        gram, products = _RIDGE * torch.eye(width).to(sizes), sizes.new_zeros(width, len(sizes))
        for batch in chain([first], batches):
            inputs = torch.cat([self.token_norm(batch.embedded), self.state_norm(batch.before)], 1)
            inputs = functional.pad(inputs, (0, 1), value=1)
            gram.addmm_(inputs.T, inputs)
            products.addmm_(inputs.T, batch.after / sizes)
        solution = torch.linalg.solve(gram.cpu().double(), products.cpu().double()).T.float()
        self.fc.weight.copy_(solution[:, :-1])
        self.fc.bias.copy_(solution[:, -1])
        self.output_norm.weight.copy_(_SHRINKAGE * sizes)
        for branch in (self.o_proj, self.mlp.down_proj):
            branch.weight.mul_(0.1)

    def unroll(
        self, embedded: Tensor, states: Tensor, lengths: Sequence[int], depth: int
    ) -> Iterator[Tensor]:
        """Yields the predicted state after each row's token, as a draft's first token, its second, and so on.

        The rows are texts of `lengths`, end to end. `states` are the model's own, before each row's token.
        Later steps read what the step before predicted a row earlier, as they do in the engine. So the first
        `step` rows of each text mean nothing.
        """
        positions = torch.cat([torch.arange(length, device=states.device) for length in lengths])
        angles = positions[:, None, None] * states.new_tensor(self.shape.frequencies)
        cos, sin = angles.cos(), angles.sin()
        tokens, keys, values = self.token_norm(embedded), [], []
        for _ in range(depth):
            x = self.fc(torch.cat([tokens, self.state_norm(states)], 1)).float()
            normed = self.attention_norm(x)
            q, k, v = (
                project(normed).unflatten(1, (-1, self.shape.head_dim))
                for project in (self.q_proj, self.k_proj, self.v_proj)
            )
            keys.append(_rotate(k, cos, sin))
            values.append(v)
            x = x + self.o_proj(self._attend(_rotate(q, cos, sin), keys, values, lengths))
            predicted = self.output_norm(x + self.mlp(self.mlp_norm(x)))
            yield predicted
            states = predicted.detach().roll(1, 0)

    def _attend(
        self, queries: Tensor, keys: list[Tensor], values: list[Tensor], lengths: Sequence[int]
    ) -> Tensor:
        """Attends over each step's keys. A row sees the first step's up to its root, then its own path."""
        step, mixed = len(keys) - 1, []
        places = torch.arange(max(lengths), device=queries.device)
        back = places[:, None] - places
        seen = [(back >= step) & (back < self.shape.sliding_window)]
        seen += [back == step - later for later in range(1, step + 1)]
        visible = torch.stack(seen, 1)  # [row, step, row]
        texts = (torch.split(x, list(lengths), -3) for x in (queries, torch.stack(keys), torch.stack(values)))
        for q, k, v in zip(*texts, strict=True):
            mask = visible[: len(q), :, : len(q)].flatten(1)
            q, k, v = (rows.flatten(0, -3).transpose(0, 1)[None] for rows in (q, k, v))
            mixed.append(functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1))
        return torch.cat(mixed).flatten(1)


class _Mlp(nn.Module):
    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(outer, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, outer, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


def column_sizes(rows: Tensor) -> Tensor:
    """Returns each column's root mean square, clamped so that none is tiny."""
    sizes = rows.square().mean(0).sqrt()
    return sizes.clamp(min=0.1 * sizes.mean().item() + 1e-12)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
