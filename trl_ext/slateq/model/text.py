"""Any Hugging Face text model as an encoder of queries and items."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.errors import UsageError
from trl_ext.slateq.model.heads import Texts

_CHUNK = 64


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

    def __init__(self, model: PreTrainedModel, pooling: str, max_length: int, cache_size: int) -> None:
        super().__init__()
        self.model = model
        self.tokenizer: PreTrainedTokenizerBase | None = None
        self._pooling, self._max_length, self._cache_size = pooling, max_length, cache_size
        self.forget()

    def forget(self) -> None:
        """Empty the cache. Call it after changing a frozen model's weights."""
        self._slots: dict[str, int] = {}
        self._cache = torch.empty(0, device="cpu")  # not on the meta device, where from_pretrained builds models

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)

    def forward(self, texts: np.ndarray, is_frozen: bool) -> Texts:
        flat = texts.ravel().tolist()
        places = {text: place for place, text in enumerate(dict.fromkeys(flat))}
        index = torch.from_numpy(np.fromiter(map(places.__getitem__, flat), np.int64, len(flat))).view(texts.shape)
        embeddings = self._recall(list(places)) if is_frozen else self._encode(list(places))
        return Texts(embeddings.to(self.model.device), index.to(self.model.device))

    @torch.no_grad()
    def _recall(self, texts: list[str]) -> Tensor:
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

    def _encode(self, texts: list[str]) -> Tensor:
        if self.tokenizer is None:
            raise UsageError("This ranker has no tokenizer. Load it with Ranker.from_pretrained.")
        tokens = self.tokenizer(texts, truncation=True, max_length=self._max_length)["input_ids"]
        filler = self.tokenizer.pad_token_id or 0
        rows = [torch.tensor(ids or [filler]) for ids in tokens]  # some tokenizers give an empty text no token
        order = torch.tensor([len(row) for row in rows]).argsort(stable=True)  # like lengths need little padding
        chunks = [self._pool([rows[place] for place in chunk], filler) for chunk in order.split(_CHUNK)]
        return nn.functional.normalize(torch.cat(chunks), dim=-1)[order.argsort()]

    def _pool(self, rows: list[Tensor], filler: int) -> Tensor:
        device = self.model.device
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler).to(device)
        lengths = torch.tensor([len(row) for row in rows], device=device)
        mask = torch.arange(ids.shape[1], device=device) < lengths[:, None]
        hidden = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        if self._pooling == "mean":
            return hidden.masked_fill(~mask[..., None], 0.0).sum(1) / lengths[:, None]
        return hidden[:, 0] if self._pooling == "first" else hidden[torch.arange(len(rows)), lengths - 1]
