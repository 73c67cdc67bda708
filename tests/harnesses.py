"""Running one of the decoder's operations alone, on each back end that has kernels of its own."""

from itertools import pairwise, starmap
from typing import get_args

import numpy as np
from interpreter import Interpreter
from stand_ins import runnable

from moeedge.backends import Segment
from moeedge.backends.cpu import recorder as cpu
from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.packed_state import PackedState
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.cuda import recorder as cuda
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import add_kernels
from moeedge.backends.cuda.driver import DriverLauncher
from moeedge.backends.cuda.tape import Program, Tape
from moeedge.backends.cuda.workspace import Workspace
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.device import detect
from moeedge.device.memory import HostMemory
from moeedge.store.layout import file_layers
from moeedge.store.output import Output

CONTEXT = 512


def stored(manifest, read, folder):
    output = Output(folder)
    for layer in file_layers(manifest.spec):
        output.pack_weights(manifest, layer, read)
    return output.so_far(manifest)


class CpuHarness:
    tolerance = 0.02  # Of its INT8 inputs.

    def __init__(self, isa, kv_type="float16"):
        self.name, self._isa, self.kv_type = f"{isa}-{kv_type}".removesuffix("-float16"), isa, kv_type

    def run(self, manifest, read, folder, operation, inputs, head=False):
        """The operation's rows, and the experts chosen."""
        isa, count = runnable(self._isa), len(inputs[0])
        weights = Weights(stored(manifest, read, folder), LayerFiles(manifest), 1)
        packed = PackedState(manifest.spec, self.kv_type, CONTEXT)
        ops = cpu.Recorder(manifest.spec, weights, isa, packed, CONTEXT, 2)
        rows = [ops.rows(str(number), array.shape[1]) for number, array in enumerate(inputs)]
        result = operation(ops, *rows)
        for buffer, array in zip(rows, inputs, strict=True):
            buffer[:count] = array
        state = SequenceState(HostMemory(), packed.states, whole_pages)
        state.prepare(0, count)
        ops.inputs.set([Segment(state, 0, [0] * count, count)])
        ops.inputs.head_rows[1] = count
        Threads(load_kernels(isa), 2, scratch_floats(isa)).link(ops.take_calls())()
        return result[:count], [layer.chosen[:count, : layer.top_k] for layer in ops.routed.values()]


class CudaHarness:
    """The last three rows are decoded, as a token with a draft and then alone. The rest are a prompt."""

    tolerance = CpuHarness.tolerance

    def __init__(self, on_gpu, multiprocessors=2):
        self.name = "gpu" if on_gpu else "interpreter"
        self._on_gpu, self._multiprocessors = on_gpu, multiprocessors

    def run(self, manifest, read, folder, operation, inputs, head=False):
        space, programs, count = Workspace(manifest), {}, len(inputs[0])
        for name in ["head"] if head else get_args(Program):
            tape = Tape(space, "batch" if head else name, self._multiprocessors)
            # Attention's three inputs share a stride.
            stride = max(array.shape[1] for array in inputs) if len(inputs) == 3 else 0
            rows = [
                tape.rows(str(number), stride or x.shape[1])._replace(width=x.shape[1])
                for number, x in enumerate(inputs)
            ]
            result, programs[name] = operation(cuda.Recorder(tape), *rows), tape.take_launches()
        plan = space.plan({name: [] for name in ("head", *get_args(Program))} | programs)
        backend = CudaBackend(
            manifest.spec,
            plan,
            stored(manifest, read, folder).read_into,
            self.launcher(manifest, plan, folder),
            CONTEXT,
        )
        memory, state = backend.memory, backend.new_state()

        def run(first, stop):
            for each, array in zip(rows, inputs, strict=True):
                padded = np.pad(array[first:stop], [(0, 0), (0, each.stride - each.width)])
                memory.upload(backend.buffers[each.place.buffer], padded)
            is_prompt = stop < count - 1
            wanted = 0 if is_prompt else stop - first
            backend.forward([Segment(state, first, [0] * (stop - first), wanted, None, not is_prompt)])
            values = memory.download(backend.buffers[result.place.buffer].shaped(stop - first, result.stride))
            choices = [
                memory.download(backend.buffers[name].shaped(stop - first, each))
                for name, each in plan.routes
            ]
            return [values[:, : result.width], *(x[:, : manifest.spec.layers[0].mlp.top_k] for x in choices)]

        cuts = {0, count} if head else {0, max(0, count - 3), count - 1, count}
        values, *routes = map(np.concatenate, zip(*starmap(run, pairwise(sorted(cuts))), strict=True))
        return values, routes

    def launcher(self, manifest, plan, folder):
        if not self._on_gpu:
            return Interpreter(plan)
        output = Output(folder)
        add_kernels(plan, (detect.require_gpu("cuda", "leave out -m gpu").sm,), output)
        return DriverLauncher(output.so_far(manifest), eager=False)
