"""The critic's own learning rate."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trl_ext.errors import UsageError
from trl_ext.models.critic import Critic
from trl_ext.ppo.config import PPOConfig

_LEAST_CRITIC_RATE = {"value_head": 1e-4, "model": 1e-5, "reward_model": 1e-5}


def check_optimizer(critic: Critic | None, given_scheduler: LRScheduler | None, args: PPOConfig) -> None:
    plugin = args.deepspeed_plugin
    if critic and plugin and {"optimizer", "scheduler"} & plugin.deepspeed_config.keys():
        raise UsageError(
            'The "optimizer" and "scheduler" of a DeepSpeed config cannot give the critic its own learning rate. '
            "Remove them, and use the options optim and lr_scheduler_type."
        )
    if critic and given_scheduler is not None:
        raise UsageError(
            "A scheduler passed in `optimizers` was built before the critic, and cannot set its learning rate. "
            "Pass (optimizer, None), and set lr_scheduler_type."
        )


def give_critic_its_group(optimizer: Optimizer, critic: Critic | None, args: PPOConfig) -> Optimizer:
    if critic is None or any(group.get("is_critic") for group in optimizer.param_groups):
        return optimizer
    own = [parameter for parameter in critic.parameters() if parameter.requires_grad]
    own_ids = set(map(id, own))
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in own_ids]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    rate = args.critic_learning_rate
    if rate is None:
        rate = max(args.learning_rate, _LEAST_CRITIC_RATE[critic.kind])
    optimizer.add_param_group({"params": own, "lr": rate, "weight_decay": 0.0, "is_critic": True})
    return optimizer
