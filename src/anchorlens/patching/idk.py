"""The knowledge boundary: ask each question again with a prompt that allows "I don't know"."""

import pandas as pd

from anchorlens.data.question import Question
from anchorlens.pipeline.activations import split_into_shards
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.workspace import Workspace
from anchorlens.text.answers import is_refusal


def idk(workspace: Workspace, dataset: str, limit: int | None) -> pd.DataFrame:
    rows, engine = workspace.examples(dataset, limit), workspace.engine()
    responder = Responder(engine, workspace.settings, workspace.cache, allow_idk=True)
    questions = [
        Question(id=row.id, question=row.question, context=None if pd.isna(row.context) else row.context)
        for row in rows.itertuples()
    ]
    responses: dict[str, str] = {}
    with workspace.progress.bar(f'{dataset}: "I don\'t know"', len(rows)) as bar:
        for shard in split_into_shards(rows["question"].tolist(), rows["id"].tolist()):
            engine.reset()
            answered = responder.respond([questions[index] for index in shard])
            responses |= {row.question.id: row.tokens.text for row in answered if row.tokens}
            bar.update(len(shard))
    if len(responses) < len(rows):
        workspace.progress.say(
            f"{dataset}: skipped {len(rows) - len(responses)} prompts longer than the model's context."
        )
    found = [
        (dataset, row.id, responses[row.id], is_refusal(responses[row.id], question=row.question))
        for row in questions
        if row.id in responses
    ]
    return pd.DataFrame(found, columns=["dataset", "id", "response", "refused"])
