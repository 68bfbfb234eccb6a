"""How long a batch of judge calls takes, against a server on 127.0.0.1 that needs a second for each.

python -m benchmarks.remote_judge
"""

import argparse
import time

from tests.rewards.judge_server import serving
from trl_ext.rewards import RemoteJudgeInstructor


def slow_answer(material: object) -> str:
    time.sleep(1)
    return '{"score": 5}'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=64)
    calls = parser.parse_args().calls
    with serving(slow_answer) as server:
        judge = RemoteJudgeInstructor("any", "Is it clear?", base_url=server.url)
        start = time.perf_counter()
        scores = judge(["Count."] * calls, [f"This is number {number}." for number in range(calls)])
        seconds = time.perf_counter() - start
    print(f"{scores.count(0.5)} of {calls} calls scored in {seconds:.2f} s, at most {server.most_at_once} at once")
    print(f"{calls / seconds:.0f} times as fast as the server's second for each, one by one")


if __name__ == "__main__":
    main()
