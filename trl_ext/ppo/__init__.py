"""PPO and its critic-free relatives."""

from trl_ext.generation.environment import Environment, Step
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.trainer import PPOTrainer

__all__ = ["Environment", "PPOConfig", "PPOTrainer", "Step"]
