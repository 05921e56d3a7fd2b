"""Random torch functions whose lengths are sums, products, quotients and remainders of dynamic sizes.

Sequences and images become tokens of shape (batch, length, channels), which feed attention, a product, a
reduction or a scan. Calls put the length just under, at and just over the edge of a tile, split or bucket.
"""

import bisect
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

TILE_EDGES = (1, 2, 16, 32, 64, 128)
KEY_EDGES = (*TILE_EDGES, 192, 256, 320, 384, 512, 1024, 2048)
ROW_EDGES = (*TILE_EDGES, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


def length(x):
    return x.shape[1]


def positions(x):
    return torch.arange(length(x), device=x.device)


def heads(x, count):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def prefixed(count):
    return lambda x: torch.cat([x.new_full((x.shape[0], count, x.shape[2]), 0.25), x], 1)


IMAGE_STEPS = {
    "max_pool(3, 2, 1)": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool(2, ceil_mode)": lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    "avg_pool(2)": lambda x: F.avg_pool2d(x, 2),
    "every other row": lambda x: x[:, :, ::2],
    "every third column": lambda x: x[..., ::3],
    "pad by 1": lambda x: F.pad(x, (1, 1, 1, 1)),
    "pad to windows of 4": lambda x: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "transpose": lambda x: x.mT,
}
TOKEN_STEPS = {
    "1 token before": prefixed(1),
    "77 tokens before": prefixed(77),
    "pad to 8": lambda x: F.pad(x, (0, 0, 0, -length(x) % 8)),
    "pad to 64 on the left": lambda x: F.pad(x, (0, 0, -length(x) % 64, 0)),
    "pad by 3": lambda x: F.pad(x, (0, 0, 1, 2)),
    "every other": lambda x: x[:, ::2],
    "every third from 1": lambda x: x[:, 1::3],
    "drop the last": lambda x: x[:, :-1],
    "first half": lambda x: x[:, : (length(x) + 1) // 2],
    "drop the remainder of 4": lambda x: x[:, length(x) % 4 :],
    "twice": lambda x: x.repeat(1, 2, 1),
    "pool": lambda x: F.max_pool1d(x.mT, 3, 2, 1).mT,
    "flip": lambda x: x.flip(1),
}
# Each takes the keys, and the positions of the queries as a column and of the keys as a row.
MASKS = {
    "causal from the end": lambda k, i, j: (j <= i + j.shape[0] - i.shape[0]) | (j == 0),
    "window": lambda k, i, j: (j <= i) & (j > i - 70) | (j == 0),
    "filled half": lambda k, i, j: (j <= length(k) // 2)[None],
    "left padding": lambda k, i, j: (j >= length(k) // 3)[None],
    "by value": lambda k, i, j: ((k[:, :, 0] > -0.5) | (j == 0))[:, None, None],
    "finite fill": lambda k, i, j: torch.where(j <= i + length(k) // 2, 0.0, -30000.0).to(k.dtype),
    "slope": lambda k, i, j: ((j - i) % 4 * -0.5).to(k.dtype),
}
PRODUCTS = {
    "over the length": lambda x, y: x.mT @ x.flip(2),
    "of two lengths": lambda x, y: x @ y.mT,
    "through a length": lambda x, y: (y @ x.mT).relu() @ x,
    "by a vector": lambda x, y: x[:, :, 0][:, None] @ x,
}
REDUCTIONS = {
    "sum": lambda x: x.sum(1),
    "sum of all": lambda x: x.sum(),
    "mean": lambda x: x.mean(1),
    "amax": lambda x: (x - positions(x)[:, None] % 3).amax(1),
    "argmax": lambda x: (x.float() + positions(x)[:, None] // 7).argmax(1),
    "argmin": lambda x: x.argmin(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1, torch.promote_types(x.dtype, torch.float32)),
    "variance": lambda x: x.var(1, correction=0),
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "over channels": lambda x: x.log_softmax(2),
}
SCANS = {
    "cumsum": lambda x: x.cumsum(1),
    "cumsum of all": lambda x: x.flatten().cumsum(0),
    "count": lambda x: (x > 0).cumsum(1),
    "cumprod": lambda x: torch.where(x < 0, -1.0, 1.0).cumprod(1),
}


@dataclass
class Tokens:
    """A function of the inputs, and the dynamic sizes that its length depends on."""

    of: Callable
    sizes: list[str]
    story: str

    def then(self, name, step):
        return Tokens(lambda inputs: step(self.of(inputs)), self.sizes, f"{self.story}, {name}")


class SizeGraph:
    """`tx.compile(case.function, case.example, dynamic_shapes=case.dynamic_shapes)` takes `case.call()`."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.dtype = draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        self.batch = draw.choice([1, 1, 1, 2, "batch"])
        self.axes = []  # For each input, the names of its sizes after the batch and besides the channels.
        self.edges = []  # Each stream of tokens, with the lengths to try it around.
        kind = draw.choice([self._attention] * 4 + [self._product, self._reduction] * 2 + [self._scan])
        name, consume = kind()
        streams = [tokens for tokens, _ in self.edges]
        self.story = f"{name}, in {self.dtype}, of " + " and ".join(f"({each.story})" for each in streams)
        self.function = lambda *inputs: consume(*(each.of(inputs) for each in streams))
        names = [name for axes in self.axes for name in axes]
        self.example = self._inputs(dict(zip(names, draw.sample(range(34, 60), len(names)))) | {"batch": 3})

    @property
    def dynamic_shapes(self):
        batch = {0: Dim.DYNAMIC} if self.batch == "batch" else {}
        each = (batch | dict.fromkeys([1] if len(axes) == 1 else [2, 3], Dim.DYNAMIC) for axes in self.axes)
        return {"inputs": tuple(each)}

    def call(self, draw):
        """Inputs that put each length near one of its edges."""
        sizes = {"batch": draw.choice([1, 2])}
        for tokens, edges in self.edges:
            sizes |= self._sizes_near(tokens, draw.choice(edges), draw)
        return self._inputs(sizes)

    def _sizes_near(self, tokens, edge, draw):
        def length_at(sizes):
            try:
                return length(tokens.of(self._inputs(sizes, torch.empty, channels=1, batch=1)))
            except RuntimeError:  # The map is smaller than a pool's window.
                return 0

        most = max(round(edge**0.5), 2)
        while True:
            free = draw.choice(tokens.sizes)
            sizes = {name: draw.choice([1, 2, 3, draw.randint(1, most)]) for name in tokens.sizes}
            if draw.random() < 0.2:  # The edge of a bucket is that of a size, and not of the length.
                sizes[free] = max(edge // max(sizes.values()), 1) + draw.randint(0, 1)
            else:
                top = 2
                while top < 64 * edge and length_at(sizes | {free: top}) <= edge:
                    top *= 2
                first = bisect.bisect(range(1, top), edge - 1, key=lambda n: length_at(sizes | {free: n})) + 1
                sizes[free] = max(first + draw.choice([-1, 0, 1, 1, draw.randint(2, 9)]), 1)
            if 0 < length_at(sizes) <= 2 * edge + 200:
                return sizes
            most += 1

    def _inputs(self, sizes, make=None, channels=None, batch=None):
        def values(shape):  # Quarters, so that sums and products are exact in any order.
            return (torch.randint(-4, 5, shape, generator=generator) / 4).to(self.dtype)

        generator = torch.Generator().manual_seed(sum(sizes.values()))
        batch, channels = batch or sizes.get(self.batch, self.batch), channels or self.channels
        extents = ([sizes.get(name, 1) for name in axes] for axes in self.axes)
        shapes = (
            (batch, *each, channels) if len(each) == 1 else (batch, channels, *each) for each in extents
        )
        return tuple(map(make or values, shapes))

    def _weight(self, *shape):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        return torch.randint(-2, 3, shape, generator=generator) / 2

    def _pick(self, table):
        return self.random.choice(list(table.items()))

    # Tokens

    def _source(self):
        number, is_image = len(self.axes), self.random.random() < 0.4
        sizes = [f"h{number}", f"w{number}"] if is_image else [f"n{number}"]
        self.axes.append(sizes)
        tokens = Tokens(lambda inputs: inputs[number], sizes, " x ".join(sizes))
        if not is_image:
            return tokens
        for _ in range(self.random.randint(0, 2)):
            tokens = tokens.then(*self._pick(IMAGE_STEPS))
        return tokens.then("flatten", lambda x: x.flatten(2).mT)

    def _stream(self, edges, most_steps=2):
        tokens = self._source()
        for _ in range(self.random.randint(len(tokens.sizes) == 1, most_steps)):
            if self.random.random() < 0.25 and len(tokens.sizes) < 3:
                tokens = self._joined(tokens, self._source())
            else:
                tokens = tokens.then(*self._pick(TOKEN_STEPS))
        self.edges.append((tokens, edges))

    @staticmethod
    def _joined(a, b):
        def both(inputs):
            return torch.cat([a.of(inputs), b.of(inputs)], 1)

        return Tokens(both, a.sizes + b.sizes, f"cat(({a.story}), ({b.story}))")

    # What the tokens feed

    def _attention(self):
        draw = self.random
        key_heads, group, width = draw.choice([1, 1, 2]), draw.choice([1, 1, 2]), draw.choice([8, 16, 40])
        self.channels = key_heads * width
        mask_name, mask = draw.choice(
            [("no mask", None), ("causal", None), self._pick(MASKS), self._pick(MASKS)]
        )
        source = draw.choice(["itself", "a stream", "1", "4", "20"])
        # The interpreter's time grows with queries times keys, so only few queries meet many keys.
        self._stream((*TILE_EDGES, 256) if source == "itself" else KEY_EDGES)
        if source == "a stream":
            self._stream((1, 16, 16, 32), most_steps=1)
        learnt = self._weight(1, int(source), self.channels) if source.isdigit() else None

        def attend(x, other=None):
            y = (
                learnt.to(x).expand(x.shape[0], -1, -1)
                if learnt is not None
                else x
                if other is None
                else other
            )
            q = heads(torch.cat([y, -y], 2) if group == 2 else y, key_heads * group)
            return F.scaled_dot_product_attention(
                q,
                heads(x, key_heads),
                heads(x.flip(2) + 1, key_heads),
                mask and mask(x, positions(y)[:, None], positions(x)),
                is_causal=mask_name == "causal",
                enable_gqa=group > 1,
            )

        return f"attention ({mask_name}; queries: {source}; {key_heads} x {group} heads of {width})", attend

    def _product(self):
        self.channels = self.random.choice([8, 16, 24])
        if self.random.random() < 0.6:
            name, product = self._pick(PRODUCTS)
            has_two = name in ("of two lengths", "through a length")
            self._stream((*TILE_EDGES, 256) if has_two else KEY_EDGES)
            if has_two:
                self._stream(TILE_EDGES[:-1], most_steps=1)
            return f"a product {name}", lambda x, y=None: product(x, y)
        # A deep product with a norm after it is split along K.
        copies = self.random.choice([1, 1, 1024 // self.channels])
        self._stream(TILE_EDGES if copies > 1 else KEY_EDGES[:-2])
        weight = self._weight(self.channels * copies, 20)
        return (
            f"a linear layer of depth {len(weight)} and a norm",
            lambda x: F.rms_norm(x.repeat(1, 1, copies) @ weight.to(x), (20,), eps=1.0),
        )

    def _reduction(self, table=REDUCTIONS):
        self.channels = self.random.choice([1, 1, 2, 3])
        name, reduce = self._pick(table)
        self._stream(ROW_EDGES if self.channels == 1 else ROW_EDGES[:-3], most_steps=3)
        return name, reduce

    def _scan(self):
        return self._reduction(SCANS)
