"""Task-oriented dialogue: the simulator, and serving a trained policy."""

from trl_ext.dialogue.policy import DialoguePolicy
from trl_ext.dialogue.tracker import RuleTracker, Tracker
from trl_ext.dialogue.user import AgendaUser, User, UserTurn

__all__ = ["AgendaUser", "DialoguePolicy", "RuleTracker", "Tracker", "User", "UserTurn"]
