"""Run the study that `al.load_example` opens, pack it into the package, and draw its pictures for the docs."""

import json
import shutil
from dataclasses import replace
from tempfile import TemporaryDirectory

import pandas as pd

import anchorlens as al
from anchorlens.analysis.summary import summarise
from anchorlens.api.example import SETS, SHIPPED
from anchorlens.core.results import TOKENS, Results
from anchorlens.store import contents
from anchorlens.store.folder import RunFolder, checksum_of


def in_single_precision(table: pd.DataFrame) -> pd.DataFrame:
    """The model computed in float32, so further digits say nothing, and they would double the size."""
    columns = table.select_dtypes("float64")
    return table.assign(**columns.astype("float32").astype("float64"))


def rounded(results: Results) -> Results:
    """With summaries that follow from the rounded rows."""
    source_scores = in_single_precision(results.extras["source_scores"])
    results = replace(
        results,
        effects=in_single_precision(results.effects),
        scores=in_single_precision(results.scores),
        extras={TOKENS: results.extras[TOKENS], "source_scores": source_scores},
    )
    return summarise(results.without_summaries())


def packed(name: str, part: object) -> bytes:
    if not isinstance(part, pd.DataFrame):
        return contents.encode(name, part)
    floats = list(part.select_dtypes("float64"))
    return part.to_parquet(
        index=False,
        compression="zstd",
        compression_level=19,
        use_dictionary=[column for column in part if column not in floats],
        use_byte_stream_split=floats,
    )


def run_and_pack() -> None:
    with TemporaryDirectory() as scratch:
        al.run(data=list(SETS), device="cpu", out=scratch)
        results = rounded(RunFolder(scratch).read())
    parts = contents.parts_of(results)
    files = {name: packed(name, part) for name, part in parts.items() if not name.endswith(".csv")}
    checksums = {name: checksum_of(content) for name, content in files.items()}
    files[contents.RECORD] = json.dumps({**results.record, "files": checksums}, indent=2).encode()
    shutil.rmtree(SHIPPED, ignore_errors=True)
    for name, content in files.items():
        path = SHIPPED / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    print(f"Wrote {SHIPPED}: {sum(map(len, files.values())):,} bytes")


def draw_pictures() -> None:
    study = al.load_example()
    study.sources().plot().savefig("docs/assets/example-sources.png", dpi=110)
    study.plot_delta_p().savefig("docs/assets/example-delta_p.png", dpi=110)


if __name__ == "__main__":
    run_and_pack()
    draw_pictures()
