from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
from ignite.engine import Engine

from custom_components.data import inference
from custom_components.errors import BundleError
from custom_components.handlers import savers


class RecordingWriter:
    """Its first write ends only when the engine has started the next case."""

    def __init__(self, error):
        self.error, self.written, self.failed, self.next_case_started = error, [], [], Event()

    def check_writable(self):
        pass

    def prepare(self, case):
        return True

    def write(self, case, segmentation):
        assert self.next_case_started.wait(timeout=60)
        if case.name == "b":
            raise self.error
        self.written.append(case.name)

    def record_failure(self, case, error):
        self.failed.append(case.name)


def run_cohort(writer, monkeypatch, background_count):
    def predict(engine, data):
        if data["case"].name == "b":
            writer.next_case_started.set()
        return [data]

    for module in (inference, savers):
        monkeypatch.setattr(module, "count_background_cases", lambda: background_count)
    monkeypatch.setattr(inference, "read_scan", lambda case: None)
    monkeypatch.setattr(
        inference, "find_single_case", lambda name: SimpleNamespace(name=name, path=Path(name))
    )
    monkeypatch.setattr(savers, "create_segmentation", lambda data: None)
    engine = Engine(predict)
    savers.ResultSaver(writer).attach(engine)
    engine.run(inference.InferenceDataset([{"image": name} for name in "abcde"], dict, writer))


@pytest.mark.parametrize("background_count", [0, 3])
def test_cases_are_written_during_prediction_and_fail_separately(monkeypatch, background_count):
    run_cohort(writer := RecordingWriter(BundleError("disk full")), monkeypatch, background_count)
    assert (sorted(writer.written), writer.failed) == (list("acde"), ["b"])


def test_unexpected_error_of_a_writer_stops_the_run(monkeypatch):
    with pytest.raises(KeyError):
        run_cohort(RecordingWriter(KeyError()), monkeypatch, 0)
