"""The few lines that tell a person what a job did or would do, or what a path holds."""

from typing import Any

from dimred_dask.errors import count_text, size_text

MEASURES = {
    "neighbors_preserved": "preserved",
    "trustworthiness": "trust",
    "distance_correlation": "distances",
    "label_accuracy": "labels",
    "reconstruction_error": "rebuilt",
}


def summarise(outcome: dict[str, Any]) -> str:
    status = outcome["status"]
    if status == "exported":
        absent = outcome.get("unmatched_rows")
        gaps = f"{count_text(absent, 'row')} of the store, left empty" if absent else ""
        title = f"export: {count_text(outcome['rows'], 'row')}, {outcome['output']}"
        return _table(title, {"wrote": ", ".join(outcome["written"]), "no match": gaps})
    if status == "evaluated":
        table = measures_table(outcome["results"])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    if status == "drawn":
        lines = {
            "shows": ", ".join(outcome["shows"]),
            "--kind": ", ".join(outcome.get("others", ())),
        }
        return _table(f"wrote {outcome['output']}", lines | {"note": " ".join(outcome["notes"])})
    if status == "input":
        return _table("A Zarr input", _reading(outcome["input"]) | _storage(outcome["input"]))
    if status == "planned":
        plan = outcome["plan"]
        title = f"{outcome['method']}: dry run, nothing written to {outcome['output']}"
        return _table(title, _reading(outcome["input"]) | _plan(plan) | _estimate(plan))
    lines = _made(outcome)
    if status == "complete":
        chosen = {name: value for name, value in outcome["settings"].items() if value is not None}
        lines["settings"] = ", ".join(f"{name}={value}" for name, value in chosen.items())
        lines |= result_facts(outcome)
    state = f"done in {outcome['timings']['total']:.1f} s" if status == "done" else status
    return _table(f"{outcome['method']}: {state}, {outcome['output']}", lines)


def summarise_step(outcome: dict[str, Any]) -> str:
    name, status = outcome["name"], outcome["status"]
    if reason := outcome.get("refit"):
        rest = summarise_step(outcome | {"refit": ""})
        return f"{rest}\n  refit    {reason}, so old rows get new values"
    if status == "waiting":
        return (
            f"[{name}] {outcome['method']}: planned once {', '.join(outcome['waits_for'])} has run"
        )
    if status == "up to date" or (status == "planned" and "plan" not in outcome):
        return f"[{name}] {outcome['method']}: {status}, {outcome['output']}"
    return f"[{name}]" + ("\n" if status == "evaluated" else " ") + summarise(outcome)


def result_facts(record: dict[str, Any]) -> dict[str, str]:
    seconds, release = record["timings"]["total"], record["versions"]["dimred-dask"]
    finished = f"{record['finished']} after {seconds:.1f} s, by dimred-dask {release}"
    return _made(record) | _plan(record["plan"]) | {"finished": finished}


def measures_table(results: list[dict[str, Any]]) -> list[list[str]]:
    """With its header. Columns that no result fills are left out."""

    def measure(result: dict[str, Any], name: str) -> str:
        if name not in result:
            return ""
        value, error = result[name], result[f"{name}_standard_error"]
        shown = f"{value:.4g}" if name == "reconstruction_error" else f"{value:.4f}"
        return f"{shown} ± {error:.2g}" if error else shown

    columns = {
        "result": [result["result"].rpartition("/")[2] for result in results],
        "method": [result["method"] for result in results],
        "k": [f"{result['components']:,}" for result in results],
        **{
            title: [measure(result, name) for result in results] for name, title in MEASURES.items()
        },
        "rows": [f"{result['sampled_rows']:,} of {result['rows']:,}" for result in results],
    }
    if len(set(columns["result"])) < len(results):
        columns["result"] = [result["result"] for result in results]
    if len({result["input"] for result in results}) > 1:
        columns["against"] = [result["input"] for result in results]
    filled = ([title, *cells] for title, cells in columns.items() if any(cells))
    return list(map(list, zip(*filled, strict=True)))


def _reading(source: dict[str, Any]) -> dict[str, str]:
    understood = source.get("read_as", {}).items()
    return {"input": _input(source), "read as": "; ".join(map(" ".join, understood))}


def _made(record: dict[str, Any]) -> dict[str, str]:
    return _reading(record["input"]) | {
        "result": _metrics(record),
        **_extension(record.get("extension")),
        "kept": _best(record["metrics"]),
        "arrays": _arrays(record["arrays"]),
        "training": _trainers(record["plan"]),
    }


def _extension(extension: dict[str, Any] | None) -> dict[str, str]:
    if extension is None:
        return {}
    new, first = count_text(extension["new_rows"], "new row"), extension["first_rows"]
    lines = {"extended": f"by {new}; the first run had {first:,}"}
    if drift := extension["drift"]:
        lines["drift"] = (
            f"their mean has moved by {drift['shift']:.2f} standard deviations (chance gives "
            f"{drift['chance_shift']:.2f}), most in column {drift['column']} "
            f"({drift['column_shift']:+.2f})"
        )
        if drift["spread"] is not None:
            lines["drift"] += f"; their spread is {drift['spread']:.2f} times as large"
    return lines


def _table(title: str, lines: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<9}{text}" for name, text in lines.items() if text)])


def _shape(shape: list[int]) -> str:
    return " x ".join("?" if size is None else f"{size:,}" for size in shape)


def _input(source: dict[str, Any]) -> str:
    facts = [_shape([source["rows"], *source["row_shape"]]), source["dtype"]]
    facts += ["sparse"] * source.get("sparse", False) + ["labelled"] * bool(source["labels"])
    if not source.get("holds_data", True):
        facts.append("holds no data, so it can only be planned for")
    elif absent := source.get("absent_chunks"):
        facts.append(f"{count_text(absent, 'absent chunk')} read as the fill value")
    return f"{source['path']} ({', '.join(facts)})"


def _storage(source: dict[str, Any]) -> dict[str, str]:
    shards = f" in shards of {_shape(source['shards'])}" if source["shards"] else ""
    return {
        "size": f"{size_text(source['bytes'])} decoded, {source['stored_values']:,} values",
        "chunks": _shape(source["chunks"]) + shards,
        "beside": ", ".join(
            name for name in ("labels", "row_ids", "feature_names") if source[name]
        ),
    }


def _plan(plan: dict[str, Any]) -> dict[str, str]:
    blocks = f"{plan['blocks']:,} of {_shape(plan['block_shape'])}"
    blocks += ", from a scratch copy in other chunks" * plan.get("scratch_copy", False)
    blocks += ", kept in memory between passes" * plan.get("blocks_kept_in_memory", False)
    shape = f"{count_text(plan['workers'], 'worker')} with {count_text(plan['threads'], 'thread')}"
    route = plan["route"]
    if route == "sample":
        route = f"lay out a sample of {plan['laid_out_rows']:,} rows and place the others"
    if plan.get("may_shrink"):
        route += ", or fewer if a forecast from the rows shows that the solve would not fit"
    if plan.get("reduced_columns"):
        route += f", after PCA to {plan['reduced_columns']} columns"
    return {
        "route": route,
        "extends": f"by {count_text(plan['new_rows'], 'new row')}" if "new_rows" in plan else "",
        "passes": plan["passes"],
        "blocks": blocks,
        "scratch": size_text(plan["scratch_bytes"]) if "scratch_bytes" in plan else "",
        "runs on": f"{plan['runs_on']}, {shape}",
        "training": _trainers(plan),
        "memory": f"{size_text(plan['projected_memory'])} projected for each worker, "
        f"of {size_text(plan['memory_limit'])}{_large_worker(plan)}",
    }


def estimate_texts(estimate: dict[str, int]) -> dict[str, str]:
    return {
        name: size_text(amount) if name.endswith("bytes") else _rounded(amount)
        for name, amount in estimate.items()
    }


def _rounded(count: int) -> str:
    """To two digits, as befits an estimate."""
    return f"{round(count, 2 - len(str(count))):,}"


def _estimate(plan: dict[str, Any]) -> dict[str, str]:
    if not (estimate := plan.get("estimate")):
        return {}
    form = "{tasks} tasks, {read_bytes} read, {written_bytes} written"
    form += ", {scratch_bytes} through scratch" * bool(estimate["scratch_bytes"])
    form += " with {scratch_opens} file opens" * bool(estimate["scratch_opens"])
    return {
        "estimate": form.format_map(estimate_texts(estimate)),
        "assumes": "; ".join(plan["assumed"]),
    }


def _large_worker(plan: dict[str, Any]) -> str:
    if "projected_large_memory" not in plan:
        return ""
    projected, limit = (size_text(plan[key]) for key in ("projected_large_memory", "large_memory"))
    return f"; {projected} for the large worker, of {limit}"


def _trainers(plan: dict[str, Any]) -> str:
    if "trains_on" not in plan:
        return ""
    size = f"{plan['parameters']:,} weights in batches of {plan['batch_size']:,}"
    return f"{size}, on {plan['trains_on']}"


def _metrics(outcome: dict[str, Any]) -> str:
    metrics, facts = outcome["metrics"], []
    if "laid_out_rows" in metrics:
        facts += _map(metrics)
    elif "candidates" in metrics:
        facts += _selection(metrics)
    elif "epochs" in metrics:
        facts += _training(metrics)
    elif "components" in metrics:
        facts.append(count_text(metrics["components"], "component"))
        if "explained_variance" in metrics:
            kind = "between-class variance" if "classes" in metrics else "variance"
            facts[-1] += f" with {metrics['explained_variance']:.1%} of the {kind}"
    if "neighbors" in metrics:
        facts.append(f"{count_text(metrics['neighbors'], 'neighbour')} a row")
        facts.append(
            "exact"
            if metrics["exact"]
            else f"recall {metrics['recall']:.4f} on {metrics['recall_rows']:,} sampled rows"
        )
    if "classes" in metrics:
        facts.append(f"{metrics['classes']:,} classes")
    if metrics.get("shrinkage"):
        facts.append(f"shrinkage {metrics['shrinkage']:.3g}")
    if metrics.get("fitted_rows", metrics["rows"]) != metrics["rows"]:
        facts.append(f"fitted on {count_text(metrics['fitted_rows'], 'row')}")
    if metrics.get("missing_values"):
        facts.append(count_text(metrics["missing_values"], "missing value"))
    if metrics.get("skipped_rows"):
        facts.append(f"{count_text(metrics['skipped_rows'], 'row')} skipped")
    return ", ".join(facts)


def _selection(metrics: dict[str, Any]) -> list[str]:
    facts = [f"{metrics['components']:,} of {metrics['candidates']:,} columns by {metrics['by']}"]
    if "screened" in metrics:
        facts.append(f"{metrics['screened']:,} screened in")
    if "alpha" in metrics:
        facts.append(f"alpha {metrics['alpha']:.4g}")
    if "cv_score" in metrics:
        facts.append(f"cross-validated R2 {metrics['cv_score']:.4f}")
    return facts


def _best(metrics: dict[str, Any]) -> str:
    best = metrics.get("best", [])
    return ", ".join([*map(repr, best), *["..."] * (0 < len(best) < metrics.get("components", 0))])


def _training(metrics: dict[str, Any]) -> list[str]:
    rows = "held-out" if metrics["held_out_rows"] else "training"
    kept, epochs = (f"{round(metrics[name], 2):g}" for name in ("kept_epoch", "epochs"))
    when = f"at epoch {kept} of {epochs}"
    if not metrics["kept_epoch"]:
        when = f"with the first weights (about a PCA), since {epochs} epochs did no better"
    return [
        f"{metrics['kind']} code of {metrics['components']:,}",
        f"{metrics['explained_variance']:.1%} of the {rows} rows' variance",
        f"{metrics['loss']} {metrics['held_out_loss']:.4g} {when}",
        "one scale for " + ("all columns" if metrics["scaling"] == "shared" else "each column"),
    ]


def _map(metrics: dict[str, Any]) -> list[str]:
    facts = [count_text(metrics["components"], "dimension")]
    if "kl_divergence" in metrics:
        facts.append(f"KL {metrics['kl_divergence']:.3f}")
    if "eigen_residual" in metrics:
        facts.append(f"reconstruction cost {metrics['reconstruction_cost']:.3g}")
        facts.append(f"eigen-residual {metrics['eigen_residual']:.1g}")
    if metrics.get("spread", 1) < 0.1:
        facts.append(f"an axis moves only {metrics['spread']:.1%} of the rows")
    if metrics.get("pieces", 1) > 1:
        facts.append(f"{metrics['pieces']:,} separate pieces")
    if repaired := metrics.get("repaired_pieces"):
        facts.append(f"neighbourhoods widened in {count_text(repaired, 'piece')}")
    if "reduced_columns" in metrics:
        share = f"{metrics['reduced_variance']:.1%} of the variance"
        facts.append(f"from {metrics['reduced_columns']} principal components with {share}")
    if metrics["placed_rows"]:
        sample = f"a sample of {count_text(metrics['laid_out_rows'], 'row')} laid out"
        facts.append(f"{sample} and {metrics['placed_rows']:,} placed")
    if metrics["copied_rows"]:
        facts.append(f"{count_text(metrics['copied_rows'], 'repeated row')}")
    if metrics.get("used_graph") is False:
        facts.append("--graph not used")
    return facts


def _arrays(arrays: dict[str, Any]) -> str:
    shown = [f"{name} ({_shape(a['shape'])})" for name, a in arrays.items() if "/" not in name]
    for name in ("embedding", "X"):
        if entries := arrays.get(f"{name}/data"):
            shown.insert(0, f"{name} (sparse, {_shape(entries['shape'])} values)")
    shown += ["obs"] * any(name.startswith("obs/") for name in arrays)
    if any(name.startswith("model/reference") for name in arrays):
        shown.append("model with a copy of the input's rows")
    elif any(name.startswith("model/") for name in arrays):
        shown.append("model")
    return ", ".join(shown)
