"""Any Hugging Face text model as an encoder of queries and items."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.errors import UsageError
from trl_ext.slateq.model.heads import SIMILARITY_GAIN, Texts
from trl_ext.slateq.model.observations import Observation, number_names
from trl_ext.slateq.model.ranker_config import RankerConfig

_CHUNK = 64


class Query(NamedTuple):
    """A text that loses its start if it is too long, alone or with the item that a cross-encoder reads beside it."""

    text: str
    item: str | None = None


_Key = str | Query
_Tokens = dict[str, list[int]]


def encoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part of a bare model that reads text."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # never run, and DDP waits for the gradient of every trainable weight
    return model.get_encoder() if model.config.is_encoder_decoder else model


def add_lora(encoder: PreTrainedModel, lora: Mapping[str, Any]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(**lora), encoder)


class TextEncoder(nn.Module):
    """Unit-length embeddings. While no weight of the model is trained, each distinct text is encoded once."""

    def __init__(self, model: PreTrainedModel, config: RankerConfig) -> None:
        super().__init__()
        self.model = model
        self.tokenizer: PreTrainedTokenizerBase | None = None
        self._pooling, self._max_length = config.pooling, config.max_text_length
        self._cache_size, self._inputs = config.text_cache_size, config.text_inputs
        self._keeps_query_end = config.keeps_query_end
        self.forget()

    @property
    def widths(self) -> dict[str, int]:
        """Of each input's embeddings."""
        return dict.fromkeys(self._inputs, self.model.config.hidden_size)

    def forget(self) -> None:
        """Empty the cache. Call it after changing a frozen model's weights."""
        self._slots: dict[_Key, int] = {}
        self._cache = torch.empty(0, device="cpu")  # not on the meta device, where from_pretrained builds models

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)

    def read(self, observation: Observation, is_frozen: bool) -> tuple[dict[str, Texts], Tensor | None]:
        """The embeddings of each text input, and with both the cosine `(batch, candidates)` of query and item."""
        keys: dict[str, Any] = {key: observation[key] for key in self._inputs}
        if "query" in keys and self._keeps_query_end:
            keys["query"] = np.frompyfunc(Query, 1, 1)(keys["query"])
        texts = {key: self(each, is_frozen) for key, each in keys.items()}
        if len(texts) < 2:
            return texts, None
        query, items = texts["query"], texts["item_texts"]
        with torch.autocast(query.index.device.type, enabled=False):
            return texts, (query.embeddings @ items.embeddings.T)[query.index[:, None], items.index]

    def forward(self, texts: np.ndarray, is_frozen: bool) -> Texts:
        distinct, index = number_names(texts)
        embeddings = self._recall(distinct) if is_frozen else self._encode(distinct)
        return Texts(embeddings.to(self.model.device), torch.from_numpy(index).long().to(self.model.device))

    @torch.no_grad()
    def _recall(self, texts: list[_Key]) -> Tensor:
        new = [text for text in texts if text not in self._slots]
        if new and len(self._slots) + len(new) > self._cache_size:
            self.forget()
            new = texts
        if new:
            self.model.eval()
            embeddings, start = self._encode(new).cpu(), len(self._slots)
            end = start + len(new)
            if end > len(self._cache):
                with torch.inference_mode(False):  # later calls write into it, in whatever mode they run
                    grown = torch.empty(max(end, min(2 * end, self._cache_size)), embeddings.shape[1])
                grown[:start] = self._cache[:start].view(start, embeddings.shape[1])
                self._cache = grown
            self._cache[start:end] = embeddings
            self._slots.update(zip(new, range(start, end), strict=True))
        return self._cache[torch.tensor([self._slots[text] for text in texts])]

    def _encode(self, texts: Sequence[_Key]) -> Tensor:
        if self.tokenizer is None:
            raise UsageError("This ranker has no tokenizer. Load it with Ranker.from_pretrained.")
        rows, filler = self._tokenize(self.tokenizer, texts), self.tokenizer.pad_token_id or 0
        # Like lengths need little padding.
        order = torch.tensor([len(row["input_ids"]) for row in rows]).argsort(stable=True)
        chunks = [self._embed(self._pad([rows[place] for place in chunk], filler)) for chunk in order.split(_CHUNK)]
        return torch.cat(chunks)[order.argsort()]

    def _tokenize(self, tokenizer: PreTrainedTokenizerBase, texts: Sequence[Any]) -> list[_Tokens]:
        """`texts` are all of one kind."""
        if isinstance(texts[0], str):
            tokens = tokenizer(list(texts), truncation=True, max_length=self._max_length)
        else:
            tokens = self._cut_at_the_start(tokenizer, [query.text for query in texts])
        return [{"input_ids": ids} for ids in tokens["input_ids"]]

    def _cut_at_the_start(self, tokenizer: PreTrainedTokenizerBase, *texts: list[str]) -> Mapping[str, Any]:
        with patch.object(tokenizer, "truncation_side", "left"):
            return tokenizer(*texts, truncation=True, max_length=self._max_length)

    def _pad(self, rows: list[_Tokens], filler: int) -> dict[str, Tensor]:
        # Some tokenizers give an empty text no token.
        lengths = torch.tensor([max(len(row["input_ids"]), 1) for row in rows])
        width, batch = int(lengths.max()), {}
        for name in rows[0]:
            padding = [filler if name == "input_ids" else 0] * width
            batch[name] = torch.tensor([(row[name] + padding)[:width] for row in rows])
        batch["attention_mask"] = (torch.arange(width) < lengths[:, None]).long()
        return {name: tensor.to(self.model.device) for name, tensor in batch.items()}

    def _embed(self, batch: dict[str, Tensor]) -> Tensor:
        return self._pool(self.model(**batch).last_hidden_state, batch["attention_mask"])

    def _pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden, lengths = hidden.float(), mask.sum(1)
        if self._pooling == "mean":
            pooled = hidden.masked_fill(mask[..., None] == 0, 0.0).sum(1) / lengths[:, None]
        else:
            pooled = hidden[:, 0] if self._pooling == "first" else hidden[torch.arange(len(hidden)), lengths - 1]
        return nn.functional.normalize(pooled, dim=-1)


class CrossEncoder(TextEncoder):
    """A model that scores a query and an item read together. An item's embedding is that of the pair."""

    def read(self, observation: Observation, is_frozen: bool) -> tuple[dict[str, Texts], Tensor]:
        query, pair = observation["query"], np.frompyfunc(Query, 2, 1)
        items = np.where(observation["item_mask"], observation["item_texts"], "")
        keys = {"query": pair(query, ""), "item_texts": pair(query[:, None], items)}
        read = {key: self(each, is_frozen) for key, each in keys.items()}
        scores = read["item_texts"].embeddings[:, -1][read["item_texts"].index]
        texts = {key: Texts(each.embeddings[:, :-1], each.index) for key, each in read.items()}
        return texts, scores / SIMILARITY_GAIN  # on the scale of a cosine

    def _tokenize(self, tokenizer: PreTrainedTokenizerBase, texts: Sequence[Any]) -> list[_Tokens]:
        """Of a pair that is too long, the query loses its start and the item its end, the longer one first."""
        room = self._max_length - tokenizer.num_special_tokens_to_add(pair=True)
        queries, items = map(list, zip(*texts, strict=True))
        of_both = (tokenizer(each, add_special_tokens=False, verbose=False)["input_ids"] for each in (queries, items))
        for place, (query, item) in enumerate(zip(*of_both, strict=True)):
            if len(item) > (kept := max(room - len(query), room // 2)):
                items[place] = tokenizer.decode(item[:kept])
        tokens = self._cut_at_the_start(tokenizer, queries, items)
        names = [name for name in ("input_ids", "token_type_ids") if name in tokens]
        return [{name: tokens[name][place] for name in names} for place in range(len(texts))]

    def _embed(self, batch: dict[str, Tensor]) -> Tensor:
        """The embedding, and the score in a last column."""
        output = self.model(**batch, output_hidden_states=True)
        return torch.cat([self._pool(output.hidden_states[-1], batch["attention_mask"]), output.logits.float()], 1)
