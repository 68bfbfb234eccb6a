"""The dialogue recipe up to PPO: checking the run, and making the policy that PPO starts from."""

import logging
from dataclasses import dataclass
from pathlib import Path

from accelerate import PartialState
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, set_seed

from trl_ext.dialogue.imitation import ImitationOptions, encode, examples, forget_record, imitate, read_record
from trl_ext.dialogue.model import mark, own_domains, reply_length, small_model, small_tokenizer
from trl_ext.dialogue.ontology import Domain
from trl_ext.dialogue.words import vocabulary_of
from trl_ext.errors import UsageError
from trl_ext.generation.inputs import load_model_and_tokenizer
from trl_ext.models.loading import Policy, load_config, load_tokenizer
from trl_ext.options.rules import not_supported, refuse_idle, unsupported_options
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.inputs import check_arguments
from trl_ext.runs import checkpoints
from trl_ext.runs.output_folder import OutputFolder, clear_run, refuse_deleting_inputs
from trl_ext.scripts.dialogue_options import DialogueData, DialogueModel, DialogueTask

logger = logging.getLogger(__name__)

IMITATION_FOLDER = "imitation"


@dataclass(frozen=True)
class Start:
    model: str | Policy
    tokenizer: PreTrainedTokenizerBase
    peft_config: PeftConfig | None = None


def trained_domains(model: DialogueModel, args: PPOConfig) -> dict[str, Domain] | None:
    """The own domains of the policy that the run goes on from, if any: it has no words for others."""
    tokenizer = _resumed_tokenizer(args)
    if tokenizer is None and model.model_name_or_path is not None:
        tokenizer = model.tokenizer(args.trust_remote_code)
    return None if tokenizer is None else own_domains(tokenizer)


def _resumed_tokenizer(args: PPOConfig) -> PreTrainedTokenizerBase | None:
    checkpoint = checkpoints.resolve_resume(args.resume_from_checkpoint, Path(args.output_dir))
    imitation = Path(args.output_dir, IMITATION_FOLDER)
    folder = checkpoint or (imitation if _goes_on(args) and read_record(imitation) else None)
    return folder and load_tokenizer(str(folder), trust_remote_code=args.trust_remote_code)


def _goes_on(args: PPOConfig) -> bool:
    return str(args.resume_from_checkpoint).lower() not in ("none", "false")


def starting_policy(task: DialogueTask, model: DialogueModel, imitation: ImitationOptions, args: PPOConfig) -> Start:
    """Run imitation, if it is due. Gives the `.model`, `.tokenizer` and `.peft_config` that PPO starts from."""
    for name, reason in unsupported_options(DialogueData).items():
        if getattr(args, name):
            raise not_supported(name, reason)
    refuse_idle(model, imitation)
    check_arguments(args, None, has_episodes=True, has_tools=False)  # PPOTrainer would do so only after imitation
    start = _before_imitation(task, model, args)
    mark(start.tokenizer, args.max_completion_length, task.database.ontology.own)
    output_dir = Path(args.output_dir)
    folder = output_dir / IMITATION_FOLDER
    checkpoint = checkpoints.resolve_resume(args.resume_from_checkpoint, output_dir)
    if not checkpoint:
        _claim(model, args, keep_imitation=not model.imitates or (_goes_on(args) and read_record(folder) is not None))
    if not model.imitates:
        return start
    if checkpoint:
        folder = checkpoint.parent / IMITATION_FOLDER
        if read_record(folder) is None:
            raise UsageError(
                f"{folder} holds no imitation policy to go on from. If that run had --skip_imitation, pass it again."
            )
    elif read_record(folder) is None:
        train, held_out = (
            encode(list(examples(dialogues, task.manager)), start.tokenizer)
            for dialogues in (task.train, task.held_out)
        )
        policy, _ = load_model_and_tokenizer(start.model, start.tokenizer, None, args)
        imitate(policy, start.tokenizer, train, held_out, folder, imitation, args, start.peft_config)
    if not start.peft_config and args.model_init_kwargs:
        args.model_init_kwargs.pop("revision", None)  # it was the Hub model's
    return Start(str(folder), start.tokenizer)


def _before_imitation(task: DialogueTask, model: DialogueModel, args: PPOConfig) -> Start:
    if (name := model.model_name_or_path) is None:
        set_seed(args.seed)
        tokenizer = _resumed_tokenizer(args) or small_tokenizer(vocabulary_of(task.database.ontology))
        return Start(small_model(tokenizer, model.hidden_size, model.num_layers), tokenizer)
    tokenizer = model.tokenizer(args.trust_remote_code)
    if load_config(name, revision=model.model_revision, trust_remote_code=args.trust_remote_code).is_encoder_decoder:
        raise UsageError(
            f"{name} is an encoder-decoder model, which TRL's SFTTrainer cannot train. Pass a causal one.",
            option="model_name_or_path",
        )
    if tokenizer.eos_token_id is None:
        raise UsageError(
            f"The tokenizer of {name} has no EOS token to end a turn with. Pass another model.",
            option="model_name_or_path",
        )
    if reply_length(tokenizer) is None and not model.imitates:
        logger.warning("%s has not learned the act words, so expect it to fail every dialogue at first.", name)
    model.apply_to(args)
    return Start(name, tokenizer, model.peft_config(args.trust_remote_code))


def _claim(model: DialogueModel, args: PPOConfig, keep_imitation: bool) -> None:
    """Refuse or clear a used folder now. `PPOTrainer` would do so only after imitation has written into it."""
    output_dir = Path(args.output_dir)
    imitation = output_dir / IMITATION_FOLDER
    if not keep_imitation:
        refuse_deleting_inputs(imitation, [model.model_name_or_path])
    folder = OutputFolder(args)
    folder.check(None, [model.model_name_or_path])
    if not args.overwrite_output_dir and not keep_imitation and read_record(imitation):
        raise UsageError(
            f"{imitation} already holds a policy. Pass another --output_dir, --resume_from_checkpoint to go on "
            "with it, or --overwrite_output_dir to delete it."
        )
    PartialState().wait_for_everyone()  # every rank has looked before one writes
    folder.claim(None)  # by this a resume knows the folder, should the run stop during imitation
    if args.should_save and not keep_imitation:
        clear_run(imitation)
        forget_record(imitation)
    PartialState().wait_for_everyone()
