"""Writes the prompts of the headline figures: the first turns of Spec-Bench's MT-Bench and maths questions.

    python eval/spec_bench.py question.jsonl > mt-maths.jsonl

Spec-Bench is by Xia et al. (github.com/hemingkx/Spec-Bench, Apache-2.0). It is for evaluation only.
"""

import json
import sys
from pathlib import Path

OTHER_TASKS = {"translation", "summarization", "qa", "rag"}

for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
    question = json.loads(line)
    if question["category"] not in OTHER_TASKS:
        category = "GSM8K" if question["category"] == "math_reasoning" else "MT-Bench"
        print(json.dumps({"prompt": question["turns"][0], "category": category}))
