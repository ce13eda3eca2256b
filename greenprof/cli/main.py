"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated, cast

import typer
from typer import Argument, Option

import greenprof as gp
from greenprof.cli.output import Format, ResultWriter, prints_to_stderr, say

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, help="Time, memory and energy of ML code.")

_MODELS = ".onnx, .mlpackage, .mlmodel, .pt2, TorchScript, package.module:factory, a Hugging Face folder or hf:NAME."
_SHAPES = "Without the batch axis: 3,224,224 or 3x224x224. Repeat as NAME=128:int64 for several."

Model = Annotated[str, Argument(help=_MODELS)]
Shapes = Annotated[list[str] | None, Option("--input-shape", help=_SHAPES)]
Batch = Annotated[int | None, Option("--batch-size", min=1, help="The first axis of every input. By default 1.")]
Weights = Annotated[Path | None, Option(help="A safetensors file or a state dict, for a factory's model.")]
Pickle = Annotated[bool, Option("--allow-pickle", help="Load a file that can run code. Only for files that you trust.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps; for ONNX also tensorrt.")]
Warmup = Annotated[int | None, Option(min=0, help="Warm-up calls. By default, until times settle.")]
Iterations = Annotated[int | None, Option(min=1, help="Timed calls. By default, until the median is precise.")]
Energy = Annotated[bool, Option(help="Read the energy sensors.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Write the result here: .json, .csv, .html or .md.")]
Dims = Annotated[list[str] | None, Option("--dim", help="A symbolic dimension of an ONNX model, as NAME=SIZE.")]
AsFormat = Annotated[Format | None, Option("--format", help="Give only the data, on standard output or in --output.")]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"greenprof {gp.__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command("system-info")
def system_info(
    form: AsFormat = None,
    check: Annotated[
        bool, Option("--check", help="Test each sensor at rest and under load. Exits with 1 on a failure.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the check's raw readings here, as JSON.")
    ] = None,
    replay: Annotated[Path | None, Option(help="Judge the readings that --output saved, and read no sensor.")] = None,
) -> None:
    """Hardware, versions, providers, and each sensor's state with its fix."""
    from greenprof.cli.system_info import check_sensors, show_system

    if check or replay:
        raise typer.Exit(0 if check_sensors(output, replay, form) else 1)
    if output:
        raise typer.BadParameter("--output saves the readings of a check, so it needs --check.")
    show_system(form)


@app.command()
def inspect(
    model: Model,
    input_shape: Shapes = None,
    batch_size: Batch = None,
    dim: Dims = None,
    function: Annotated[str | None, Option(help="Which function of a Core ML model.")] = None,
    weights: Weights = None,
    allow_pickle: Pickle = False,
    train: Annotated[bool, Option("--train", help="Predict the memory of a training step instead.")] = False,
    optimizer: Annotated[str, Option(help="With --train: a class in torch.optim or bitsandbytes.")] = "AdamW",
    limit: Annotated[str | None, Option(help='With --train: "24 GB" or "T4". By default, the free memory.')] = None,
    device: Annotated[str | None, Option(help="With --train: cpu or cuda, which this machine need not have.")] = None,
    accumulation: Annotated[int, Option(help="With --train: the batches in one step.")] = 1,
    keep_output: Annotated[bool, Option(help="With --train: whether the loop holds the model's output.")] = True,
    quantize: Annotated[str | None, Option(help="With --train: nf4 or int8.")] = None,
    lora: Annotated[int | None, Option(min=1, help="With --train: train LoRA adapters of this rank.")] = None,
    output: Output = None,
    form: AsFormat = None,
) -> None:
    """Count MACs, parameters and activation memory, without running the model."""
    from greenprof.cli import models

    writer = ResultWriter(output, form, model, weights)
    with prints_to_stderr(form):
        result: gp.Analysis | gp.MemoryPlan
        if train:
            loop = {"accumulation": accumulation, "keep_output": keep_output, "quantize": quantize}
            options = {"limit": limit, "device": device, **loop}
            result = models.plan_training(model, input_shape, batch_size, allow_pickle, optimizer, lora, options)
        else:
            job = models.prepare(model, input_shape, batch_size, weights, allow_pickle, dims=dim, to_run=False)
            result = gp.analyze(job.model, job.inputs, dims=job.dims, function=function, name=job.name)
    writer.write(result)


def _timing_command(name: str, summary: str, *, with_layers: bool, table: str) -> None:
    """Registers one of the three commands that run a benchmark, and differ only in what they show."""

    @app.command(name, help=summary)
    def command(
        model: Model,
        input_shape: Shapes = None,
        batch_size: Batch = None,
        dim: Dims = None,
        device: Device = None,
        warmup: Warmup = None,
        iterations: Iterations = None,
        layers: Annotated[bool, Option(help="Add a layer table.")] = with_layers,
        energy: Energy = True,
        idle: Annotated[bool, Option("--idle", help="Also give energy above idle.")] = False,
        layer_energy: Annotated[bool, Option("--layer-energy", help="Measure each layer's energy.")] = False,
        weights: Weights = None,
        allow_pickle: Pickle = False,
        output: Output = None,
        form: AsFormat = None,
    ) -> None:
        from greenprof.cli import models

        writer = ResultWriter(output, form, model, weights)
        with prints_to_stderr(form):
            job = models.prepare(model, input_shape, batch_size, weights, allow_pickle, dims=dim)
            with models.failures_named():
                result = gp.benchmark(
                    job.model,
                    job.inputs,
                    name=job.name,
                    items=job.items,
                    device=device,
                    warmup=warmup,
                    iterations=iterations,
                    energy=energy,
                    layers=layers or layer_energy,
                    layer_energy=layer_energy,
                    idle=idle,
                )
        job.add_notes_to(result)
        writer.write(result, table=table)


_timing_command("benchmark", "Time a model, with its memory and energy.", with_layers=False, table="summary")
_timing_command("profile", "A benchmark with layers, advice and the Green Score.", with_layers=True, table="summary")
_timing_command("layer-profile", "A benchmark, shown as every layer's time.", with_layers=True, table="layers")


@app.command()
def optimize(
    model: Model,
    input_shape: Shapes = None,
    batch_size: Batch = None,
    dim: Dims = None,
    device: Device = None,
    warmup: Warmup = None,
    iterations: Iterations = None,
    energy: Energy = True,
    recipe: Annotated[list[str] | None, Option(help="Try only this recipe. May be repeated.")] = None,
    tolerance: Annotated[float, Option(help="The largest output error, as a share of the largest value.")] = 0.02,
    seconds: Annotated[float, Option(help="The time budget.")] = 180,
    weights: Weights = None,
    allow_pickle: Pickle = False,
    output: Output = None,
    form: AsFormat = None,
) -> None:
    """Try faster forms of a model, and say which is best."""
    from greenprof.cli import models

    writer = ResultWriter(output, form, model, weights)
    with prints_to_stderr(form):
        job = models.prepare(model, input_shape, batch_size, weights, allow_pickle, dims=dim)
        result = gp.optimize(
            job.model,
            job.inputs,
            name=f"Optimising {job.name}",
            items=job.items,
            device=device,
            warmup=warmup,
            iterations=iterations,
            energy=energy,
            recipes=recipe or None,
            tolerance=tolerance,
            seconds=seconds,
        )
    job.add_notes_to(result)
    writer.write(result, table="table")


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
)
def run(
    context: typer.Context,
    script: Annotated[Path, Argument(help="A Python script. What follows it is passed to the script.")],
    layers: Annotated[bool, Option(help="Time torch modules.")] = True,
    roofline: Annotated[bool, Option(help="Count FLOPs, and give the MFU and what bounds each layer.")] = False,
    memory: Annotated[bool, Option(help="Follow every tensor, to split the peak by kind and by layer.")] = False,
    energy: Energy = True,
    output: Output = None,
    form: AsFormat = None,
) -> None:
    """Profile a script, and exit with its status. A JSON --output is also saved while the script runs."""
    from greenprof._util.files import is_a_stream
    from greenprof.cli.run_script import end_if_terminated, profile_script
    from greenprof.profiling.instruments import ProfileOptions

    # Any of the script's arguments may name a file that it reads, as in --data=train.csv.
    writer = ResultWriter(output, form, script, *context.args, *(text.partition("=")[2] for text in context.args))
    autosave = output if output and writer.file_format == "json" and not is_a_stream(output) else None
    options = ProfileOptions(layers=layers, energy=energy, roofline=roofline, memory=memory, autosave=autosave)
    with prints_to_stderr(None if output else form):
        result, status = profile_script(script, context.args, options)
    writer.write(result)
    end_if_terminated(status)
    raise typer.Exit(status)


@app.command()
def compare(
    results: Annotated[list[Path], Argument(help="Saved results, .onnx files or two suite folders; baseline first.")],
    budget: Annotated[
        list[str] | None, Option(help='Exit 1 unless it holds: "median_s < +5%", "peak_rss_bytes < 2 GB".')
    ] = None,
    allow_unclear: Annotated[
        bool,
        Option("--allow-unclear/--strict", help="Whether a relative budget may be missed within the noise."),
    ] = True,
    output_dir: Annotated[
        Path | None, Option(help="Where two suite folders' comparison goes. By default, in the second.")
    ] = None,
    output: Output = None,
    form: AsFormat = None,
) -> None:
    """Set results side by side, and check budgets. One result can be held to absolute budgets."""
    from greenprof.analysis import budgets, limits
    from greenprof.results.comparison import Comparable
    from greenprof.suites.output_folder import files_read_in, write_comparison

    parsed = [limits.parse(text, may_be_relative=True) for text in budget or ()]
    writer = ResultWriter(output, form, *results, *(file for folder in results for file in files_read_in(folder)))
    with prints_to_stderr(form):
        saved = gp.load(results[0]) if len(results) == 1 and results[0].is_file() else None
        # A saved comparison keeps its paired rounds.
        is_judged_alone = isinstance(saved, gp.Comparison) or (parsed and isinstance(saved, Comparable))
        comparison = cast("gp.Comparison | Comparable", saved) if is_judged_alone else gp.compare(results)
    verdicts = budgets.judge(comparison, parsed, allow_unclear=allow_unclear)
    writer.write(comparison, table="table" if isinstance(comparison, gp.Comparison | gp.Suite) else "summary")
    if isinstance(comparison, gp.Suite):
        folder = output_dir or results[1]
        say(f"Wrote {write_comparison(comparison, folder)} in {folder}", to_errors=True)
    for holds, line, _ in verdicts:
        say(line, style="green" if holds else "bold red", to_errors=form is not None)
    raise typer.Exit(0 if all(verdict.holds for verdict in verdicts) else 1)


@app.command()
def report(
    sources: Annotated[list[Path], Argument(help="A notebook, or saved results.")],
    html: Annotated[Path | None, Option(help="The file to write. Without it, results are shown here.")] = None,
    execute: Annotated[bool, Option("--execute", help="Run the notebook first.")] = False,
    profile_all: Annotated[bool, Option("--profile-all", help="Run the notebook, and profile every cell.")] = False,
) -> None:
    """Write one HTML file that opens with no Python and no network."""
    if html or execute or profile_all or sources[0].suffix.lower() == ".ipynb":
        say(f"Wrote {gp.report(sources, html, execute=execute, profile_all=profile_all)}")
        return
    for result in [gp.load(source) for source in sources]:
        ResultWriter(None, None).write(result)


@app.command()
def suite(
    file: Annotated[Path, Argument(help="A suite in TinyEdgeBench's YAML format.")],
    output_dir: Annotated[Path | None, Option(help="In place of the file's.")] = None,
    history: Annotated[bool, Option("--history", help="Also keep a copy in runs/<timestamp>.")] = False,
    energy: Energy = True,
    form: AsFormat = None,
) -> None:
    """Run a suite of operators, and write its summary, report and plots."""
    with prints_to_stderr(form):
        result = gp.suite(file, output_dir=output_dir, history=history, energy=energy)
    ResultWriter(None, form).write(result, table="table")
    say(f"Wrote summary.csv, report.md and the plots in {result.output_dir}", to_errors=True)


@app.command()
def wizard() -> None:
    """Answer a few questions, to write a suite and run it."""
    from greenprof.cli.wizard import write_suite

    suite(write_suite())


@app.command()
def web(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8866,
    output_dir: Annotated[Path | None, Option(help="Where runs are kept. By default, results.")] = None,
    browser: Annotated[bool, Option(help="Open the form in a browser.")] = True,
) -> None:
    """Serve the suite form on localhost."""
    from greenprof.cli.web import serve

    raise typer.Exit(serve(port, output_dir, opens_browser=browser))


def main() -> None:
    """Runs the command line. An error that the user can mend is one line on standard error, and status 2."""
    try:
        status = app(standalone_mode=False)
    except typer.Abort:
        status = 130
    except Exception as error:
        if not isinstance(error, gp.GreenprofError) and not hasattr(error, "format_message"):
            raise
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        say(f"Error: {' '.join(message.split())}", style="red", to_errors=True)
        status = 2
    sys.exit(status)
