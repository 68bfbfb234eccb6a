"""The network behind each head: one score for each candidate, and one for no click."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_ext.slateq.model.observations import ITEM_KEYS, LIST_KEYS, USER_KEYS


class Texts(NamedTuple):
    """The embeddings `(distinct, width)` of a batch's distinct texts, and which of them stands where."""

    embeddings: Tensor
    index: Tensor  # type: ignore[assignment]


class Packing(NamedTuple):
    """Where the real candidates of a padded batch stand. Packed, each is a row of one candidate."""

    row: Tensor
    column: Tensor
    shape: tuple[int, ...]


SIMILARITY_GAIN = 10  # cosines differ by tenths
_ITEM_INPUTS = (*ITEM_KEYS, "item_history")
Inputs = Mapping[str, Tensor | Texts]


class Standardizer(nn.Module):
    """Brings features of any scale near to zero mean and unit spread."""

    mean: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def fit(self, samples: Tensor) -> None:
        # Flags stay as they are: a rare one would become huge.
        is_flag = ((samples == 0) | (samples == 1)).all(0)
        spread = samples.std(0, correction=0)
        self.mean.copy_(samples.mean(0).masked_fill(is_flag, 0.0))
        self.spread.copy_(spread.masked_fill(is_flag | (spread <= 1e-6 * self.mean.abs()), 1.0))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


class _Tower(nn.ModuleDict):
    """The sum of one projection for each input of a side: the users' or the items'."""

    def __init__(self, keys: tuple[str, ...], widths: Mapping[str, int], ids: Mapping[str, int], size: int) -> None:
        super().__init__(
            {key: nn.Linear(widths[key], size, bias=False) for key in keys if key in widths}
            | {key: nn.Embedding(ids[key], size) for key in keys if key in ids}
        )

    def forward(self, inputs: Inputs) -> Tensor | None:
        total = None
        for key, project in self.items():
            value = inputs[key]
            if isinstance(value, Texts):  # project each distinct text once, however often it appears
                part = nn.functional.embedding(value.index, project(value.embeddings))
            else:
                part = project(value)
            if key in LIST_KEYS:
                part = part.sum(-2)
            total = part if total is None else total + part
        return total


class Head(nn.Module):
    """A score is the sum of a term for the user, one for the item alone, and a small network over the pair.

    The terms of one side learn from every row that has that user or item, long before the pair's network can.
    `widths` gives the size of each dense input, `ids` that of each vocabulary; `user_gain` scales the user's term.
    """

    def __init__(
        self, widths: Mapping[str, int], ids: Mapping[str, int], size: int, depth: int, user_gain: float, compares: bool
    ) -> None:
        super().__init__()
        self._user_gain = user_gain
        self.user = _Tower(USER_KEYS, widths, ids, size)
        self.user_bias = nn.Parameter(torch.empty(size))
        self.item = _Tower(_ITEM_INPUTS, widths, ids, size)
        self.item_bias = _Tower(_ITEM_INPUTS, widths, ids, 1)
        self.modulation = nn.Linear(2 * size, 3 * size)
        self.user_terms = nn.Linear(2 * size, 2)
        self.layers = nn.ModuleList(nn.Linear(size, size) for _ in range(depth - 1))
        self.pair_term = nn.Linear(size, 1, bias=False)
        self.similarity_bias = nn.Parameter(torch.empty(())) if compares else None

    @torch.no_grad()
    def reset(self) -> None:
        """Start with equal scores for all, so that no item is favoured by chance."""
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                module.weight.normal_(std=0.01)
            elif isinstance(module, nn.Linear):
                module.reset_parameters()
        for module in (self.item_bias, self.modulation, self.user_terms, self.pair_term):
            for parameter in module.parameters():
                parameter.zero_()
        self.user_bias.zero_()
        if self.similarity_bias is not None:
            self.similarity_bias.zero_()

    @torch.no_grad()
    def start_from_similarity(self, slope: float, intercept: float) -> None:
        """Make a new head's score this line of the text model's own, so that the rest learns a correction."""
        assert self.similarity_bias is not None
        self.similarity_bias.fill_(slope / SIMILARITY_GAIN)
        self.user_terms.bias[0] = intercept / self._user_gain

    def forward(self, inputs: Inputs, similarity: Tensor | None, packing: Packing | None) -> tuple[Tensor, Tensor]:
        """`(batch, candidates)` and `(batch,)`. `similarity` is the text model's score of the query and each item.

        With `packing`, the items' inputs are packed, and padding costs nothing.
        """
        items, user = self.item(inputs), self.user(inputs)
        count = len(items) if packing is None else packing.shape[0]
        user = self.user_bias.expand(count, -1) if user is None else user + self.user_bias
        user = torch.cat([user, user.relu()], -1)
        modulation = self.modulation(user) if packing is None else self.modulation(user).index_select(0, packing.row)
        gate, shift, direction = modulation[:, None].chunk(3, -1)
        pair = torch.addcmul(shift, items, 1 + gate).relu_()
        for layer in self.layers:
            pair = pair + layer(pair).relu()
        scores = pair @ self.pair_term.weight[0] + (self.item_bias(inputs) + items @ direction.mT)[..., 0]
        if packing is not None:
            scores = scores.new_zeros(packing.shape).index_put((packing.row, packing.column), scores[:, 0])
        if self.similarity_bias is not None and similarity is not None:
            scores = scores + SIMILARITY_GAIN * self.similarity_bias * similarity
        shared, null = self.user_terms(user).unbind(-1)
        shared = self._user_gain * shared
        return scores + shared[:, None], null + shared
