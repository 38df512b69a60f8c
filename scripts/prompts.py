"""Compare the short and the chat prompt on the built-in questions, and print the tables of docs/results.md.

    python scripts/prompts.py

Finished runs are kept in runs/prompts, so the command can be stopped and started again.
"""

from pathlib import Path

import pandas as pd

import anchorlens as al

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
COLUMNS = ["dataset", "used", "accuracy", "probe_auc", "flip_rate", "random_flip_rate", "restated_flip_rate"]


def later_flips(study: al.Study, condition: str) -> pd.Series:
    """Each example's share of flipped verdicts in the later half of the layers, in percent."""
    effects = study.effects
    middle_layer = (effects["layer"].max() + 1) // 2
    later = effects[(effects["condition"] == condition) & (effects["layer"] >= middle_layer)]
    flipped = (later["p_clean"] > 0.5) != (later["p_after"] > 0.5)
    return 100 * flipped.groupby(later["id"]).mean()


def show(title: str, study: al.Study) -> None:
    print(f"\n{title}\n{study.overview[COLUMNS].round(3).to_string(index=False)}")
    print(f"All sets: {later_flips(study, 'knockout').mean():.1f}% flips", flush=True)


def supplied(examples: pd.DataFrame, response: str) -> dict[str, pd.DataFrame]:
    """The chat run's rows, labels and spans, with one of its columns as the response."""
    rows = examples[["id", "question", "answers", "subject", "property", "correct"]]
    rows = rows.assign(response=examples[response], answer_span=examples["answer"])
    return dict(list(rows.groupby(examples["dataset"], sort=False)))


def compare(model: str) -> None:
    folder = Path("runs/prompts") / Path(model).name
    show(f"{model}, short prompt", al.run(model, out=folder / "short"))
    chat = al.run(model, prompt="chat", out=folder / "chat")
    show(f"{model}, chat prompt", chat)
    print(chat.summary(), chat.tables["source_means"].round(2).to_string(index=False), sep="\n")
    used = chat.examples.query("skipped.isna()").set_index("id", drop=False)
    restates = used["restated_positions"].map(bool).rename("restates")
    flips = pd.DataFrame({name: later_flips(chat, name) for name in ("knockout", "knockout_with_restated")})
    print(f"\nFlips, by whether the response restates the subject ({restates.mean():.1%} do)")
    print(flips.groupby(restates).mean().round(1), flips.mean().round(1), sep="\n")
    for prompt, response in (("chat", "answer"), ("short", "response")):
        rows = supplied(used.reset_index(drop=True), response)
        study = al.run(model, rows, prompt=prompt, sources=False, out=folder / f"{prompt}-{response}")
        show(f"{model}, {prompt} prompt, with the chat run's {response}", study)


if __name__ == "__main__":
    for name in MODELS:
        compare(name)
