"""Stand-ins for chat models: bytes and control tokens under a template of TRL's, and turns from a script."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import transformers as hf
import trl
from accelerate import Accelerator
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trl_ext.data.prompts import PromptEncoder
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.generator import Generator
from trl_ext.generation.pool import Environments
from trl_ext.generation.sampling import Samples

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
QUESTION = [{"role": "user", "content": "What is 20 plus 22?"}]
# What these models' generation configs stop at.
STOPS = (
    *("<eos>", "<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<end_of_turn>"),
    *("<|observation|>", "</assistant>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "<|eot|>"),
    *("<|content_model_end_sampling|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_SPECIAL = r'<[|\uff5c][\w"\u2581]+[|\uff5c]?>|<\w+\|>'
_ADDED = r"</?(?:think|tool_call|tool_response|assistant)>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|TOOL_\w+)\]"


def tokenizer_of(name):
    source = TEMPLATES[name].read_text(encoding="utf-8")
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    named = {"eos_token": "<eos>", "bos_token": "<bos>", "pad_token": "<pad>"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **named)
    special = {*re.findall(_SPECIAL, source), *(each for each in STOPS if each in source)}
    tokenizer.add_tokens(sorted(special), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_ADDED, source)) - special))
    return tokenizer


def stop_ids(tokenizer):
    stops = STOPS if "<|channel|>" in tokenizer.chat_template else (*STOPS, "<|end|>")  # in gpt-oss it ends a channel
    return [token for token, added in tokenizer.added_tokens_decoder.items() if added.content in stops]


def call(arguments, name="add"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted(Collector):
    """The real collector, around a policy that writes what it is told to."""

    def __init__(self, tokenizer, tools=(), factory=None, limits=None, max_length=None, **template_options):
        environments = Environments(factory, tools, limits)
        encoder = PromptEncoder(
            tokenizer, max_length, chat_template_kwargs=template_options, tools_for=environments.tools_for
        )
        config = hf.GPT2Config(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None)
        policy = SimpleNamespace(config=config, generation_config=SimpleNamespace(eos_token_id=stop_ids(tokenizer)))
        super().__init__(Generator(policy, encoder, None, Accelerator(cpu=True)), environments)

    def play(self, *turns, **row):
        """Each turn is text or token ids."""
        encode = self.generator.tokenizer.encode
        self.turns = [encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn for turn in turns]
        self._max_turns = len(turns)
        return self.collect([{"prompt": QUESTION} | row], Decoding(max_new_tokens=1), Stream(0, [0], [0])).episodes[0]

    def _ready(self):
        return nullcontext()

    def _complete(self, contexts, decoding, streams, **_):
        return Samples([self.turns[turn] for _, _, turn in streams])
