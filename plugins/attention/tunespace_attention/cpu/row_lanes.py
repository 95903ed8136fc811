"""The kernel for many rows. Each lane of a vector is one row, so scores and sums are held transposed.

The softmax then never looks across lanes, and only the queries are packed: both products repeat single elements of the
keys and the values over a vector, from wherever those lie.
"""

from math import inf

import tvm.tirx.script.builder as T
from tvm import tirx
from tvm.ir import Expr

from tunespace.kit import ir, smallest
from tunespace_attention.cpu.config import AttentionConfig
from tunespace_attention.cpu.prefetch import prefetch
from tunespace_attention.cpu.seen_keys import SeenKeys
from tunespace_attention.cpu.task import Task, flat, offset_in
from tunespace_attention.cpu.tiles import Matrix, multiply
from tunespace_attention.cpu.vectors import (
    Index,
    element,
    fill,
    in_pieces,
    lanes_from,
    load,
    pieces,
    registers,
    repeated,
    scratch,
    store,
    transpose,
)
from tunespace_attention.cpu.weights import LOWEST, weight_of


class RowLanes:
    """Writes the code of one task. Its rows fill whole vectors."""

    def __init__(self, config: AttentionConfig, task: Task, following: Task) -> None:
        self.config, self.problem, self.task, self.following = config, config.problem, task, following
        self.lanes, self.rows, self.vectors = task.lanes, task.rows, task.rows // task.lanes
        self.height = config.height_for(self.vectors)
        self.depth, self.columns, self.keys = (
            pieces(size, self.lanes) * self.lanes
            for size in (self.problem.depth.extent, self.problem.column.extent, config.keys_in_block)
        )
        # The last index of these buffers is the row.
        self.queries, self.scores, self.sums = (scratch(n * self.rows) for n in (self.depth, self.keys, self.columns))
        self.peaks, self.totals, self.corrections = (scratch(self.rows) for _ in range(3))
        self.upright = scratch(self.rows * max(self.depth, self.columns, self.keys * config.scores_by_row))
        """Holds queries, scores or sums while the row is their first index."""
        self.seen = SeenKeys(task)

    def write(self) -> None:
        task, seen, rows, lanes = self.task, self.seen, self.rows, self.lanes
        task.copy_queries(self.upright, self.depth)
        transpose(self.upright, self.queries, (rows, self.depth), (self.depth, rows), lanes)
        fill(self.sums, self.columns * self.vectors, lanes, 0)
        fill(self.totals, self.vectors, lanes, 0)
        fill(self.peaks, self.vectors, lanes, LOWEST)
        seen.find()
        with seen.blocks(self.config.keys_in_block) as (first_key, count):
            self._multiply_keys(first_key, count)
            self._score(first_key, count)
            self._hide(first_key, count)
            self._weigh(count)
            self._add_values(first_key, count)
        transpose(self.sums, self.upright, (self.columns, rows), (rows, self.columns), lanes)
        task.write_results(self.upright, self.columns, self.totals, 1)

    def _multiply_keys(self, first_key: Expr, count: Expr) -> None:
        """Fill `scores` with products. The last tile moves back to end with the block, and repeats some keys."""
        problem, k, keys = self.problem, self.problem.k, flat(self.problem.k)

        def tile(step: Expr, height: int) -> None:
            start = offset_in(k, self.task.batch | {problem.key.var: first_key + step})
            scalars = Matrix(keys, start, k.layout[problem.depth], k.layout[problem.key])
            shape, queries = (height, self.vectors), Matrix(self.queries, 0, self.rows)
            for i, j, product in multiply(scalars, queries, problem.depth.extent, shape, self.lanes):
                store(self.scores, (step + i) * self.rows + j * self.lanes, product, self.lanes)

        height, tiles_done = self.height, tirx.truncdiv(first_key - self.seen.by_any[0], self.height)
        with T.If(count >= height):
            with T.Then(), T.serial(pieces(count, height)) as index:
                step = T.Bind(tirx.min(index * height, count - height))
                self._prefetch(first_key + step, tiles_done + index)
                tile(step, height)
            with T.Else(), T.serial(count) as step:
                tile(step, 1)

    def _prefetch(self, key: Expr, tile: Expr) -> None:
        """Before each tile of products, ask for a few rows of this task's output and of the next task's queries.

        A batch's first strip also asks for the values of the tile's keys. The later strips find those in the cache.
        """
        problem, share = self.problem, pieces(self.rows, pieces(smallest(self.problem.key.extent), self.height))
        with T.serial(tirx.min(share, self.rows - tile * share)) as step:
            prefetch(problem.out, self.task.place_of(tile * share + step), problem.column)
            prefetch(problem.q, self.following.place_of(tile * share + step), problem.depth)
        with ir.where([tirx.EQ(self.task.first_row, 0)]), T.serial(self.height) as step:
            prefetch(problem.v, self.task.batch | {problem.key.var: key + step}, problem.column)

    def _score(self, first_key: Expr, count: Expr) -> None:
        """Turn the products into scores."""
        rows = self.rows
        if self.config.scores_by_row:  # such scores tend to read tensors along the keys, which needs those in the lanes
            transpose(self.scores, self.upright, (count, rows), (rows, self.keys), self.lanes)
            self.task.score_along_keys(self.upright, self.keys, first_key, count)
            transpose(self.upright, self.scores, (rows, count), (self.keys, rows), self.lanes)
        elif not self.problem.score.same_as(self.problem.product):
            with T.serial(count) as step, lanes_from(step * rows, rows) as index:
                score = self.task.score(self.task.batch, first_key + step, element(self.scores, index))
                T.buffer_store(self.scores, score, [index])

    def _hide(self, first_key: Expr, count: Expr) -> None:
        """Set the scores of the keys that a row does not see to minus infinity."""
        seen, lanes, hidden = self.seen, self.lanes, repeated(-inf, self.lanes)
        for first, end in ((first_key, seen.by_all[0]), (tirx.max(first_key, seen.by_all[1]), first_key + count)):
            with T.serial(tirx.min(end, first_key + count) - first) as step, T.serial(self.vectors) as j:
                key, at = repeated(first + step, lanes), (first + step - first_key) * self.rows + j * lanes
                is_seen = tirx.And(load(seen.firsts, j * lanes, lanes) <= key, key < load(seen.ends, j * lanes, lanes))
                store(self.scores, at, tirx.Select(is_seen, load(self.scores, at, lanes), hidden), lanes)
        if self.problem.mask.keys is not None:
            with T.serial(count) as step, ir.where([tirx.Not(seen.shows(first_key + step))]):
                for j in range(self.vectors):
                    store(self.scores, step * self.rows + j * lanes, hidden, lanes)

    def _weigh(self, count: Expr) -> None:
        """Turn the scores into weights, and work out by how much the earlier sums shrink under the new maximum."""
        lanes, scale = self.lanes, self.problem.scale
        highest = registers(self.vectors, lanes, LOWEST)
        with T.serial(count) as step:
            for j in range(self.vectors):
                score = load(self.scores, step * self.rows + j * lanes, lanes)
                highest[j].set(tirx.max(highest[j].value, score))
        earlier = [T.Bind(load(self.peaks, j * lanes, lanes)) for j in range(self.vectors)]
        peaks = [T.Bind(tirx.max(peak, highest[j].value)) for j, peak in enumerate(earlier)]
        added = registers(self.vectors, lanes, 0)
        with T.serial(count) as step:
            for j, peak in enumerate(peaks):
                at = step * self.rows + j * lanes
                store(self.scores, at, weight := weight_of(load(self.scores, at, lanes), peak, scale, lanes), lanes)
                added[j].set(added[j].value + weight)
        for j, peak in enumerate(peaks):
            correction = weight_of(earlier[j], peak, scale, lanes)
            store(self.totals, j * lanes, load(self.totals, j * lanes, lanes) * correction + added[j].value, lanes)
            store(self.corrections, j * lanes, correction, lanes)
            store(self.peaks, j * lanes, peak, lanes)

    def _add_values(self, first_key: Expr, count: Expr) -> None:
        problem, v, values, lanes = self.problem, self.problem.v, flat(self.problem.v), self.lanes

        def tile(column: Index, height: int) -> None:
            start = offset_in(v, self.task.batch | {problem.key.var: first_key, problem.column.var: column})
            scalars = Matrix(values, start, v.layout[problem.key], v.layout[problem.column])
            weights = Matrix(self.scores, 0, self.rows)
            for i, j, added in multiply(scalars, weights, count, (height, self.vectors), lanes):
                at, correction = (column + i) * self.rows + j * lanes, load(self.corrections, j * lanes, lanes)
                store(self.sums, at, load(self.sums, at, lanes) * correction + added, lanes)

        in_pieces(problem.column.extent, self.height, tile)
