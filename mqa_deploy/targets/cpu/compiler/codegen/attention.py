"""The attention kernel. A unit of its work is one block of one group's queries, against all of that group's keys.

The scores are held as [keys, queries], one query to a lane, so that the softmax never adds across a vector. Tokens are
found through tables of addresses, which is why windows, heads, padding and rolls cost nothing.
"""

import math

import numpy as np

from mqa_deploy.targets.cpu.compiler.codegen.finish import Sums, finish
from mqa_deploy.targets.cpu.compiler.codegen.functions import power_of_two
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode
from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, POINTER, Value, Variable, joined, vector
from mqa_deploy.targets.cpu.compiler.layout import QUERY_BLOCK
from mqa_deploy.targets.cpu.compiler.program import Attend

BLOCK, BLOCK_BYTES = vector(FLOAT, QUERY_BLOCK), 4 * QUERY_BLOCK
MAX_KEYS_AT_ONCE = 10
QUERIES_AT_ONCE = 4
# The values of this many keys stay in the first-level cache while all of a block's queries use them.
KEYS_IN_CACHE = 50
# The scores are scaled by this, so that the softmax takes powers of two.
LOG2_E = math.log2(math.e)


def write_attention(code: KernelCode, step: Attend) -> None:
    _Attention(code, step).write()


class _Attention:
    def __init__(self, code: KernelCode, step: Attend) -> None:
        self._code, self._step = code, step
        self._key_count, self._query_count = code.argument("key_count"), code.argument("query_count")
        blocks = (self._query_count + (QUERY_BLOCK - 1)) // QUERY_BLOCK
        self._group, self._first_query = code.unit // blocks, code.unit % blocks * QUERY_BLOCK
        self._count = (self._query_count - self._first_query).min(QUERY_BLOCK)
        self._queries = code.scratch(step.key_width * BLOCK_BYTES)
        self._inverse_totals = code.scratch(BLOCK_BYTES)
        self._results = Sums(code.scratch(step.value_width * BLOCK_BYTES), step.value_width, step.value_width)
        self._scores = code.scratch(0)  # last, since the plan adds the room that this canvas's keys need

    def write(self) -> None:
        self._transpose_queries()
        self._score()
        for index in range(len(self._step.biases)):
            self._add_bias(index)
        self._exponentiate()
        self._weigh_values()
        finish(self._code, self._step, self._results, self._count, self._query_token)

    def _query_token(self, table: str, index: Value) -> Value:
        return self._token(table, self._query_count, self._first_query + index)

    def _token(self, table: str, count: Value, index: Value) -> Value:
        entries = self._code.argument(table, POINTER).at(self._group * (count + QUERY_BLOCK) * 8)
        return self._code.memory.at(entries.entry(index))

    def _transpose_queries(self) -> None:
        code = self._code
        with code.loop(QUERY_BLOCK, 4) as first:
            queries = [self._query_token("queries", first + index) for index in range(4)]
            for feature, count in code.chunks(self._step.key_width, 4):
                square = joined([query.at(feature * 4).load(vector(FLOAT, count)) for query in queries])
                square = square * (self._step.scale * LOG2_E)
                for column in range(count):
                    place = self._queries.at((feature + column) * BLOCK_BYTES + first * 4)
                    place.store(square.take(range(column, square.lanes, count)))

    def _score(self) -> None:
        code = self._code
        at_once = min(code.isa.accumulators * code.isa.lanes // QUERY_BLOCK, MAX_KEYS_AT_ONCE)
        with code.loop(self._key_count, at_once) as first:
            keys = [self._token("keys", self._key_count, first + index) for index in range(at_once)]
            totals = [Variable(code.number(BLOCK, 0)) for _ in keys]
            with code.loop(self._step.key_width) as feature:
                queries = self._queries.at(feature * BLOCK_BYTES).load(BLOCK)
                for key, total in zip(keys, totals, strict=True):
                    total.value = key.at(feature * 4).load(FLOAT).splat(QUERY_BLOCK).times_plus(queries, total.value)
            for index, total in enumerate(totals):
                self._scores.at((first + index) * BLOCK_BYTES).store(total.value)

    def _add_bias(self, index: int) -> None:
        code, factor = self._code, self._step.biases[index].factor * LOG2_E
        groups, queries, keys = (
            code.argument(f"bias{index}.{axis}", POINTER) for axis in ("groups", "queries", "keys")
        )
        of_group = code.memory.at(groups.entry(self._group))
        with code.loop(QUERY_BLOCK, 4) as first:
            rows = [of_group.at(queries.entry(self._first_query + first + query)) for query in range(4)]
            with code.loop(self._key_count) as key:
                offset = keys.entry(key)
                bias = joined([row.at(offset).load(vector(FLOAT, 1)) for row in rows])
                place = self._scores.at(key * BLOCK_BYTES + first * 4)
                # A mask's lowest float must stay finite when it is scaled.
                place.store(bias.times_plus(factor, place.load(bias.type)).max(float(np.finfo(np.float32).min)))

    def _exponentiate(self) -> None:
        code = self._code
        highest, total = Variable(code.number(BLOCK, -np.inf)), Variable(code.number(BLOCK, 0))
        with code.loop(self._key_count) as key:
            highest.value = highest.value.max(self._scores.at(key * BLOCK_BYTES).load(BLOCK))
        with code.loop(self._key_count) as key:
            place = self._scores.at(key * BLOCK_BYTES)
            weights = power_of_two(place.load(BLOCK) - highest.value)
            place.store(weights)
            total.value = total.value + weights
        self._inverse_totals.store(1 / total.value)

    def _weigh_values(self) -> None:
        code, width = self._code, self._step.value_width
        for start, count in code.chunks(QUERY_BLOCK * width, code.isa.lanes):
            self._results.start.at(start * 4).store(code.number(vector(FLOAT, count), 0))
        vectors = 4 if code.isa.accumulators >= 4 * QUERIES_AT_ONCE else 2
        with code.loop(self._key_count, KEYS_IN_CACHE) as first_key:
            for feature, count in code.chunks(width, vectors * code.isa.lanes):
                with code.loop(self._count, QUERIES_AT_ONCE) as first_query:
                    self._add_values(first_key, first_query, feature, count)

    def _add_values(self, first_key: Value, first_query: Value, feature: Value, count: int) -> None:
        """What some keys add to `count` features of a few queries' results."""
        code, type = self._code, vector(FLOAT, count)
        totals = [Variable(code.number(type, 0)) for _ in range(QUERIES_AT_ONCE)]
        with code.loop((self._key_count - first_key).min(KEYS_IN_CACHE)) as index:
            values = self._token("values", self._key_count, first_key + index).at(feature * 4).load(type)
            weights = self._scores.at((first_key + index) * BLOCK_BYTES + first_query * 4)
            for query, total in enumerate(totals):
                total.value = weights.at(query * 4).load(FLOAT).splat(count).times_plus(values, total.value)
        for query, total in enumerate(totals):
            inverse = self._inverse_totals.at((first_query + query) * 4).load(FLOAT).splat(count)
            result = self._results.start.at(((first_query + query) * self._step.value_width + feature) * 4)
            result.store(total.value.times_plus(inverse, result.load(type)))
