"""A control group's memory files."""


def limit_memory(folder, limit, *, used, cache=0, version=2, group="jobs/ours"):
    """Gives the stand-ins for /sys/fs/cgroup and /proc/self/cgroup."""
    root, own = folder / "cgroup", folder / "own"
    own.write_text("0::/jobs/ours\n" if version == 2 else "5:cpu:/other\n4:memory:/jobs/ours\n0::/\n")
    files = root / ("" if version == 2 else "memory") / group
    files.mkdir(parents=True, exist_ok=True)
    names, prefix = (("max", "current"), "") if version == 2 else (("limit_in_bytes", "usage_in_bytes"), "total_")
    for name, value in zip(names, (limit, used), strict=True):
        (files / f"memory.{name}").write_text(f"{value}\n")
    (files / "memory.stat").write_text(
        f"{prefix}active_file {cache // 3}\n{prefix}inactive_file {cache - cache // 3}\n"
    )
    return root, own
