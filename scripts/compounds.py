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
CATEGORIES = {"04", "05", "13", "15", "17", "27"}
ANIMALS = "05"


def main(folder: Path) -> None:
    senses = defaultdict(set)  # a noun -> its synsets
    category = {}
    parents = {}
    notice = []
    for line in (folder / "data.noun").read_text("utf-8").splitlines():
        if line.startswith(" "):
            notice.append("# " + line.strip().partition(" ")[2])
            continue
        synset, file, _, count, *fields = line.partition(" | ")[0].split()
        category[synset] = file
        parents[synset] = [fields[index + 1] for index, field in enumerate(fields) if field in ("@", "@i")]
        for name in fields[: 2 * int(count, 16) : 2]:
            if not (category[synset] == ANIMALS and name != name.lower()):  # mostly Latin
                senses[name.lower()].add(synset)

    @cache
    def ancestors(synset: str) -> frozenset[str]:
        """The synset itself, and all that it is a kind of."""
        return frozenset([synset]).union(*map(ancestors, parents[synset]))

    def is_kind_of(synsets: set[str], others: set[str]) -> bool:
        return any(ancestors(synset) & others for synset in synsets)

    lines = []
    for name, compound_senses in sorted(senses.items()):
        words = name.split("_")
        if len(words) != 2 or not all(word.isalpha() and len(word) > 2 for word in words):
            continue
        categories = {category[synset] for synset in compound_senses} & CATEGORIES
        for index, word in enumerate(words):
            word_senses = senses.get(word, set())
            same_category = any(category[synset] in categories for synset in word_senses)
            related = is_kind_of(compound_senses, word_senses) or is_kind_of(word_senses, compound_senses)
            if same_category and not related:
                marked = list(words)
                marked[index] = f"[{word}]"
                lines.append(" ".join(marked))
    header = [
        "# Made by scripts/compounds.py from WordNet 3.0, whose notice follows.",
        *map(str.strip, notice),
    ]
    TARGET.write_text("\n".join(header + lines) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
