"""Joins the pipeline to the analyses and the report, which lie above it."""

from anchorlens.analysis.sources import Sources
from anchorlens.patching.anchored_knockout import knock_out
from anchorlens.pipeline.stages import Stages
from anchorlens.report.publishing import publish


def run_stages(*, sources: bool = True) -> Stages:
    return Stages(knock_out, [Sources()] if sources else [], publish)
