"""Implements `polars-spmd doctor`, which checks the installation, or all hosts of a job."""

import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap.launch import world
from polars_spmd.collectives.bootstrap.rank_process import is_launched, launched_rank, own_launch
from polars_spmd.common.errors import CollectiveTimeoutError, CommandError, SPMDError
from polars_spmd.common.sizes import show_size
from polars_spmd.engine.cli.hosts import Finding, HostReport, RankResources, by_host, own_resources
from polars_spmd.engine.launcher import rank_main
from polars_spmd.engine.launcher.mpiexec import Mpiexec, find_launcher, find_library, identify
from polars_spmd.engine.launcher.supervision import run_captured
from polars_spmd.engine.spmd.memory_options import agree_on_memory_pool

_TIMEOUT = 60.0
_CUDF_POLARS = ("cudf-polars-cu13", "cudf-polars-cu12", "cudf-polars")
# Between hosts, in bytes a second: anything up to gigabit Ethernet.
_SLOW_LINK = 150e6
_CHOOSE_A_NETWORK = (
    "name the network that joins the hosts, as in OMPI_MCA_btl_tcp_if_include=eth0 for Open MPI, "
    "or UCX_NET_DEVICES=eth0 for MPICH"
)


def examine() -> int:
    """Print a report. Returns 1 if it holds a problem."""
    findings = _examine_job() if is_launched() else _examine_installation()
    return int(any(finding.is_problem for finding in findings))


def _examine_installation() -> list[Finding]:
    _say_versions()
    _say("Job", "not in a job, so only this host is checked. For all hosts:")
    _say("", "polars-spmd run --hosts a,b -m polars_spmd doctor")
    findings = [*_examine_mpi(), *_examine_hosts([own_resources()])]
    _conclude(findings)
    return findings


def _examine_job() -> list[Finding]:
    """Collective. Only rank 0 prints, and has findings."""
    from polars_spmd.engine.cli.links import measure  # Also a program, so not imported up front.

    try:
        comm = world(timeout=_TIMEOUT)
        resources = comm.gather(own_resources())
        links = measure(comm)
        unshared = _hosts_without_this_folder(comm)
    except SPMDError as error:
        findings = [_failure_to_join(error)]
        if not (launched_rank() or int(os.environ.get("SLURM_PROCID", 0))):
            _say_versions()
            _conclude(findings)
        return findings
    findings = []
    if resources is not None:
        _say_versions()
        if (launch := own_launch()) and not launch.is_mpi:
            _say("Job", f"{launch.launcher.name}, {comm.size} ranks over TCP")
        else:
            name, version = sys.modules["mpi4py.MPI"].get_vendor()
            _say("MPI", f"{name} {'.'.join(map(str, version))}, {comm.size} ranks")
        _say("Bandwidth", str(links))
        findings += _examine_hosts(resources)
        if links.between_hosts is not None and links.between_hosts < _SLOW_LINK:
            text = "the link between hosts is slow, and joins and sorts will wait for it"
            findings.append(Finding(text, f"if there is a faster one, {_CHOOSE_A_NETWORK}"))
        if unshared:
            text = f"{os.getcwd()} is not shared with {', '.join(unshared)}"
            fix = "keep scripts and data on a shared file system, or the data in object storage"
            findings.append(Finding(text, fix))
        _conclude(findings)
    comm.barrier()  # A failing status would have the launcher drop the report.
    return findings


def _failure_to_join(error: SPMDError) -> Finding:
    fix = "use one environment on all hosts, and start the job with `polars-spmd run`"
    if isinstance(error, CollectiveTimeoutError):
        fix = f"let the hosts reach each other on all TCP ports, and {_CHOOSE_A_NETWORK}"
    return Finding(f"the ranks cannot work together: {error}", fix, is_problem=True)


def _hosts_without_this_folder(comm: Communicator) -> list[str]:
    with ExitStack() as stack:
        name = None
        if comm.rank == 0:
            with suppress(OSError):  # Read-only, so there is no telling.
                probe = tempfile.NamedTemporaryFile(prefix=".polars-spmd-", dir=".")  # noqa: SIM115
                name = stack.enter_context(probe).name
        name = comm.broadcast(name)
        is_seen = name is None or os.path.exists(name)
        return sorted(set(comm.allgather("" if is_seen else platform.node())) - {""})


def _say_versions() -> None:
    _say("polars-spmd", _version("polars-spmd") or "not installed")
    _say("Python", f"{platform.python_version()} ({sys.executable})")
    versions = {name: _version(name) for name in ("polars", "pyarrow", "numpy", "mpi4py")}
    packages = (f"{name} {version}" for name, version in versions.items() if version)
    _say("Packages", ", ".join(packages))
    _say("Ray", _version("ray") or "not installed; 'polars-spmd[ray]' adds it")
    _say("cudf-polars", _version(*_CUDF_POLARS) or "not installed; 'polars-spmd[gpu]' adds it")


def _examine_mpi() -> Iterator[Finding]:
    try:
        library = find_library()
    except CommandError as error:
        _say("MPI", f"none, so ranks can be threads but not MPI processes. {error}.")
        return
    _say("MPI", f"{library} ({library.path})" if library.path else str(library))
    try:
        launcher = find_launcher(library)
    except CommandError as error:
        yield Finding("`polars-spmd run` has no launcher", str(error))
        return
    _say("Mpiexec", launcher.path)
    on_path = identify(path) if (path := shutil.which("mpirun")) else None
    if on_path is not None and on_path.dialect != library.dialect:
        yield Finding(
            f"{on_path.path} comes first on PATH, but is {on_path.dialect}'s and not {library}'s",
            f"start jobs with `polars-spmd run` or {launcher.path}",
        )
    yield from _try_a_job(launcher)


def _try_a_job(launcher: Mpiexec) -> Iterator[Finding]:
    program = rank_main.command(["polars_spmd.engine.cli.links"], is_module=True)
    job = run_captured([*launcher.command(2), *program], os.environ, _TIMEOUT)
    if job.status == 0:
        _say("Bandwidth", job.stdout.strip().rpartition("\n")[2])
        return
    how = f"did not end within {_TIMEOUT:g} s" if job.status is None else "failed"
    output = "\n        ".join((job.stdout + job.stderr).strip().splitlines()[-15:])
    yield Finding(
        f"a job of 2 ranks {how}. It said:\n        {output}",
        "unset variables that configure MPI (OMPI_*, HYDRA_*, UCX_*, FI_*), or install "
        "'polars-spmd[mpich]' in a new environment",
        is_problem=True,
    )


def _examine_hosts(resources: Sequence[RankResources]) -> Iterator[Finding]:
    options = [each.memory for each in resources]
    hosts = by_host(resources)
    for host in hosts:
        pool, _ = agree_on_memory_pool(options, min(host.ranks))
        _say_host(host, pool.limit)
    for host in hosts:
        yield from host.findings()
    pythons = {each.python.rpartition(".")[0]: each.memory.host for each in resources}
    if len(pythons) > 1:
        listing = ", ".join(f"{version} on {host}" for version, host in pythons.items())
        yield Finding(f"the ranks run different Pythons: {listing}", "use one environment on all")
    if any(each.gpus for each in resources) and not _version(*_CUDF_POLARS):
        yield Finding("queries cannot use the GPUs", "install 'polars-spmd[gpu]'")


def _say_host(host: HostReport, memory_limit: int) -> None:
    resources = host.first
    print(f"\nHost {host.name}")
    each = "each rank" if is_launched() else "a lone rank"
    if is_launched():
        _say("  Ranks", ", ".join(map(str, host.ranks)))
    _say("  Cores", f"{host.cores}; Polars threads for {each}: {resources.threads}")
    total, limit = show_size(resources.memory.host_bytes), show_size(memory_limit)
    _say("  Memory", f"{total}; default memory_limit for {each}: {limit}")
    free = resources.spill_free
    room = "not writable" if free is None else f"{show_size(free)} free"
    _say("  Spill", f"{resources.memory.spill_dir} ({room})")
    gpus = (f"{count} x {gpu}" for gpu, count in Counter(resources.gpus).items())
    _say("  GPUs", ", ".join(gpus) or "none")


def _conclude(findings: Sequence[Finding]) -> None:
    print("\n" + ("\n".join(map(str, findings)) or "No problems found."), flush=True)


def _say(topic: str, text: str) -> None:
    print(f"{topic:<13}{text}", flush=True)


def _version(*packages: str) -> str | None:
    """Of the first that is installed."""
    found = (each for name in packages for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), None)
