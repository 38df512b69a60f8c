"""Time and peak memory of the whole command on a data set, against a tenth of it.

python benchmarks/scaling.py popqa
"""

import sys
import tempfile

from measure import measure

from anchorlens.data import read_questions


def main(data: str) -> None:
    total = len(read_questions(data).questions)
    measured = []
    for limit in (round(total / 10), total):
        with tempfile.TemporaryDirectory() as out:
            options = ["--no-sources", f"--data={data}", f"--limit={limit}", f"--out={out}"]
            seconds, peak, output = measure([sys.executable, "-m", "anchorlens", "run", *options])
        measured.append((seconds, peak))
        print(f"{output}{limit:,} rows: {seconds:.0f} s, {peak:.2f} GB", flush=True)
    (few_seconds, few_peak), (seconds, peak) = measured
    print(
        f"All rows take {seconds / few_seconds:.1f} times as long, and {peak / few_peak:.2f} times the memory."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
