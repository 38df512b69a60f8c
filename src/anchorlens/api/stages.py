"""Joins the pipeline to the analyses and the report, which lie above it."""

from anchorlens.analysis.context_sources import ContextSources
from anchorlens.analysis.sources import Sources
from anchorlens.patching.anchored_knockout import knock_out
from anchorlens.pipeline.stages import Stages
from anchorlens.report.publishing import publish


def run_stages(block: str, *, sources: bool = True) -> Stages:
    analyses = [Sources(), ContextSources()] if block == "context" else [Sources()]
    return Stages(knock_out, analyses if sources else [], publish)
