"""Whether a drafter is worth serving, in one sentence. It claims only what lies outside the intervals."""

from typing import Any

FEW_PROMPTS = 5  # resampling fewer shows little of their spread


def verdict(report: dict[str, Any]) -> dict[str, str]:
    """`outcome` is `pays`, `no better than lookup`, `nothing`, `unclear`, or `untimed`."""
    where = f"in draft-distill's decoder ({report['precision']}) on {report['hardware']}"
    if not report.get("speedup_ci"):
        return {
            "outcome": "untimed",
            "text": f"Accepted length is {report['accepted_length']:.2f}; there are no timings to judge it by.",
        }
    if not report.get("cost"):
        return {"outcome": "nothing", "text": f"This is plain decoding {where}: there is no drafter."}
    (low, high), lookup, batches = report["speedup_ci"], report["ngram"], report["cost"]["batches"]
    is_lookup = report["drafter"] == "ngram"
    name = "n-gram lookup" if is_lookup else "this drafter"
    speed = f"{report['speedup']:.2f}x the speed of plain decoding at batch 1"
    gaining = [row["batch"] for row in batches if row["speedup_ci"][0] > 1]
    if high <= 1:
        outcome, text = "nothing", f"{name} buys nothing{' for one user' if gaining else ''}: it gives {speed}"
        text += f", and needs an accepted length of {report['break_even_accepted_length']:.2f} to break even"
    elif low <= 1:
        outcome, text = "unclear", f"{name} buys nothing that this measurement can tell from noise: it gives {speed}"
    elif not is_lookup and report["speedup_over_ngram_ci"][0] <= 1:
        outcome = "no better than lookup"
        gain = "nothing" if report["speedup"] <= lookup["speedup"] else "nothing certain"
        text = f"{name} buys {gain} over free n-gram lookup: it gives {speed}, and lookup {lookup['speedup']:.2f}x"
    else:
        outcome, text = "pays", f"{name} gives {speed}"
        text += "" if is_lookup else f" (free n-gram lookup: {lookup['speedup']:.2f}x)"
        if first := next((row["batch"] for row in batches if row["batch"] not in gaining), None):
            text += f", and no clear gain at batch {first}"
        elif len(batches) > 1:
            text += f", and still {batches[-1]['speedup']:.2f}x at batch {batches[-1]['batch']}"
    tuned = report.get("tuned", {})
    if outcome != "pays" and tuned.get("speedup_ci", [0])[0] > max(1, lookup["speedup"], report["speedup"]):
        text += f"; but {tuned['shape']} gives {tuned['speedup']:.2f}x"
    text += " (from too few prompts to rely on)" * (report["prompts"] < FEW_PROMPTS)
    return {"outcome": outcome, "text": f"I{where[1:]}, {text}."}
