"""The one attention, forward and backward. A task is one head of one segment, so there is no padding and no mask.

Each lane of a vector holds one query, and scores are [keys, lanes]. So the softmax needs no sum across lanes, and only
one vector's worth of queries has scores at a time. The backward pass computes them again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from pipetune.backends.cpu.arrays import CACHE_LINE, FLOAT_BYTES
from pipetune.backends.cpu.kernels.compiling import Arguments, Integers, Real
from pipetune.backends.cpu.kernels.epilogue import finish
from pipetune.backends.cpu.kernels.functions import DropoutMask, exp_of_negative
from pipetune.backends.cpu.kernels.language import INT32, Code, Matrix, Value, Variable
from pipetune.backends.cpu.kernels.packing import SPARE_ROWS, pack
from pipetune.backends.cpu.kernels.steps import WorkItem
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import FLOAT32, Format
from pipetune.utilities.arithmetic import round_up

_MOST_PREFETCHED = 128  # rows
_MASKED = -1e30
_MATRICES = 6  # in scratch memory: so many with a row for each key, so many of scores, and so many for the queries


class SegmentRows(NamedTuple):
    """A segment's queries and keys, as rows of their matrices. The queries are the last of the keys' tokens."""

    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    # Where its first score is in an array [rows, heads, queries, keys], and that array's strides, for dropout.
    first_score: Any
    scores_per_head: Any
    scores_per_query: Any


class Variant(NamedTuple):
    """What is compiled into an attention kernel."""

    form: Format
    head_width: int
    is_limited: bool  # whether a query sees only the keys within some offsets
    terms: int  # of relative positions: none, one for each query and bucket, or also one for each key and bucket
    has_dropout: bool

    def padded_width(self, target: Target) -> int:
        return round_up(self.head_width, min(target.tile_columns, round_up(self.head_width, target.lanes)))

    def scratch_bytes(self, target: Target, most_keys: int) -> int:
        floats_per_row = self.padded_width(target) + target.lanes
        return _MATRICES * (most_keys + self.padded_width(target) + 3 * SPARE_ROWS) * floats_per_row * FLOAT_BYTES


class _Head:
    """One task, and what both passes do with it. It reads the arguments that they share, as `Recorder` lists them."""

    def __init__(self, code: Code, task: WorkItem, arguments: Arguments, variant: Variant) -> None:
        self.code = code
        self.variant = variant
        self.width = variant.padded_width(code.target)
        self._free = task.scratch
        spans = arguments.read(Integers)
        heads = arguments.read(Value)
        self.number = task.number % heads
        self.column = self.number * variant.head_width
        words = spans + task.number // heads * len(SegmentRows._fields)
        self.span = span = SegmentRows(*(words[index] for index in range(len(SegmentRows._fields))))
        self.queries = arguments.read(Matrix).corner(span.first_query, self.column)
        self.keys = arguments.read(Matrix).corner(span.first_key, self.column)
        self.values = arguments.read(Matrix).corner(span.first_key, self.column)
        self.scale = arguments.read(Real)
        self._before = arguments.read(Value)
        self._after = arguments.read(Value)
        self._mask = DropoutMask(code, arguments) if variant.has_dropout else None
        if variant.terms:
            self._buckets = arguments.read(Integers)
            self._reach = arguments.read(Value)
            self.bucket_count = arguments.read(Value)
        self._terms = self.read_terms(arguments)
        self.prefetch(self.queries, span.queries)
        self.prefetch(self.keys, span.keys)
        self.prefetch(self.values, span.keys)
        self._packed_keys = self.packed(self.keys, variant.head_width, span.keys, from_rows=True, to_rows=True)

    def prefetch(self, matrix: Matrix, rows: Value) -> None:
        """Fetches this head's part of a matrix. Its short, distant rows defeat the CPU's own prefetching."""
        with self.code.loop(0, self.code.minimum(rows, _MOST_PREFETCHED)) as row:
            for column in range(0, self.variant.head_width, CACHE_LINE // FLOAT_BYTES):
                matrix.at(row, column).prefetch()

    def read_terms(self, arguments: Arguments) -> list[Matrix]:
        """Reads matrices [tokens, heads x buckets], and returns this task's part of each."""
        first_rows = [self.span.first_query, self.span.first_key][: self.variant.terms]
        return [arguments.read(Matrix).corner(row, self.number * self.bucket_count) for row in first_rows]

    def allocate(self, rows: Any, stride: int) -> Matrix:
        matrix = Matrix(self._free, stride)
        self._free += (rows + SPARE_ROWS) * stride
        return matrix

    def packed(self, source: Matrix, depth: Any, count: Any, *, from_rows: bool, to_rows: bool) -> Matrix:
        """Packs [tokens, head width]. Where that transposes it, the tokens are one vector's worth."""
        if from_rows == to_rows:
            out = self.allocate(count if from_rows else depth, self.width)
        else:
            out = self.allocate(depth, self.code.target.lanes)
        pack(self.code, self.variant.form, source, depth, count, out, from_rows=from_rows, to_rows=to_rows)
        return out

    def multiply(self, a: Matrix, rows: Any, b: Matrix, depth: Any, out: Matrix, *, adds: bool = False) -> None:
        """Writes or adds a @ b to `out`, which is a whole scratch matrix. `a` with a stride of 1 is transposed."""
        code = self.code
        lanes = code.target.lanes
        vectors = min(out.stride // lanes, code.target.tile_vectors)
        height = 4 if vectors > code.target.tile_vectors // 2 else 8
        with code.loop(0, rows, height) as row, code.loop(0, out.stride, vectors * lanes) as column:
            tile = self.variant.form.tile(code, height, vectors)
            if adds:
                tile.load(out.corner(row, column))
            with code.loop(0, self.variant.form.words(depth)) as word:
                tile.add(a.corner(row), height, b.corner(0, column), word, lanes if a.stride == 1 else 1)
            tile.store(out.corner(row, column))

    def begin_block(self, first: Value) -> None:
        """Moves to the queries from `first` on, and finds the keys that any of them sees."""
        code = self.code
        self.first = first
        self.count = code.minimum(self.span.queries - first, code.target.lanes)
        self.position = first + self.span.keys - self.span.queries  # of the first of them, among the keys
        self.low = code.integer(0)
        self.seen = self.span.keys
        if self.variant.is_limited:
            self.low = code.maximum(self.position - self._before, 0) // 2 * 2  # a word may hold two keys
            self.seen = code.minimum(self.position + self.count + self._after, self.span.keys) - self.low

    def against_queries(self, packed_keys: Matrix, queries: Matrix) -> Matrix:
        """Returns the products [keys seen, lanes] of a vector for each key with one for each query."""
        head_width = self.variant.head_width
        transposed = self.packed(queries.corner(self.first), head_width, self.count, from_rows=True, to_rows=False)
        products = self.allocate(self.seen, self.code.target.lanes)
        self.multiply(packed_keys.corner(self.low), self.seen, transposed, head_width, products)
        return products

    def with_terms(self, scores: Matrix, terms: list[Matrix], *, backward: bool) -> None:
        """Adds to each score the terms of its offset's bucket, or if `backward` adds it to those."""
        code = self.code
        with code.loop(0, self.count) as lane, code.loop(0, self.seen) as key:
            offset = self.low + key - self.position - lane
            bucket = self._buckets[code.minimum(code.maximum(offset + self._reach, 0), 2 * self._reach)]
            score = scores.at(key, lane)
            for matrix, row in zip(terms, (self.first + lane, self.low + key)):
                term = matrix.at(row, bucket)
                (term if backward else score)[0] = term[0] + score[0]

    def exponentials(self) -> tuple[Matrix, Value]:
        """Returns the softmax of the block's scores, as its numerators and the inverse of their sum."""
        code = self.code
        scores = self.against_queries(self._packed_keys, self.queries)
        if self._terms:
            self.with_terms(scores, self._terms, backward=False)
        highest = Variable(code.filled(_MASKED))
        with code.loop(0, self.seen) as key:
            if self.variant.is_limited:
                behind = code.lane_numbers(self.position - self.low - key)
                is_seen = (behind <= self._before.cast("trunc", INT32)) & (
                    0 - behind <= self._after.cast("trunc", INT32)
                )
                scores.at(key)[0] = code.where(is_seen, scores.at(key).vector(0), _MASKED)
            highest.value = code.maximum(highest.value, scores.at(key).vector(0))
        total = Variable(code.filled(0))
        with code.loop(0, self.seen) as key:
            scores.at(key)[0] = weight = exp_of_negative(code, (scores.at(key).vector(0) - highest.value) * self.scale)
            total.value += weight
        return scores, 1 / total.value

    def dropped(self, probabilities: Value, key: Value) -> Value:
        if self._mask is None:
            return probabilities
        span = self.span
        first = (span.first_score + self.number * span.scores_per_head + self.low + key).cast("trunc", INT32)
        indices = self.code.lane_numbers(self.first) * span.scores_per_query.cast("trunc", INT32) + first
        return self._mask.apply(probabilities, indices)

    def weighted_sum(self, weights: Matrix, packed: Matrix, epilogue: Any) -> None:
        """Finishes the block's rows of a result: each query's sum of a vector for each key, by `weights`."""
        form = self.variant.form
        lanes = self.code.target.lanes
        if form != FLOAT32:
            pack(self.code, form, weights, self.seen, lanes, weights, from_rows=False, to_rows=False)
        out = self.allocate(lanes, self.width)
        self.multiply(Matrix(weights.start, 1), self.count, packed.corner(self.low // form.per_word), self.seen, out)
        row = self.span.first_query + self.first
        finish(self.code, epilogue, out, row, self.count, self.column, self.variant.head_width)

    def add_for_keys(self, weights: Matrix, queries: Matrix, totals: Matrix) -> None:
        """Adds to each key's total the sum of a vector for each of the block's queries, by `weights`."""
        form = self.variant.form
        if form != FLOAT32:
            source = weights
            weights = self.allocate(self.seen, weights.stride)
            pack(self.code, form, source, weights.stride, self.seen + SPARE_ROWS, weights, from_rows=True, to_rows=True)
        packed = self.packed(
            queries.corner(self.first), self.count, self.variant.head_width, from_rows=False, to_rows=False
        )
        self.multiply(weights, self.seen, packed, self.count, totals.corner(self.low), adds=True)


def _clear(code: Code, matrix: Matrix, rows: Any, width: Any) -> None:
    with code.loop(0, rows) as row:
        for column, lanes in code.vectors(width):
            matrix.at(row).store(column, code.filled(0), lanes)


def attend(code: Code, task: WorkItem, arguments: Arguments, *, variant: Variant) -> None:
    head = _Head(code, task, arguments, variant)
    epilogue = arguments.read(Integers)
    values = head.packed(head.values, head.span.keys, variant.head_width, from_rows=False, to_rows=False)
    with code.loop(0, head.span.queries, code.target.lanes) as first:
        head.begin_block(first)
        weights, inverse = head.exponentials()
        with code.loop(0, head.seen) as key:
            weights.at(key)[0] = head.dropped(weights.at(key).vector(0) * inverse, key)
        head.weighted_sum(weights, values, epilogue)


def attend_backward(code: Code, task: WorkItem, arguments: Arguments, *, variant: Variant) -> None:
    head = _Head(code, task, arguments, variant)
    span = head.span
    upstream = arguments.read(Matrix).corner(span.first_query, head.column)
    head.prefetch(upstream, span.queries)
    term_gradients = head.read_terms(arguments)
    query_epilogue, *key_epilogues = (arguments.read(Integers) for _ in range(3))
    keys = head.packed(head.keys, span.keys, variant.head_width, from_rows=False, to_rows=False)
    values = head.packed(head.values, variant.head_width, span.keys, from_rows=True, to_rows=True)
    key_gradients, value_gradients = totals = [head.allocate(span.keys, head.width) for _ in key_epilogues]
    for total in totals:
        _clear(code, total, span.keys + SPARE_ROWS, head.width)
    for gradient, rows in zip(term_gradients, (span.queries, span.keys)):
        _clear(code, gradient, rows, head.bucket_count)

    with code.loop(0, span.queries, code.target.lanes) as first:
        head.begin_block(first)
        weights, inverse = head.exponentials()
        gradients = head.against_queries(values, upstream)  # of the weights, and then of the scores
        kept = head.allocate(head.seen, code.target.lanes)
        mean = Variable(code.filled(0))
        with code.loop(0, head.seen) as key:
            kept.at(key)[0] = probabilities = head.dropped(weights.at(key).vector(0) * inverse, key)
            gradients.at(key)[0] = product = probabilities * gradients.at(key).vector(0)
            mean.value += product
        with code.loop(0, head.seen) as key:
            shift = weights.at(key).vector(0) * (inverse * mean.value)
            gradients.at(key)[0] = (gradients.at(key).vector(0) - shift) * head.scale
        with code.loop(head.seen, head.seen + SPARE_ROWS) as key:  # whole tiles add these rows to the totals too
            kept.at(key)[0] = gradients.at(key)[0] = code.filled(0)
        if term_gradients:
            head.with_terms(gradients, term_gradients, backward=True)
        head.add_for_keys(kept, upstream, value_gradients)
        head.add_for_keys(gradients, head.queries, key_gradients)
        head.weighted_sum(gradients, keys, query_epilogue)

    for total, epilogue in zip(totals, key_epilogues):
        finish(code, epilogue, total, span.first_key, span.keys, head.column, variant.head_width)
