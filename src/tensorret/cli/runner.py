"""Running checked configs, and printing what they found."""

from collections.abc import Sequence
from pathlib import Path

from tensorret.cli.job import Config, Job
from tensorret.cli.terminal import print_table
from tensorret.core import ranks
from tensorret.core.devices import resolve_device
from tensorret.core.errors import TensorretError
from tensorret.core.progress import notice
from tensorret.core.stages import Method
from tensorret.ops.backend import use_backend
from tensorret.report.tables import Table

MAX_SEED = 2**32 - 1
EXPERIMENT_FILES = ("metrics.json", "report.html", "skipped.csv")


def run_all(configs: Sequence[Config], show_only: bool = False) -> None:
    """Run each config in turn, or only print it. A mistake in any is found before the first starts."""
    methods = [_known_methods(config) for config in configs]
    if show_only:
        print("---\n".join(map(Config.as_yaml, configs, methods)), end="")
        return
    for config in configs:
        resolve_device(config.device)
        if not 0 <= config.seed <= MAX_SEED:
            raise TensorretError(f"seed must be from 0 to {MAX_SEED}, not {config.seed}.")
        if config.missing:
            name = config.command or f"experiment={config.experiment}"
            keys = " and ".join(f"{key}=" for key in config.missing)
            raise TensorretError(f"{name} needs {keys}. See tensorret {name} --help.")
    ranks.lead(lambda: _run_each(configs), configs[0].device)


def _run_each(configs: Sequence[Config]) -> None:
    for number, config in enumerate(configs, 1):
        if len(configs) > 1:
            notice(f"Run {number} of {len(configs)}: {config.label}")
        _run(config)


def _known_methods(config: Config) -> list[Method]:
    """The run's methods, but for one that only its index knows."""
    if not config.command:
        return config.rows()
    return (
        [config.one_method()] if config.method or not isinstance(config.keywords.get("index"), Path) else []
    )


def _run(config: Config) -> None:
    job = Job(config)
    try:
        with use_backend(config.backend):
            tables = config.work(job, **config.keywords) if config.command else _experiment(job)
    except BaseException:
        if job.output:
            job.output.abandon()
        raise
    assert job.output
    names = job.output.publish()
    for table in tables:
        print_table(table)
    print(f"Wrote {', '.join(names)} to {job.output.folder}")


def _experiment(job: Job) -> list[Table]:
    from tensorret.experiments.run import Run
    from tensorret.store.cache import DEFAULT_GIGABYTES, FeatureCache

    config, methods = job.config, job.config.rows()
    gigabytes = DEFAULT_GIGABYTES if config.cache_gb is None else config.cache_gb
    cache = FeatureCache(gigabytes=gigabytes) if config.cache else None
    files = [*EXPERIMENT_FILES, *(f"{method.name}/rankings.csv" for method in methods)]
    folder = job.begin(files, [value for value in config.keywords.values() if isinstance(value, Path)])
    job.record(methods)
    return config.work(Run(methods, folder, job.device, config.seed, cache), **config.keywords)
