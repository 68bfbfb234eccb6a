"""Where `PPOTrainer` meets TRL. Every private name of `GRPOTrainer` that we use stands in this file."""

from collections.abc import Iterator
from typing import Any

from accelerate.utils import set_seed
from datasets import Dataset
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader
from trl import GRPOTrainer
from trl.trainer.utils import RepeatSampler

from trl_ext.errors import UsageError, as_usage_error
from trl_ext.generation.episodes import Row
from trl_ext.models.adapters import adapted_ties
from trl_ext.models.scoring import Batch, Scores, without_adapter_wrapper
from trl_ext.options.fields import overridden
from trl_ext.ppo.models import without_critic
from trl_ext.training.text_trainer import TextTrainer


class _EpochSampler(RepeatSampler):
    """TRL's sampler, with an order that depends on the epoch alone, so that a resumed run draws the same prompts."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + self.epoch)
        yield from super().__iter__()


def _refuse_adapted_ties(model: nn.Module) -> None:
    """vLLM gets one matrix for both ends of a tie, so it would sample from another policy."""
    is_adapted = isinstance(model, PeftModel) and adapted_ties(model)
    if is_adapted and not getattr(model.active_peft_config, "ensure_weight_tying", False):
        raise UsageError(
            "The adapter changes the embeddings or the output head apart from the other, and vLLM keeps them tied. "
            "Adapt neither, set the adapter's ensure_weight_tying, or turn use_vllm off.",
            option="use_vllm",
        )


class GRPOBridge(TextTrainer, GRPOTrainer):
    """TRL keeps the set-up, the loader, the policy losses, vLLM and the trackers. A subclass gives `next_batch`."""

    def __init__(self, model: nn.Module, args: Any, engines_length: int | None, **arguments: Any) -> None:
        base = without_adapter_wrapper(model)
        own_forward = {"forward": vars(base)["forward"]} if "forward" in vars(base) else {}
        arguments["reward_funcs"] = arguments["reward_funcs"] or [self.next_batch]  # TRL asks for one, and calls none
        # We have applied these, or will: TRL would warn of the first, and refuse the others.
        applied = overridden(args, model_init_kwargs=None, reward_weights=None, sync_ref_model=False)
        with applied, overridden(args, vllm_max_model_length=engines_length), as_usage_error():
            super().__init__(model=model, args=args, **arguments)
        del base.forward  # TRL's fused head, which serves causal models alone
        vars(base).update(own_forward)
        self._entropy_bonus_enabled = False  # TRL's is a mean of means
        self._sampler: _EpochSampler | None = None
        if args.use_vllm:
            _refuse_adapted_ties(self.model)
            set_seed(args.seed, device_specific=True)  # a colocated vLLM has put its own seed everywhere
            all_weights = self.vllm_generation._iter_named_params
            self.vllm_generation._iter_named_params = lambda: without_critic(all_weights())

    def next_batch(self, rows: list[Row]) -> dict[str, Tensor]:
        raise NotImplementedError

    def _prepare_inputs(self, generation_batch: list[Row]) -> dict[str, Tensor]:
        return self.next_batch(generation_batch)

    # The order of the rows

    @property
    def _data_seed(self) -> int:
        return int(self.args.seed if self.args.data_seed is None else self.args.data_seed)

    def get_train_dataloader(self) -> DataLoader[list[Row]]:
        with overridden(self.args, seed=self._data_seed):  # TRL shuffles by `seed` alone
            return super().get_train_dataloader()

    def _get_train_sampler(self, dataset: Dataset | None = None) -> _EpochSampler:
        trl = super()._get_train_sampler(dataset)
        sizes = (trl.mini_repeat_count, trl.batch_size, trl.repeat_count)
        self._sampler = _EpochSampler(trl.data_source, *sizes, trl.shuffle, trl.seed)
        return self._sampler

    def _run_epoch(self, model: nn.Module, epoch: int, **kwargs: Any) -> None:
        if self._sampler is not None:  # Trainer's own call does not reach it in a resumed epoch on several ranks
            self._sampler.set_epoch(epoch)
        super()._run_epoch(model=model, epoch=epoch, **kwargs)

    # The policy loss

    def _policy_loss(self, scores: Scores, batch: Batch) -> Tensor:
        """TRL's, under any `loss_type`. It hands its `model` to the method below alone, so the scores stand in."""
        return self._compute_loss(scores, batch)

    def _get_per_token_logps_and_entropies(self, model: Scores, *_: Any, **__: Any) -> tuple[Tensor | None, ...]:
        return model.logps, model.entropies, model.aux_loss

    # vLLM

    def send_weights_to_vllm(self) -> None:
        """Every rank calls it. It wakes the weights of a sleeping engine, and empties the prefix cache."""
        self._placed_model()
        sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        for module in sharded:  # TRL expects shards, and a pass without gradients leaves the outermost weights whole
            module.reshard()
        with overridden(self.vllm_generation._dist, **({} if sharded else {"fsdp_version": None})):
            self.vllm_generation.sync_weights()

    def wake_vllms_cache(self) -> None:
        self.vllm_generation.llm.wake_up(tags=["kv_cache"])
        self.vllm_generation._llm_kv_cache_sleeping = False

    def put_vllm_to_sleep(self) -> None:
        """It gives up its weights and its cache."""
        self.vllm_generation.llm.sleep(level=2)
        self.vllm_generation._llm_weights_sleeping = self.vllm_generation._llm_kv_cache_sleeping = True

    # Logs

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        for name, values in self._metrics["train"].items():
            for value in values:
                self._means.add_unless_nan(name, value)
        self._metrics["train"].clear()
        return loss

    def _show_completions(self, table: dict[str, Any]) -> None:
        """What `log_completions` shows at the next log."""
        self._logs.update(table)
