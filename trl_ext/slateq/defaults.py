"""What SlateQ chooses for the options that are not set."""

from trl_ext.options.defaults import Options

_SLATES_TO_DRAW, _MANY_SLATES, _LONG_SESSION = 2_000_000, 250_000, 30
_ON_LOGS: Options = {
    "num_train_epochs": 10,
    "per_device_train_batch_size": 256,
    "q_weight_decay": 10.0,
    "logging_steps": 0.02,
}
# An item's worth shows only in when sessions end, once in about a hundred slates: it takes many users to see it.
_IN_THE_SIMULATOR: Options = {
    "max_steps": 4000,
    "per_device_train_batch_size": 1024,
    "hidden_size": 32,
    "weight_decay": 0.0,
    "q_weight_decay": 10.0,
    "logging_steps": 0.02,
}


def log_defaults(given: Options, evaluates: bool = True) -> Options:
    """For learning from logs.

    Args:
        given: The options that are set.
        evaluates: Whether there are held-out logs to evaluate on.

    Returns:
        Values by option name.
    """
    evaluates = evaluates and given.get("eval_strategy", "steps") == "steps"
    return _ON_LOGS | ({"eval_strategy": "steps", "eval_steps": 0.1} if evaluates else {})


def defaults_of_the_logs(slates: int, sessions: int) -> Options:
    """Those of `log_defaults` that only the logs can tell."""
    return {
        "num_train_epochs": min(max(_SLATES_TO_DRAW // slates, 1), _ON_LOGS["num_train_epochs"]),
        "per_device_train_batch_size": _ON_LOGS["per_device_train_batch_size"] * (4 if slates > _MANY_SLATES else 1),
        # The noise of a target grows with the session, and an item's part in it does not. Short ones need no decay.
        "q_weight_decay": round(_ON_LOGS["q_weight_decay"] * min(slates / sessions / _LONG_SESSION, 1) ** 2, 3),
    }


def simulator_defaults(given: Options, has_time_limit: bool) -> Options:
    """For learning in `InterestEvolution`.

    Args:
        given: The options that are set.
        has_time_limit: Whether its sessions are cut.

    Returns:
        Values by option name.
    """
    # Without a time limit its sessions end, and need no discount. One step shows too little of their hidden budgets.
    future = {} if given.get("target") == "myopic" or has_time_limit else {"gamma": 1.0, "n_step": 3}
    exploration = {} if given.get("exploration") == "softmax" else {"exploration_fraction": 0.15}
    return _IN_THE_SIMULATOR | future | exploration
