"""Reading memory limits from cgroup v1 and v2 files."""

from gpumon.probes import memory


def test_reclaimable_page_cache_is_not_memory_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    files = {"max": 1000, "current": 990, "stat": "active_file 300\ninactive_file 500\nshmem 100"}
    v1_files = {"limit_in_bytes": 1000, "usage_in_bytes": 990, "stat": "total_active_file 300\ntotal_inactive_file 500"}
    (tmp_path / "memory").mkdir()
    for directory, contents in ((tmp_path, files), (tmp_path / "memory", v1_files)):
        for name, text in contents.items():
            (directory / f"memory.{name}").write_text(f"{text}\n")
    assert memory.read_memory_usage(1) == {"used": 190, "limit": 1000}
