"""Compare the short and the chat prompt on two built-in sets, for docs/results.md.

    python scripts/prompts.py

Finished runs are kept in runs/prompts, so the command can be stopped and started again.
"""

from pathlib import Path

import anchorlens as al

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETS = ["Countries", "Places"]
COLUMNS = ["dataset", "used", "accuracy", "probe_auc", "flip_rate", "random_flip_rate", "restated_flip_rate"]


def show(title: str, study: al.Study) -> None:
    print(f"\n{title}\n{study.overview[COLUMNS].round(3).to_string(index=False)}")


def main() -> None:
    folder = Path("runs/prompts")
    show("Short prompt", al.run(MODEL, SETS, out=folder / "short"))
    chat = al.run(MODEL, SETS, prompt="chat", out=folder / "chat")
    show("Chat prompt", chat)
    print(chat.summary(), chat.tables["source_means"].round(2).to_string(index=False), sep="\n")
    restates = chat.examples.query("skipped.isna()")["restated_positions"].map(bool)
    print(f"{restates.mean():.1%} of the responses restate the subject.")


if __name__ == "__main__":
    main()
