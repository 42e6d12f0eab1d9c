"""Handlers that write the results of inference and of evaluation."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events

from custom_components.data.distributed import gather_from_ranks, get_rank
from custom_components.data.evaluation import EvaluationDataset
from custom_components.data.inference import count_background_cases, record_case_errors
from custom_components.errors import BundleError
from custom_components.measurements.analysis import Segmentation
from custom_components.metrics.summary import summarize_scores
from custom_components.outputs.cohort import write_csv
from custom_components.outputs.results import ResultWriter
from custom_components.outputs.summary import convert_to_json_types, write_json
from custom_components.reading.cases import Case
from custom_components.transforms.masks import extract_mask

logger = logging.getLogger(__name__)


def create_segmentation(data: dict) -> Segmentation:
    """Return the postprocessed "pred" of a case, and its optional "levels" and "level_confidence"."""
    levels = None if data.get("levels") is None else data["levels"].numpy()[0]
    return Segmentation(data["scan"], extract_mask(data).numpy()[0], levels, data.get("level_confidence"))


class ResultSaver:
    """Passes each postprocessed case to `writer`, in a thread, while the evaluator continues.

    All cases are written when the evaluator's `run` returns.
    """

    def __init__(self, writer: ResultWriter) -> None:
        self.writer, self.thread_count = writer, max(count_background_cases(), 1)
        self._executor = ThreadPoolExecutor(self.thread_count)
        self._pending: deque[Future] = deque()

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._submit_cases)
        evaluator.add_event_handler(Events.GET_BATCH_STARTED, self._release_case)
        evaluator.add_event_handler(
            Events.EPOCH_COMPLETED | Events.COMPLETED, lambda: self._wait_for_writes(0)
        )

    def _submit_cases(self, evaluator: Any) -> None:
        for data in evaluator.state.output:
            with record_case_errors(self.writer, data["case"]):
                segmentation = create_segmentation(data)
                self._wait_for_writes(self.thread_count - 1)
                self._pending.append(self._executor.submit(self._write_case, data["case"], segmentation))

    def _write_case(self, case: Case, segmentation: Segmentation) -> None:
        with record_case_errors(self.writer, case):
            self.writer.write(case, segmentation)

    def _wait_for_writes(self, max_pending_count: int) -> None:
        while len(self._pending) > max_pending_count:
            self._pending.popleft().result()

    def _release_case(self, evaluator: Any) -> None:
        """Release the previous case before the dataset loads another one."""
        evaluator.state.batch = evaluator.state.output = None

    def gather_failures(self) -> dict[str, str]:
        """Write the cohort tables, and return the cause for each case name that failed on any rank."""
        self.writer.write_tables()
        return dict(sorted(gather_from_ranks(list(self.writer.failures.items()))))

    def finish_cohort(self, case_count: int) -> None:
        """Write the cohort tables, and raise a `BundleError` that lists the failed cases, if any."""
        failures = self.gather_failures()
        if case_count > 1 and get_rank() == 0:
            table = Path(self.writer.output_dir, f"{self.writer.structure}.csv")
            logger.info("%d of %d cases done: %s", case_count - len(failures), case_count, table)
        if failures:
            heading = [f"{len(failures)} of {case_count} cases failed:"] if case_count > 1 else []
            raise BundleError("\n  ".join([*heading, *failures.values()]))


class ScoreSaver:
    """Writes `<structure>_scores.csv`, with a row for each case, and `<structure>_scores.json`, a summary.

    It saves each metric that stores `metric_details`, as MONAI's metric handlers and `CaseMetrics` do.
    """

    def __init__(self, dataset: EvaluationDataset) -> None:
        self.dataset = dataset
        self.case_names: list[str] = []
        self.details: dict[str, Any] = {}

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._record_case)

    def _record_case(self, evaluator: Any) -> None:
        self.case_names += [data["case"].name for data in evaluator.state.output]
        self.details = evaluator.state.metric_details

    def save_scores(self) -> None:
        """Write both files, and raise a `BundleError` that lists the cases without a score, if any."""
        scores: list[dict] = [{} for _ in self.case_names]
        for name, values in sorted(self.details.items(), key=lambda item: torch.is_tensor(item[1])):
            for row, value in zip(scores, values, strict=True):
                if isinstance(value, dict):
                    row |= value
                elif len(numbers := value.flatten().tolist()) == 1:
                    row[name] = numbers[0]
                else:
                    row |= {f"{name}_{index}": number for index, number in enumerate(numbers)}
        failures, means = self.dataset.failures, summarize_scores(scores)
        rows = [{"case": name} | row for name, row in zip(self.case_names, scores, strict=True)]
        rows += [{"case": name, "cause": cause} for name, cause in failures.items()]
        table = Path(self.dataset.output_dir, f"{self.dataset.structure}_scores.csv")
        write_csv(table, sorted(rows, key=lambda row: row["case"]))
        summary = {"format_version": 1, "scores": means, "failures": dict(sorted(failures.items()))}
        write_json(convert_to_json_types(summary), table.with_suffix(".json"))
        for name, statistics in means.items():
            logger.info("%s: %.4f", name, statistics["mean"] if statistics["count"] else float("nan"))
        logger.info("Means of %d of %d cases: %s", len(scores), len(rows), table)
        if failures:
            raise BundleError("\n  ".join([f"{len(failures)} cases have no score:", *failures.values()]))
