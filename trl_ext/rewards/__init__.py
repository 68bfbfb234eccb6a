"""Instructors, which score each sentence, and rewards for whole texts."""

from trl_ext.rewards.answers import final_answer
from trl_ext.rewards.instructor import Instructor, PrefixInstructor
from trl_ext.rewards.process import ProcessRewardInstructor
from trl_ext.rewards.reference_free import ClassifierInstructor, EntailmentInstructor, JudgeInstructor
from trl_ext.rewards.remote_judge import RemoteJudgeInstructor
from trl_ext.rewards.reward_model import RewardModel
from trl_ext.rewards.rouge import RougeInstructor
from trl_ext.rewards.sentences import split_sentences
from trl_ext.rewards.summaries import CoverageInstructor, SupportInstructor

__all__ = [
    "ClassifierInstructor",
    "CoverageInstructor",
    "EntailmentInstructor",
    "Instructor",
    "JudgeInstructor",
    "PrefixInstructor",
    "ProcessRewardInstructor",
    "RemoteJudgeInstructor",
    "RewardModel",
    "RougeInstructor",
    "SupportInstructor",
    "final_answer",
    "split_sentences",
]
