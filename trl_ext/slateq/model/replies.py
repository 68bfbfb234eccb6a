"""A language model as the reader of its own replies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig, PreTrainedModel
from trl.trainer.utils import pad

from trl_ext.generation.generator import written_ids
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.models.families import adapt
from trl_ext.models.positions import decoder_start, max_tokens
from trl_ext.models.scoring import score
from trl_ext.slateq.model.heads import SIMILARITY_GAIN, Standardizer, Texts
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.text import Query, TextEncoder

_CHUNK = 32
_WORTH_A_BAR = 1000
_FACTS = 4
_ROUNDING = 1e-4
_FACT_WEIGHT = 0.25  # beside a reply's states, which together have a length of about 1


def always_taken(observation: Observation) -> tuple[Tensor, float]:
    """The choice model of replies: the one that is sent is read."""
    return torch.zeros(observation["item_mask"].shape), -50.0


class ReplyReader(TextEncoder):
    """Reads each item as the model's reply to the query, which is the prompt with its template and special tokens.

    A query's embedding is the state that predicts the first token. A reply's is the mean of its states, with its
    length, its entropy and the log-probabilities of its end and of its mean token. The last is the model's own score.
    """

    def __init__(self, model: PreTrainedModel | None, config: RankerConfig) -> None:
        assert config.replies is not None
        if model is None:
            backbone = config.backbone_config()
            auto_class = AutoModelForSeq2SeqLM if backbone.is_encoder_decoder else AutoModelForCausalLM
            model = auto_class.from_config(backbone)
            model.generation_config = GenerationConfig(**config.replies["generation_config"])
        super().__init__(model, config)
        self._stop_id, self._width = config.replies["stop_id"], model.get_output_embeddings().weight.shape[1]
        self.standardize = Standardizer(2 * self._width + _FACTS)
        self._is_checked = False

    @property
    def widths(self) -> dict[str, int]:
        return {"query": self._width, "item_texts": self._width + _FACTS}

    @property
    def all_tied_weights_keys(self) -> dict[str, str]:
        """transformers asks a model's own children alone, and would load the output head untied and random."""
        return {f"model.{target}": f"model.{source}" for target, source in self.model.all_tied_weights_keys.items()}

    def fit(self, observation: Observation) -> None:
        """Take the scales from these replies. A language model's states share most of their length."""
        embeddings = self(_pairs(observation), True).embeddings
        self.standardize.fit(embeddings)
        # Where all prompts are the same, rounding alone would set the scale.
        spread, size = self.standardize.spread[:-_FACTS], embeddings[:, :-_FACTS].square().mean().sqrt()
        spread.copy_(spread.where(spread > _ROUNDING * size, size))

    def read(self, observation: Observation, is_frozen: bool) -> tuple[dict[str, Texts], Tensor]:
        pairs = self(_pairs(observation), is_frozen)
        queries, states, facts = self.standardize(pairs.embeddings).split([self._width, self._width, _FACTS], 1)
        unit = self._width**-0.5
        texts = {
            "query": Texts(queries * unit, pairs.index[:, 0]),
            "item_texts": Texts(torch.cat([states * unit, facts * _FACT_WEIGHT], 1), pairs.index),
        }
        return texts, facts[:, -1][pairs.index] * _FACT_WEIGHT / SIMILARITY_GAIN

    def _encode(self, texts: Sequence[Any]) -> Tensor:
        rows = [self._token_ids(pair) for pair in texts]
        with torch.autocast(self.model.device.type, enabled=False):
            if not self._is_checked:
                adapt(self.model)
                check_shortcuts(self.model, [rows[0][0]], self._stop_id, self.model.device)
                self._is_checked = True
            # Replies to one prompt then stand together, and it is read once for them all.
            order = torch.tensor(sorted(range(len(rows)), key=lambda place: (len(rows[place][0]), rows[place][0])))
            parts = tqdm(order.split(_CHUNK), "Reading the samples", disable=len(rows) < _WORTH_A_BAR)
            chunks = [self._of_replies([rows[place] for place in chunk]) for chunk in parts]
        return torch.cat(chunks)[order.argsort()]

    def _token_ids(self, pair: Query) -> tuple[list[int], list[int]]:
        """Where the model has too few positions, the prompt loses its start, and then the reply its end."""
        model, tokenizer = self.model, self.tokenizer
        assert tokenizer is not None
        prompt = tokenizer(pair.text, add_special_tokens=False, verbose=False)["input_ids"] or [self._stop_id]
        reply = written_ids(model, tokenizer, str(pair.item).strip(), self._stop_id, not pair.text[-1:].isspace())
        positions, room = max_tokens(model, "decoder"), max_tokens(model)
        if positions:
            reply = reply[: positions - (len(decoder_start(model)) if model.config.is_encoder_decoder else 1)]
        if room:
            prompt = prompt[-(room if model.config.is_encoder_decoder else room - len(reply)) :]
        return prompt, reply

    def _of_replies(self, rows: list[tuple[list[int], list[int]]]) -> Tensor:
        batch = {}
        for name, side, lists in zip(("prompt", "completion"), ("left", "right"), zip(*rows, strict=True), strict=True):
            ids = [torch.tensor(each) for each in lists]
            batch[f"{name}_ids"] = pad(ids, self._stop_id, side).to(self.model.device)
            batch[f"{name}_mask"] = pad(list(map(torch.ones_like, ids)), 0, side).to(self.model.device)
        scores = score(self.model, self.model, batch, temperature=1.0, with_states=True)
        assert scores.states is not None
        lengths = batch["completion_mask"].sum(1, keepdim=True)
        states = scores.states.float().split(lengths[:, 0].tolist())
        facts = (
            lengths.float().log(),
            scores.entropies.sum(1, keepdim=True) / lengths,
            scores.logps.gather(1, lengths - 1),
            scores.logps.sum(1, keepdim=True) / lengths,
        )
        return torch.cat([torch.stack([torch.cat([each[0], each.mean(0)]) for each in states]), *facts], 1)


def _pairs(observation: Observation) -> np.ndarray:
    return np.asarray(np.frompyfunc(Query, 2, 1)(observation["query"][:, None], observation["item_texts"]))
