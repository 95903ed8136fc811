"""The kernel for a few rows, as in decoding. They would leave most lanes idle, so its vectors run along the keys.

The keys and the values are read as vectors, where they lie. Nothing is packed or transposed.
"""

from math import inf
from operator import add

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr

from tunespace.kit import ir
from tunespace_attention.cpu.config import AttentionConfig
from tunespace_attention.cpu.seen_keys import SeenKeys
from tunespace_attention.cpu.task import Task, flat, offset_in
from tunespace_attention.cpu.tiles import Matrix, multiply
from tunespace_attention.cpu.vectors import (
    Index,
    Register,
    across_lanes,
    element,
    fill,
    in_pieces,
    load,
    pieces,
    registers,
    repeated,
    scratch,
    store,
    sums_of,
)
from tunespace_attention.cpu.weights import LOWEST, weight_of


class KeyLanes:
    """Writes the code of one task."""

    def __init__(self, config: AttentionConfig, task: Task) -> None:
        self.config, self.task, self.problem = config, task, config.problem
        self.lanes, self.rows = task.lanes, task.rows
        if self.problem.key.extent < self.lanes:
            raise ValueError("lanes along the keys need a whole vector of keys")
        self.depth, self.columns, self.keys = (
            self.problem.depth.extent,
            self.problem.column.extent,
            config.keys_in_block,
        )
        # The first index of these buffers is the row.
        self.queries, self.scores, self.sums = (scratch(self.rows * n) for n in (self.depth, self.keys, self.columns))
        # A row has a whole vector in each of these. The lanes of its total are added up at the very end.
        self.peaks, self.totals, self.corrections = (scratch(self.rows * self.lanes) for _ in range(3))
        self.seen = SeenKeys(task)

    def write(self) -> None:
        task, lanes = self.task, self.lanes
        task.copy_queries(self.queries, self.depth)
        fill(self.sums, self.rows * self.columns // lanes, lanes, 0)
        fill(self.totals, self.rows, lanes, 0)
        fill(self.peaks, self.rows, lanes, LOWEST)
        self.seen.find()
        with self.seen.blocks(self.keys) as (first_key, count):
            self._multiply_keys(first_key, count)
            if not self.problem.score.same_as(self.problem.product):
                task.score_along_keys(self.scores, self.keys, first_key, count)
            self._hide_padding(first_key, count)
            with T.serial(self.rows) as row:
                self._weigh(row, first_key, count)
            self._add_values(first_key, count)
        with T.serial(self.rows) as row:
            store(self.totals, row * lanes, across_lanes(load(self.totals, row * lanes, lanes), lanes, add), lanes)
        task.write_results(self.sums, self.columns, self.totals, lanes)

    def _multiply_keys(self, first_key: Expr, count: Expr) -> None:
        """Fill `scores` with products, a vector of keys at a time."""
        problem, lanes = self.problem, self.lanes
        is_transposed = problem.k.layout[problem.depth] != 1
        with T.serial(pieces(count, lanes)) as vector:
            # A vector that would run past the last key moves back. Its products then move to their own lanes.
            wanted = first_key + vector * lanes
            key = T.Bind(tirx.min(wanted, problem.key.extent - lanes))
            start = offset_in(problem.k, self.task.batch | {problem.key.var: key})
            (self._products_of_columns if is_transposed else self._products_of_rows)(start, vector * lanes)
            with ir.where([key < wanted]), T.serial(self.rows) as row, T.serial(problem.key.extent - wanted) as lane:
                at = row * self.keys + vector * lanes + lane
                T.buffer_store(self.scores, element(self.scores, at + wanted - key), [at])

    def _products_of_rows(self, start: Expr, step: Expr) -> None:
        """For keys whose own elements are contiguous: one sum of vectors for each key, then added across its lanes."""
        lanes, keys, stride = self.lanes, flat(self.problem.k), self.problem.k.layout[self.problem.key]
        with T.serial(self.rows) as row:
            sums = registers(lanes, lanes, 0)
            with T.serial(self.depth // lanes) as piece:
                query = T.Bind(load(self.queries, row * self.depth + piece * lanes, lanes))
                for i in range(lanes):
                    key = load(keys, start + i * stride + piece * lanes, lanes)
                    sums[i].set(query * key + sums[i].value)
            store(self.scores, row * self.keys + step, sums_of([each.value for each in sums]), lanes)

    def _products_of_columns(self, start: Expr, step: Expr) -> None:
        """For transposed keys, where one element of neighbouring keys is contiguous."""
        keys = Matrix(flat(self.problem.k), start, self.problem.k.layout[self.problem.depth])
        queries = Matrix(self.queries, 0, 1, self.depth)
        for row, _, products in multiply(queries, keys, self.depth, (self.rows, 1), self.lanes):
            store(self.scores, row * self.keys + step, products, self.lanes)

    def _hide_padding(self, first_key: Expr, count: Expr) -> None:
        if self.problem.mask.keys is not None:
            with T.serial(count) as step, ir.where([tirx.Not(self.seen.shows(first_key + step))]):
                for row in range(self.rows):
                    T.buffer_store(self.scores, tirx.const(-inf, "float32"), [row * self.keys + step])

    def _weigh(self, row: Expr, first_key: Expr, count: Expr) -> None:
        """Hide the keys outside a row's bounds, turn its scores into weights, and update its maximum and total."""
        lanes, scale, own = self.lanes, self.problem.scale, row * self.lanes
        first = T.Bind(repeated(element(self.seen.firsts, row) - first_key, lanes))
        end = T.Bind(repeated(tirx.min(element(self.seen.ends, row) - first_key, count), lanes))
        highest = Register(repeated(LOWEST, lanes))
        with T.serial(pieces(count, lanes)) as vector:
            steps, at = tirx.Ramp(vector * lanes, 1, lanes), row * self.keys + vector * lanes
            is_seen = tirx.And(first <= steps, steps < end)
            score = T.Bind(tirx.Select(is_seen, load(self.scores, at, lanes), repeated(-inf, lanes)))
            store(self.scores, at, score, lanes)
            highest.set(tirx.max(highest.value, score))
        earlier = T.Bind(load(self.peaks, own, lanes))
        peak = across_lanes(tirx.max(earlier, highest.value), lanes, tirx.max)
        added = Register(repeated(0, lanes))
        with T.serial(pieces(count, lanes)) as vector:
            at = row * self.keys + vector * lanes
            store(self.scores, at, weight := weight_of(load(self.scores, at, lanes), peak, scale, lanes), lanes)
            added.set(added.value + weight)
        correction = weight_of(earlier, peak, scale, lanes)
        store(self.totals, own, load(self.totals, own, lanes) * correction + added.value, lanes)
        store(self.corrections, own, correction, lanes)
        store(self.peaks, own, peak, lanes)

    def _add_values(self, first_key: Expr, count: Expr) -> None:
        problem, v, lanes = self.problem, self.problem.v, self.lanes
        buffer, weights = flat(v), Matrix(self.scores, 0, 1, self.keys)

        def tile(column: Index, width: int) -> None:
            start = offset_in(v, self.task.batch | {problem.key.var: first_key, problem.column.var: column})
            values = Matrix(buffer, start, v.layout[problem.key])
            for row, j, added in multiply(weights, values, count, (self.rows, width // lanes), lanes):
                at, correction = row * self.columns + column + j * lanes, load(self.corrections, row * lanes, lanes)
                store(self.sums, at, load(self.sums, at, lanes) * correction + added, lanes)

        in_pieces(self.columns, self.config.vectors * lanes, tile)
