"""What `trl-ext predict` does with t5-small, in plain transformers: greedy, in float32, in batches of 32."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

if __name__ == "__main__":
    name = "google-t5/t5-small"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    prompts = ["summarize: " + json.loads(line)["document"] for line in Path(sys.argv[1]).read_text().splitlines()]
    for start in range(0, len(prompts), 32):
        inputs = tokenizer(prompts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        print(*tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=64), skip_special_tokens=True), sep="\n")
