"""Converting between a verl command and the options of `trl-ext ppo`. Nothing is executed, and no file is read."""

from trl_ext.verl.exporting import to_verl
from trl_ext.verl.importing import from_verl

__all__ = ["from_verl", "to_verl"]
