import pytest

from benchmarks import inference
from benchmarks.processes import ProcessResult, run_module


def test_further_scan_time_excludes_first_scan_and_other_checkouts_are_compared(
    tmp_path, monkeypatch, capsys
):
    scans = [tmp_path / f"{name}.nii" for name in "cba"]
    for scan, seconds in zip(scans, (7, 2, 4), strict=True):
        scan.write_text(str(seconds))

    def simulate_inference(bundle, source, checkout):
        seconds = sum(int(path.read_text()) for path in (source.iterdir() if source.is_dir() else [source]))
        return ProcessResult(5 + seconds * (2 if checkout == tmp_path else 1), 1 + source.is_dir(), "")

    monkeypatch.setattr(inference, "run_inference", simulate_inference)
    monkeypatch.setattr(
        inference, "measure_baseline", lambda _, scans: inference.CohortTiming(24, 10 * len(scans), 7)
    )
    inference.main(scans, ["airway_agn"], [tmp_path], baseline_scans=2, repeats=2)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| airway_agn | This checkout | 12.0 s | 3.0 s | 2.00 GB |",
        f"| airway_agn | {tmp_path} | 19.0 s (1.58x) | 6.0 s (2.00x) | 2.00 GB |",
        "| airway_agn | This checkout, first 2 scans | 12.0 s | 2.0 s | 2.00 GB |",
        "| airway_agn | Baseline, first 2 scans | 24.0 s (2.00x) | 20.0 s (10.00x) | 7.00 GB |",
    ]


def test_subprocess_imports_package_from_checkout(tmp_path):
    (tmp_path / "custom_components").mkdir()
    (tmp_path / "custom_components/__init__.py").write_text("print('other checkout')")
    (tmp_path / "custom_components/__main__.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    assert run_module("custom_components", 0, checkout=tmp_path).output == "other checkout\n"
    with pytest.raises(RuntimeError, match="exited with status 3"):
        run_module("custom_components", 3, checkout=tmp_path)
