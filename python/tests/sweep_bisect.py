"""`bisect` on repositories of 30 commits, which change the rounding and of which one crashes, and on a slowdown.

sweep_bisect.py [REPOSITORIES]
"""

import random
import sys
import tempfile
from pathlib import Path

from repositories import TRAINING, bisect, commit_all, script
from support import todays


def finds(planted, texts, *flags):
    with tempfile.TemporaryDirectory() as folder:
        commits = commit_all(Path(folder), texts)
        status, result = bisect(folder, "--good", commits[0], *flags, TRAINING)
    found = status == 1 and result["commit"] == commits[planted]
    print(f"commit {planted}", *flags, f"found in {len(result['cases'])} tries" if found else result, flush=True)
    return found


def finds_a_bug(seed):
    generator = random.Random(seed)
    planted, crashes = generator.sample(range(1, 30), 2)
    texts = [script(generator.uniform(1, 9), bug=number >= planted) for number in range(30)]
    texts[crashes] += "syntax error\n"
    return finds(planted, texts)


found = [finds_a_bug(seed) for seed in todays(range(int(sys.argv[1]) if len(sys.argv) > 1 else 10))]
found.append(finds(5, [script(number + 1, seconds=0.025 if number >= 5 else 0.02) for number in range(8)], "--speed"))
sys.exit(not all(found))
