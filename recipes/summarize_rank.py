"""Train a ranking head to choose the best of a summarizer's own samples.

accelerate launch recipes/summarize_rank.py --train_file train.jsonl --output_dir runs/ranker
trl-ext predict --ranker runs/ranker --input_file new.csv
"""

from trl_ext.models.loading import load_tokenizer
from trl_ext.scripts.data_options import SummaryData
from trl_ext.scripts.model_options import ExaminerOptions, RewardOptions
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.rerank_run import SamplingModel, train_and_compare
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, summary_template
from trl_ext.scripts.trained import of_its_run
from trl_ext.slateq import RerankConfig, RerankTrainer

OPTIONS = (SummaryData, SamplingModel, RewardOptions, ExaminerOptions, RerankConfig)
DEFAULTS = {
    **{name: RUN_DEFAULTS[name] for name in ("model_name_or_path", "eval_strategy", "eval_steps", "report_to")},
    **SUMMARY_DEFAULTS,
    "max_completion_length": None,  # from the references
    "logging_steps": 0.05,
    "save_strategy": "no",  # the time goes into sampling, and the head trains in seconds
}


def adapt_defaults(options: Options) -> Options:
    return summary_template(options) | of_its_run(options)


def main() -> None:
    data, model, rewards, metrics, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="summarize-rank",
        adapt_defaults=adapt_defaults,
    )
    tokenizer = load_tokenizer(model.model_name_or_path, revision=model.model_revision)
    if model.model_revision:
        args.model_init_kwargs = {"revision": model.model_revision} | (args.model_init_kwargs or {})
    splits = data.load(has_chat_template=bool(tokenizer.chat_template))
    trainer = RerankTrainer(
        model=model.model_name_or_path,
        reward_funcs=rewards.load(data.summary_column, args.trust_remote_code),
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        examiner=metrics.examiner(data.summary_column, args.trust_remote_code),
    )
    train_and_compare(trainer, splits.test, (data, model, rewards, metrics))


if __name__ == "__main__":
    run_script(main)
