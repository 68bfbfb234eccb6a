"""What plain transformers gives for one row: no padding, no cache, and none of our code."""

import torch


def without_positions(model, args, kwargs):
    return args, {name: value for name, value in kwargs.items() if name != "position_ids"}


def start_of(model, prompt):
    """What `generate` puts before the first token that a decoder chooses."""
    forced = model.generation_config.forced_bos_token_id is not None
    written = model.generate(torch.tensor([prompt]), max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1)
    return written[0, : 1 + forced].tolist()


def logits(model, prompt, completion, start=None):
    if model.config.is_encoder_decoder:
        read = (start or start_of(model, prompt)) + completion[:-1]
        inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([read])}
        inputs["decoder_attention_mask"] = torch.ones(1, len(read), dtype=torch.long)  # a pad that it wrote is read
    else:
        inputs = {"input_ids": torch.tensor([prompt + completion[:-1]])}
    return model(**inputs, use_cache=False).logits[0, -len(completion) :]


def logps(model, prompt, completion, temperature=1.0, start=None):
    by_token = (logits(model, prompt, completion, start) / temperature).log_softmax(1)
    return by_token[range(len(completion)), completion]


def rows_of(batch):
    """The unpadded prompt and completion of each row."""
    for row in range(len(batch["prompt_ids"])):
        yield [
            batch[f"{part}_ids"][row][batch[f"{part}_mask"][row].bool()].tolist() for part in ("prompt", "completion")
        ]


def batch_logps(model, batch, temperature=1.0):
    """Those of all completion tokens, in row order."""
    rows = list(rows_of(batch))
    start = start_of(model, rows[0][0]) if model.config.is_encoder_decoder else None
    return torch.cat([logps(model, *row, temperature, start) for row in rows])
