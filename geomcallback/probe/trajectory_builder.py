"""Runs a group of documents through the model: the widest windows first, then those that the stride search needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from geomcallback.models.precision import get_activation_dtype
from geomcallback.probe.documents import ProbeDocument
from geomcallback.probe.logit_features import LogitFeatures
from geomcallback.probe.runner import WindowRunner
from geomcallback.probe.stride import build_check_windows, get_distance_scale
from geomcallback.probe.stride_search import SearchSettings, StrideSearch
from geomcallback.probe.trajectory import Trajectory, fit_trajectories
from geomcallback.probe.transfers import copy_to_host, upload_indices
from geomcallback.probe.windows import Window, build_windows, find_output_positions

# The limit on displacement by reduced precision, as a fraction of the distance scale. Pretrained models give under
# 0.01 with float16 matmuls. Pythia's dimension is off by 4% at 0.2, and by 23% at 0.3.
PRECISION_DISPLACEMENT_LIMIT = 0.05
_PRECISION_POSITION_COUNT = 32  # at least this many, and at most twice as many, are repeated in float32
_PRECISION_DOCUMENT_COUNT = 2
_PRECISION_KEY = 0  # among checked strides, stands for the precision check

type _Displacements = dict[int, dict[int, float]]  # by document index and checked stride


class ReducedPrecisionError(ArithmeticError):
    """Reduced-precision matmuls displace the states by `ratio` of the distance scale, which is over the limit."""

    def __init__(self, ratio: float) -> None:
        super().__init__(ratio)
        self.ratio = ratio


class TrajectoryBuilder:
    """Every process runs the same steps, and keeps the trajectories of the documents that it owns."""

    def __init__(
        self,
        runner: WindowRunner,
        documents: Sequence[ProbeDocument],
        settings: SearchSettings,
        matmul_dtype: torch.dtype,
    ) -> None:
        self._runner, self._matmul_dtype = runner, matmul_dtype
        self._documents = {document.index: document for document in documents}
        replay_tokens = runner.head.count_replay_tokens(max(len(document.ids) for document in documents))
        self._search = StrideSearch(documents, settings, replay_tokens)
        self._tables: dict[int, Tensor] = {}  # each position's features, from the window with the most context
        self._trajectories: dict[int, Trajectory] = {}

    def build(self) -> tuple[list[Trajectory], dict[int, int], set[int]]:
        """Return this process's trajectories, every document's stride, and the documents whose stride is rejected.

        Raises:
            ReducedPrecisionError: If `matmul_dtype` has 16 bits and proves too imprecise.
            NonFiniteError: If a state is not finite.
        """
        search, counter = self._search, self._runner.counter
        precision_displacement = self._run_first_pass()
        while True:
            # The distance scale changes as windows are added, so both checks are repeated until nothing changes.
            for scale in search.scales.values():
                if (
                    precision_displacement is not None
                    and not precision_displacement <= PRECISION_DISPLACEMENT_LIMIT * scale
                ):
                    raise ReducedPrecisionError(precision_displacement / scale)
            old_strides = dict(search.strides)
            work = search.plan_round(counter.total)
            if work.checks:
                self._run_checks(work.checks)
            elif work.refinements:
                self._add_windows({index: old_strides[index] for index in work.refinements})
            else:
                return list(self._trajectories.values()), search.strides, set(search.find_rejected())

    def _run_first_pass(self) -> float | None:
        """Run the widest windows with their checks, and fit. Returns the displacement by reduced precision, if any."""
        runner, search = self._runner, self._search
        shared = {index: self._build_windows(index) for index in self._documents}
        repeats: dict[int, dict[int, list[Window]]] = {}
        if self._matmul_dtype != get_activation_dtype(self._matmul_dtype):
            indices = list(shared)[:: -(-len(shared) // _PRECISION_DOCUMENT_COUNT)]
            repeats = {index: {_PRECISION_KEY: _select_precision_windows(shared[index])} for index in indices}
        precise_rows = runner.extract_features(_flatten(repeats), torch.float32) if repeats else {}
        are_passes_costly = runner.model.is_sharded or runner.model.device.type != "cpu"
        checks = self._build_check_windows(search.plan_first_checks(runner.counter.total, are_passes_costly))
        windows = _flatten({index: {-1: shared[index]} | checks.get(index, {}) for index in shared})
        check_rows = {}
        for index, table in runner.extract_features(windows, self._matmul_dtype).items():
            length = len(self._documents[index].ids)
            self._tables[index], check_rows[index] = table[:length], table[length:]
        search.scales |= self._gather(lambda: self._fit(list(self._tables)))
        displacements = self._gather(lambda: self._measure_displacements((checks, check_rows), (repeats, precise_rows)))
        precision_displacements = [displacements[index].pop(_PRECISION_KEY) for index in repeats]
        search.record_displacements({index: displacements[index] for index in checks})
        return max(precision_displacements, default=None)

    def _run_checks(self, strides: Mapping[int, list[int]]) -> None:
        checks = self._build_check_windows(strides)
        rows = self._runner.extract_features(_flatten(checks), self._matmul_dtype)
        self._search.record_displacements(self._gather(lambda: self._measure_displacements((checks, rows))))

    def _add_windows(self, old_strides: Mapping[int, int]) -> None:
        added = {}
        for index, stride in old_strides.items():
            old_ends = {window.end for window in self._build_windows(index, stride)}
            added[index] = [window for window in self._build_windows(index) if window.end not in old_ends]
        rows = self._runner.extract_features([w for windows in added.values() for w in windows], self._matmul_dtype)

        def update_and_fit() -> dict[int, float]:
            indices = list(rows)
            for index in indices:
                self._tables[index].index_copy_(0, self._upload_positions(added[index]), rows.pop(index))
            return self._fit(indices)

        self._search.scales |= self._gather(update_and_fit)

    def _fit(self, indices: Sequence[int]) -> dict[int, float]:
        """Fit those documents from their tables, and return their distance scales."""
        head, documents = self._runner.head, [self._documents[index] for index in indices]
        for index in indices:
            self._trajectories.pop(index, None)  # frees the old states before the new ones are allocated
        features = [LogitFeatures.unpack(self._tables[index], head.hidden_size) for index in indices]
        positions = [document.distinct_positions for document in documents]
        trajectories = fit_trajectories(documents, list(map(head.compute_states, features)), features, positions)
        self._trajectories.update(zip(indices, trajectories, strict=True))
        return {index: get_distance_scale(self._trajectories[index].fit) for index in indices}

    def _measure_displacements(
        self, *comparisons: tuple[Mapping[int, Mapping[int, list[Window]]], Mapping[int, Tensor]]
    ) -> _Displacements:
        """Return the median distance between stored states and new ones, from pairs of windows and their features."""
        head, keys, medians = self._runner.head, [], []
        for checks, rows in comparisons:
            for index in checks.keys() & rows.keys():
                stored = self._tables[index][self._upload_positions(_flatten({index: checks[index]}))]
                features = LogitFeatures.unpack(torch.cat([stored, rows[index]]), head.hidden_size)
                distances = torch.sub(*head.compute_states(features).chunk(2)).norm(dim=1)
                keys += [(index, stride) for stride in checks[index]]
                medians.append(distances.view(len(checks[index]), -1).median(1).values)
        displacements: _Displacements = {}
        values = (value for part in copy_to_host(medians) for value in part.tolist())
        for (index, stride), value in zip(keys, values, strict=True):
            displacements.setdefault(index, {})[stride] = value
        return displacements

    def _build_windows(self, index: int, stride: int | None = None) -> list[Window]:
        document = self._documents[index]
        return build_windows(index, len(document.ids), document.span, stride or self._search.strides[index])

    def _build_check_windows(self, strides: Mapping[int, list[int]]) -> dict[int, dict[int, list[Window]]]:
        checks = {}
        for index, checked_strides in strides.items():
            shared, stride = self._build_windows(index), self._search.strides[index]
            checks[index] = {checked: build_check_windows(shared, stride, checked) for checked in checked_strides}
        return checks

    def _upload_positions(self, windows: Sequence[Window]) -> Tensor:
        return upload_indices([find_output_positions(windows)], self._runner.model.device)[0]

    def _gather[T](self, function: Callable[[], dict[int, T]]) -> dict[int, T]:
        return {key: value for part in self._runner.model.distributed.gather(function) for key, value in part.items()}


def _flatten(checks: Mapping[int, Mapping[int, list[Window]]]) -> list[Window]:
    return [window for by_stride in checks.values() for windows in by_stride.values() for window in windows]


def _select_precision_windows(windows: Sequence[Window]) -> list[Window]:
    """Return the first window's later positions, and if those are few, windows spread over the rest."""
    first, *rest = windows
    output_count = min(2 * _PRECISION_POSITION_COUNT, -(-first.output_count // 2))
    count = min(len(rest), -((output_count - _PRECISION_POSITION_COUNT) // rest[0].output_count)) if rest else 0
    return [replace(first, output_count=output_count), *(rest[index * len(rest) // count] for index in range(count))]
