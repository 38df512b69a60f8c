"""Write text/compounds.txt: the two-word nouns of WordNet 3.0 that name another thing than one of their words.

Table tennis is a sport and is no kind of tennis, so the file holds "table [tennis]".

    python scripts/compounds.py /usr/share/wordnet    # Debian's wordnet-base
"""

import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

TARGET = Path(__file__).parents[1] / "src/anchorlens/text/compounds.txt"
# WordNet's files of acts (which hold the sports), animals, foods, places, natural objects and substances.
SORTS = {"04", "05", "13", "15", "17", "27"}
ANIMALS = "05"


def main(folder: Path) -> None:
    senses, sort, parents, notice = defaultdict(set), {}, {}, []
    for line in (folder / "data.noun").read_text("utf-8").splitlines():
        if line.startswith(" "):
            notice.append("# " + line.strip().partition(" ")[2])
            continue
        synset, file, _, count, *fields = line.partition(" | ")[0].split()
        sort[synset] = file
        parents[synset] = [fields[at + 1] for at, field in enumerate(fields) if field in ("@", "@i")]
        for name in fields[: 2 * int(count, 16) : 2]:
            if not (sort[synset] == ANIMALS and name != name.lower()):  # mostly Latin
                senses[name.lower()].add(synset)

    @cache
    def kinds(synset: str) -> frozenset[str]:
        return frozenset([synset]).union(*map(kinds, parents[synset]))

    lines = []
    for name, own in sorted(senses.items()):
        words = name.split("_")
        if len(words) != 2 or not all(word.isalpha() and len(word) > 2 for word in words):
            continue
        for at, word in enumerate(words):
            parts = senses.get(word, set())
            same_sort = {sort[one] for one in own} & {sort[one] for one in parts} & SORTS
            is_kind = any(kinds(one) & parts for one in own) or any(kinds(one) & own for one in parts)
            if same_sort and not is_kind:
                lines.append(" ".join(f"[{one}]" if i == at else one for i, one in enumerate(words)))
    header = [
        "# Made by scripts/compounds.py from WordNet 3.0, whose notice follows.",
        *map(str.strip, notice),
    ]
    TARGET.write_text("\n".join(header + lines) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
