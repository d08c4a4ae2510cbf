"""An engine whose model has Mamba or sliding-window layers beside full attention.

All layers draw on one pool of blocks. routing/checkpoints.py says where the others keep their state.
"""

from collections.abc import Sequence

from router.lab.engine.scheduler import Engine, EngineSpec, Layout, Request, Step

LAYOUTS = {
    "full": None,
    "gemma": Layout(groups=5, window_tokens=1024),
    "gpt-oss": Layout(groups=1, window_tokens=128),
    "qwen": Layout(groups=3, least_block_tokens=512),
}


def engine_for(spec: EngineSpec) -> Engine:
    return HybridEngine(spec, spec.layout) if spec.layout else Engine(spec)


class HybridEngine(Engine):
    def __init__(self, spec: EngineSpec, layout: Layout) -> None:
        super().__init__(spec)
        self._layout = layout
        self._window = max(1, -(-(layout.window_tokens - 1) // spec.block_tokens))  # in blocks
        self._checkpoints: dict[Request, list[int]] = {}  # the blocks that each holds

    def hit_blocks(self, blocks: Sequence[int]) -> int:
        cache = self.cache
        for end in range(cache.match(blocks), 0, -1):
            if cache.match([hash((0, blocks[end - 1]))]):
                checkpoint = self._checkpoint(blocks, end)
                if cache.match(checkpoint) == len(checkpoint):
                    return end
        return 0

    def _checkpoint(self, blocks: Sequence[int], end: int) -> list[int]:
        covered = blocks[max(0, end - self._window) : end]
        return [hash((group, block)) for block in covered for group in range(self._layout.groups)]

    def _working_blocks(self, request: Request, own: Sequence[int]) -> int:
        """A sliding window holds all of a step's tokens until the step ends, and Mamba one state."""
        spec, layout = self.spec, self._layout
        if not layout.window_tokens:
            return layout.groups
        new = len(own) - self.hit_blocks(own)
        beyond_checkpoint = min(new, spec.batch_tokens // spec.block_tokens) - self._window
        return layout.groups * (1 + max(0, beyond_checkpoint))

    def _take(self, request: Request, own: Sequence[int], hit: int) -> None:
        ends = hit, self.cache.match(own), (request.context - 1) // self.spec.block_tokens
        held = [block for end in ends for block in self._checkpoint(own, min(end, len(own)))]
        self._checkpoints[request] = held
        self.cache.take([*own, *held], request.private + request.working)

    def _start_decoding(self, request: Request, step: Step) -> None:
        self.cache.private -= request.working - self._layout.groups
        request.working = self._layout.groups
        super()._start_decoding(request, step)

    def _stop(self, request: Request) -> None:
        held, cache = self._checkpoints.pop(request), self.cache
        (cache.discard if request is self.prefilling else cache.free)(held)
        super()._stop(request)
        if not self._layout.window_tokens and request.generated and self.spec.caching:
            # Mamba keeps its state at the end of the answer too.
            end = min(len(request.blocks), (request.context - 1) // self.spec.block_tokens)
            cache.take(last := self._checkpoint(request.blocks, end), 0)
            cache.free(last)
