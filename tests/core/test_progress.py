import io
from itertools import pairwise

import pytest
import tiny
from tqdm import tqdm

import anchorlens as al
from anchorlens.core.progress import Meter, Progress


def test_a_step_reports_its_share_of_whatever_it_is_part_of():
    meter, seen = Meter(), []
    with meter.reporting(seen.append), meter.part(0.5, 1), meter.part(0, 0.5):
        assert list(meter.over(["a", "bcd"])) == ["a", "bcd"]
    meter.advance(1)
    assert seen == [0.5625, 0.75]


def test_a_cached_shard_does_not_count_towards_the_rate():
    progress = Progress()
    with progress.bar("set", 20, file=io.StringIO()) as bar:
        with progress.moving(bar, 10):
            pass
        with progress.moving(bar, 10):
            progress.meter.advance(0.25)
            progress.meter.advance(0.1)
            assert (bar.n, bar.initial) == (12.5, 10)
        assert "20/20" in str(bar)


@pytest.mark.full
@pytest.mark.parametrize("rows", [tiny.questions(), tiny.answered()])
def test_bars_move_within_a_shard(model, monkeypatch, rows):
    seen, update = {}, tqdm.update

    def watched(bar, step=1):
        update(bar, step)
        if not bar.disable:
            seen.setdefault(bar.desc.rpartition(": ")[2], {0}).add(bar.n / bar.total)

    monkeypatch.setattr(tqdm, "update", watched)
    study = al.run(model, rows, grader=tiny.coin, batch_tokens=32)
    study.intervene(al.Knockout(layers=1), name="one_layer")
    study.patch(span="question", limit=30)
    for label in ("answers, knockouts", "sources", "one_layer", "patch"):
        shares = sorted(seen[label])
        assert shares[-1] == 1
        assert max(after - before for before, after in pairwise(shares)) < 0.25
