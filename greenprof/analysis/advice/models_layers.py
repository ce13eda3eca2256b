"""Rules about one layer that costs far more than the rest."""

from greenprof.analysis.advice.registry import ProfiledWork, graph_rule, rule
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.advice import Finding
from greenprof.results.units import quantity

_BOTTLENECK = "One layer is a bottleneck"


@rule
def slow_layer(work: ProfiledWork) -> Finding | None:
    """Some layer is always the slowest. A bottleneck is slow out of proportion to its work, or dwarfs many others."""
    ranked = sorted(work.layers, key=lambda row: -row.time_s)
    if not work.has_model or len(ranked) < 3:
        return None
    top = ranked[0]
    if top.type == "DataParallel":  # it waits for its replicas, whose time is in their own rows
        return None
    if top.time_s < 0.3 * work.time_s or top.time_s < 2e-4 * top.calls:
        return None
    lead = top.time_s / max(ranked[1].time_s, 1e-12)
    all_macs = sum(row.macs or 0 for row in ranked)
    is_inefficient = not top.macs or top.time_s / work.model_s > 3 * top.macs / all_macs
    if is_inefficient and lead >= 3:
        action = "Profile again with `ops=True` (`--ops` in the magic) to see which of its operators take the time."
    elif len(ranked) > 5 and lead >= 10:
        action = "Make it smaller or quantise it. `gp.optimize` measures what quantisation gains."
    else:
        return None
    passes = " in its forward and backward passes" if top.backward_s else ""
    passes += " (sampled)" if top.time_source == "sampled" else ""
    evidence = (
        f"{top.layer or top.model} ({top.type}) takes {work.share(top.time_s)} of the time{passes}, "
        f"which is {lead:.0f} times as much as the next layer."
    )
    return Finding(finding=_BOTTLENECK, evidence=evidence, saving_s=top.time_s, action=action)


@graph_rule
def dominant_layer(analysis: Analysis) -> Finding | None:
    ranked = sorted(((row.macs, row) for row in analysis.records.layers if row.macs), key=lambda pair: -pair[0])
    if not analysis.macs or len(ranked) <= 5 or ranked[0][0] < max(0.3 * analysis.macs, 10 * ranked[1][0]):
        return None
    macs, top = ranked[0]
    return Finding(
        finding=_BOTTLENECK,
        evidence=f"{top.layer} ({top.op}) has {quantity(macs / analysis.macs, 'share')} of the MACs.",
        action="Make it smaller, or run it on fewer positions.",
    )
