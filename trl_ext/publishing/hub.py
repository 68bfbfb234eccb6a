"""Pushing to the Hub. Trainer would upload all of `output_dir`; we upload a cleaned copy of the files listed here."""

import logging
import shlex
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import transformers.trainer
import wandb
from huggingface_hub import CommitInfo
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.integration_utils import WandbCallback, WandbLogModel
from transformers.trainer_utils import HubStrategy
from transformers.utils.hub import PushInProgress

from trl_ext.errors import UsageError
from trl_ext.evaluation.report import REPORT_FILE, read_report, store_report
from trl_ext.models.critic import CRITIC_FILE
from trl_ext.options.fields import overridden
from trl_ext.options.run import CONFIG_FILE, check_hub_options
from trl_ext.publishing.cleaning import clean_settings, hub_id, public_report
from trl_ext.publishing.model_card import model_card

logger = logging.getLogger(__name__)

_OF_AN_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_OF_A_MODEL = (
    *("config.json", "generation_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
)
_OF_A_RANKER = ("vocabularies.json", "baselines.json", "modeling_slateq.py")
_UPLOADS = ThreadPoolExecutor(max_workers=1)  # one worker, so that the newest model arrives last


@contextmanager
def creating_repository(trainer: Trainer) -> Iterator[None]:
    """Around `Trainer.init_hf_repo`."""
    check_hub_options(trainer.args)  # again, since `set_push_to_hub` changes a config that was checked
    try:
        yield
    except Exception as error:  # the Hub's client, its transport and its storage have no common base
        raise UsageError(
            f"push_to_hub cannot open its repository: {str(error).strip()}\nCheck hub_model_id, and log in with "
            "`hf auth login` or set HF_TOKEN to a token that may write."
        ) from error
    if isinstance(trainer.model, PeftModel) and not hub_id(trainer.model.active_peft_config.base_model_name_or_path):
        logger.warning(
            "The adapter's base model is not from the Hub, so the upload will not name it. For a model that loads by "
            "itself, upload the folder that `trl-ext export` writes."
        )


def push_checkpoint(trainer: Trainer, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Upload a model while training goes on, as `hub_strategy` and `hub_always_push` say."""
    args = trainer.args
    if not trainer.is_world_process_zero() or args.hub_strategy == HubStrategy.END:
        return
    if args.hub_always_push or trainer.push_in_progress is None or trainer.push_in_progress.is_done():
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        message = f"Training in progress, step {trainer.state.global_step}"
        _start_upload(trainer, _public_copy(trainer, tokenizer, folder), message, is_final=False)


def save_and_push(
    trainer: Trainer,
    tokenizer: PreTrainedTokenizerBase | None,
    commit_message: str | None = "End of training",
    blocking: bool = True,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    **of_the_card: Any,
) -> CommitInfo | Future[CommitInfo | None] | None:
    """What `Trainer.push_to_hub` promises. Call it on every rank."""
    trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
    trainer.save_without_push()
    if trainer.hub_model_id is None:
        trainer.init_hf_repo(token, private)
    if not trainer.is_world_process_zero():
        return None
    copy = _public_copy(trainer, tokenizer, Path(trainer.args.output_dir), **of_the_card)
    job = _start_upload(trainer, copy, commit_message, is_final=True, token=token, revision=revision)
    return job.result() if blocking else job


def _artifact_logger(trainer: Trainer) -> WandbCallback | None:
    """W&B's callback, if WANDB_LOG_MODEL asks it for the model."""
    callbacks = (each for each in trainer.callback_handler.callbacks if isinstance(each, WandbCallback))
    return next((each for each in callbacks if each._log_model.is_enabled), None)


def without_final_artifact(trainer: Trainer) -> AbstractContextManager[None]:
    """transformers' would hold a pickle, and have the last step's scores beside whichever model was kept."""
    callback = _artifact_logger(trainer)
    return overridden(callback, _log_model=WandbLogModel.FALSE) if callback else nullcontext()


def log_artifact(trainer: Trainer, tokenizer: PreTrainedTokenizerBase | None, saved: Callable[[], Path | None]) -> None:
    """Give W&B what a push would upload. Call it on every rank."""
    if _artifact_logger(trainer) and (folder := saved()) and trainer.is_world_process_zero() and wandb.run:
        with TemporaryDirectory(prefix=".upload-", dir=trainer.args.output_dir) as copy:
            _gather(trainer, tokenizer, folder, Path(copy), {})
            artifact = wandb.Artifact(f"model-{wandb.run.id}", "model", metadata={"step": trainer.weights_step})
            artifact.add_dir(copy)
            wandb.run.log_artifact(artifact, aliases=["final_model"])


def _public_copy(trainer: Trainer, tokenizer: PreTrainedTokenizerBase | None, folder: Path, **of_the_card: Any) -> Path:
    """Of the model that is saved in `folder`, which may change or go as soon as this returns."""
    copy = Path(mkdtemp(prefix=".upload-", dir=trainer.args.output_dir))  # the temporary folder may be too small
    try:
        _gather(trainer, tokenizer, folder, copy, of_the_card)
    except BaseException:
        shutil.rmtree(copy)
        raise
    return copy


def _gather(
    trainer: Trainer, tokenizer: PreTrainedTokenizerBase | None, folder: Path, copy: Path, of_the_card: dict[str, Any]
) -> None:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    patterns = [CRITIC_FILE, CONFIG_FILE, *_OF_A_RANKER]
    if isinstance(model, PeftModel):  # PEFT gives each adapter but the default one a folder
        patterns += [*_OF_AN_ADAPTER, *(f"{name}/{file}" for name in model.active_adapters for file in _OF_AN_ADAPTER)]
    else:
        patterns += _OF_A_MODEL
        for part in (model, model.config):
            if part.is_remote_code():
                custom_object_save(part, copy)
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        target = copy / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    if tokenizer is not None:
        tokenizer.save_pretrained(copy)  # only it knows the names of its files
    clean_settings(copy)

    private = read_report(folder / REPORT_FILE) if (folder / REPORT_FILE).exists() else {}
    report = public_report(private)
    if report:
        store_report(copy, report)
    options = trainer.args.stored_options()
    report = {"config": public_report({"config": options})["config"]} | report
    usage = trainer.args.of_the_recipe | options | trainer.args.of_the_data
    card = model_card(trainer.hub_model_id or "model", model, tokenizer, usage, report, **of_the_card)
    (copy / "README.md").write_text(card, encoding="utf-8")


def _start_upload(
    trainer: Trainer,
    copy: Path,
    message: str | None,
    is_final: bool,
    token: str | None = None,
    revision: str | None = None,
) -> Future[CommitInfo | None]:
    """The final model's copy outlives a failure, or the user would upload the run's folder, data and all."""
    repo_id, revision = trainer.hub_model_id, revision or trainer.args.hub_revision
    destination = {"repo_id": repo_id, "revision": revision, "token": token or trainer.args.hub_token}

    def upload() -> CommitInfo | None:
        try:
            # Trainer's own client. The repository's earlier report must not outlast the weights that it scored.
            commit = transformers.trainer.hf_api().upload_folder(
                folder_path=copy, commit_message=message, delete_patterns=[REPORT_FILE], **destination
            )
        except Exception as error:
            if is_final:
                raise _push_failure(error, copy, repo_id, revision) from error
            logger.warning("A checkpoint's model was not uploaded, and training goes on: %s", error)
            commit = None
        shutil.rmtree(copy)
        return commit

    job = _UPLOADS.submit(upload)
    trainer.push_in_progress = PushInProgress([job])  # Trainer waits for it when training ends
    return job


def _push_failure(error: Exception, copy: Path, repo_id: str, revision: str | None) -> UsageError:
    command = shlex.join(["hf", "upload", repo_id, str(copy), ".", *(["--revision", revision] if revision else [])])
    return UsageError(
        f"The push to {repo_id} failed: {str(error).strip()}\nThe model is saved in {copy.parent}. "
        f"Check the connection and that your token may write; then run `{command}`, and delete that copy."
    )
